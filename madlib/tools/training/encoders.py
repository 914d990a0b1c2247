"""The first stage: each encoder learns, from its own stream alone, what is there."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm.auto import tqdm

from madlib.adapters.qwen_omni import QwenOmniAdapter
from madlib.adapters.qwen_recipe import plan_frames
from madlib.demo.world import COLOURS, THINGS, Scene, random_scene
from madlib.media import read_clip
from madlib.tools.training.optimise import optimise

CLIPS, BATCH = 20_000, 64
VIDEO_STEPS, AUDIO_STEPS = 5000, 800


class Encoders:
    """The encoders, fed through the adapter's own preprocessing but without the slow round trip through an mp4."""

    def __init__(self, adapter: QwenOmniAdapter) -> None:
        self._adapter, self._network = adapter, adapter.network
        with TemporaryDirectory() as folder:
            clip = read_clip(Scene("bell", "bell").write(Path(folder) / "sample.mp4"))
            self.plan = plan_frames(clip, adapter.recipe, adapter.context)
            self.mel_frames = adapter.mel_features(clip.sound()).shape[1]

    def train(self, rng: Generator, effort: float) -> None:
        # Every colour is as likely here, or the video encoder would tell things apart by their usual ones.
        scenes = [random_scene(rng, usual_colour=1 / len(COLOURS)) for _ in range(round(CLIPS * effort))]
        seen = torch.tensor([(list(THINGS).index(str(s.seen)), list(COLOURS).index(str(s.colour))) for s in scenes])
        heard = torch.tensor([(list(THINGS).index(str(s.heard)),) for s in scenes])
        patches = torch.stack([self._patches(scene, 1).half() for scene in tqdm(scenes, "Drawing")])
        self._fit(
            "Video encoder", "image", lambda rows: self._encode_video(patches[rows]), seen, round(VIDEO_STEPS * effort)
        )
        mels = torch.stack([self._mel(scene).half() for scene in tqdm(scenes, "Recording")])
        self._fit(
            "Audio encoder", "audio", lambda rows: self._encode_audio(mels[rows]), heard, round(AUDIO_STEPS * effort)
        )

    @torch.no_grad()
    def encode(self, scenes: Sequence[Scene]) -> tuple[Tensor, Tensor]:
        """Video and audio features, each [scene, token, width]."""
        videos, audios = [], []
        for start in tqdm(range(0, len(scenes), BATCH), "Encoding"):
            batch = scenes[start : start + BATCH]
            videos.append(self._encode_video(torch.stack([self._patches(scene, self.plan.grid[0]) for scene in batch])))
            audios.append(self._encode_audio(torch.stack([self._mel(scene) for scene in batch])))
        return torch.cat(videos), torch.cat(audios)

    def _fit(self, title: str, modality: str, encode: Callable[[Tensor], Tensor], labels: Tensor, steps: int) -> None:
        """Train an encoder so that a throwaway linear probe reads `labels` [clip, label] off its tokens."""
        probe = torch.nn.Linear(self._network.config.text_config.hidden_size, labels.shape[1] * len(THINGS))

        def next_loss() -> Tensor:
            rows = torch.randint(len(labels), (BATCH,))
            logits = probe(encode(rows)).unflatten(-1, (len(THINGS), -1)).movedim(1, -1)  # [clip, class, label, token]
            loss = cross_entropy(logits.mean(dim=-1), labels[rows])
            if modality == "image":  # or the language model, which attends to only a few tokens, is misled by them
                loss = loss + cross_entropy(logits, labels[rows, :, None].expand_as(logits[:, 0]))
            return loss

        optimise(
            title, [*self._network.get_encoder(modality).parameters(), *probe.parameters()], next_loss, steps, 2e-3
        )

    def _patches(self, scene: Scene, pairs: int) -> Tensor:
        frames = scene.frames(self.plan.times[: 2 * pairs])
        return torch.cat([patches for patches, _ in self._adapter.pixel_values(frames, self.plan)])

    def _mel(self, scene: Scene) -> Tensor:
        return self._adapter.mel_features(scene.sound())

    def _encode_video(self, patches: Tensor) -> Tensor:
        flat = patches.flatten(0, 1).float()
        (height, width) = (2 * side for side in self.plan.grid[1:])
        grid = torch.tensor([[len(flat) // (height * width), height, width]])
        return self._network.get_encoder("image")(flat, grid_thw=grid).pooler_output.unflatten(0, (len(patches), -1))

    def _encode_audio(self, mels: Tensor) -> Tensor:
        features = self._network.get_audio_features(mels.float(), torch.ones_like(mels[:, 0], dtype=torch.long))
        return features.last_hidden_state.unflatten(0, (len(mels), -1))
