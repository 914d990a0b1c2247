"""The connector from SigLIP's features to video tokens (stc_connector_v35). Names follow the checkpoint's."""

from torch import Tensor, nn
from torch.nn.functional import silu

BLOCKS = 4


class Connector(nn.Module):
    def __init__(self, vision_width: int, width: int) -> None:
        super().__init__()
        self.s1, self.s2 = _stage(vision_width, width), _stage(width, width)
        self.sampler = nn.Sequential(nn.Conv3d(width, width, kernel_size=2, stride=2), nn.SiLU())
        self.readout = two_layers(width, width)

    def forward(self, features: Tensor) -> Tensor:
        """[frames, side * side, vision width] gives [frames // 2 * (side // 2) ** 2, width]."""
        side = round(features.shape[1] ** 0.5)
        images = self.s1(features.unflatten(1, (side, side)).permute(0, 3, 1, 2))
        halved = self.sampler(images.transpose(0, 1)[None])[0].transpose(0, 1)
        return self.readout(self.s2(halved).permute(0, 2, 3, 1).flatten(0, 2))


def two_layers(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width))


class _NormedConvolution(nn.Module):
    def __init__(self, inputs: int, width: int, kernel: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width, kernel, padding=kernel // 2, groups=width if kernel > 1 else 1, bias=False)
        self.bn = nn.LayerNorm(width, eps=1e-5)  # across channels, despite its name

    def forward(self, images: Tensor) -> Tensor:
        return self.bn(self.conv(images).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _Block(nn.Module):
    """A RegNet bottleneck with squeeze and excitation."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = _NormedConvolution(inputs, width), _NormedConvolution(width, width, kernel=3)
        squeezed = round(inputs / 4)
        self.se = nn.ModuleDict({"fc1": nn.Conv2d(width, squeezed, 1), "fc2": nn.Conv2d(squeezed, width, 1)})
        self.conv3 = _NormedConvolution(width, width)
        self.downsample = nn.Identity() if inputs == width else _NormedConvolution(inputs, width)

    def forward(self, images: Tensor) -> Tensor:
        inner = silu(self.conv2(silu(self.conv1(images))))
        gate = self.se["fc2"](silu(self.se["fc1"](inner.mean(dim=(2, 3), keepdim=True)))).sigmoid()
        return silu(self.conv3(inner * gate) + self.downsample(images))


def _stage(inputs: int, width: int) -> nn.Sequential:
    stage = nn.Sequential()
    for number in range(1, BLOCKS + 1):
        stage.add_module(f"b{number}", _Block(inputs if number == 1 else width, width))
    return stage
