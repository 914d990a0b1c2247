"""The audio tower, BEATs, which transformers lacks. Names follow the checkpoint's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, gelu, scaled_dot_product_attention

PATCH = 16
POSITION_KERNEL, POSITION_GROUPS = 128, 16
BUCKETS, FARTHEST = 320, 800  # of relative positions
SHARED_TABLE = "layers.0.self_attn.relative_attention_bias"  # it serves every layer


class BeatsSize(NamedTuple):
    patch_width: int
    width: int
    feed_forward: int
    layers: int
    heads: int


class Beats(nn.Module):
    def __init__(self, size: BeatsSize) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(1, size.patch_width, PATCH, stride=PATCH, bias=False)
        self.layer_norm = nn.LayerNorm(size.patch_width)
        self.post_extract_proj = nn.Linear(size.patch_width, size.width)
        self.encoder = _Encoder(size)

    def forward(self, filterbank: Tensor) -> Tensor:
        """Normalised [frames, mel bins] gives [frames // 16 * mel bins // 16, width], time slowest."""
        patches = self.patch_embedding(filterbank[None]).flatten(1).T
        return self.encoder(self.post_extract_proj(self.layer_norm(patches)))


class _Encoder(nn.Module):
    def __init__(self, size: BeatsSize) -> None:
        super().__init__()
        self.pos_conv = nn.Sequential(_PositionTerm(size.width))
        self.layer_norm = nn.LayerNorm(size.width)
        self.layers = nn.ModuleList(_Layer(size) for _ in range(size.layers))
        self.set_submodule(SHARED_TABLE, nn.Embedding(BUCKETS, size.heads))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.layer_norm(tokens + self.pos_conv(tokens))
        count = len(tokens)
        by_distance = self.get_submodule(SHARED_TABLE)(_buckets(torch.arange(1 - count, count)).to(tokens.device)).T
        bias = by_distance.unfold(1, count, 1).flip(1)  # [head, query i, key j] holds the value for j - i
        for layer in self.layers:
            tokens = layer(tokens, bias)
        return tokens


class _PositionTerm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight_g = nn.Parameter(torch.empty(1, 1, POSITION_KERNEL))
        self.weight_v = nn.Parameter(torch.empty(width, width // POSITION_GROUPS, POSITION_KERNEL))
        self.bias = nn.Parameter(torch.empty(width))

    def forward(self, tokens: Tensor) -> Tensor:
        direction = self.weight_v.float()
        length = (direction.square().sum(dim=(0, 1)) + 1e-6).sqrt()  # torch's own weight norm has no epsilon
        kernel = (self.weight_g * direction / length).to(tokens.dtype)
        return gelu(conv1d(tokens.T, kernel, self.bias, padding=POSITION_KERNEL // 2, groups=POSITION_GROUPS)[:, :-1].T)


class _Layer(nn.Module):
    def __init__(self, size: BeatsSize) -> None:
        super().__init__()
        self.self_attn = _Attention(size.width, size.heads)
        self.self_attn_layer_norm = nn.LayerNorm(size.width)
        self.fc1, self.fc2 = nn.Linear(size.width, size.feed_forward), nn.Linear(size.feed_forward, size.width)
        self.final_layer_norm = nn.LayerNorm(size.width)
        self._residual_scale = (2 * size.layers) ** 0.25

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        tokens = self.self_attn_layer_norm(self._residual_scale * tokens + self.self_attn(tokens, bias))
        return self.final_layer_norm(self._residual_scale * tokens + self.fc2(gelu(self.fc1(tokens))))


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.grep_linear = nn.Linear(width // heads, 8)
        self.grep_a = nn.Parameter(torch.empty(1, heads, 1, 1))

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        query, key, value = (
            project(tokens).unflatten(1, (len(bias), -1)).transpose(0, 1)[None]
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        # The position bias is gated by the projected query. WavLM, otherwise the same, gates it by the layer's input.
        outer, inner = self.grep_linear(query).unflatten(-1, (2, 4)).sum(dim=-1).sigmoid().chunk(2, dim=-1)
        gate = outer * (inner * self.grep_a - 1) + 2
        return self.out_proj(scaled_dot_product_attention(query, key, value, gate * bias)[0].transpose(0, 1).flatten(1))


def _buckets(distances: Tensor) -> Tensor:
    """Each direction has half of the buckets: half of those exact, and the rest on a logarithmic scale."""
    half = BUCKETS // 2
    exact = BUCKETS // 4
    length = distances.abs()
    scaled = (length.clamp(min=exact).float() / exact).log() / math.log(FARTHEST / exact) * exact
    return half * (distances > 0) + torch.where(length < exact, length, (exact + scaled.long()).clamp(max=half - 1))
