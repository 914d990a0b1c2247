"""Lossless clips, so that a test knows the exact arrays that a file holds."""

import wave

import av
import numpy as np


def random_frames(count, height=48, width=64, seed=0):
    tiles = np.random.default_rng(seed).integers(256, size=(count, height // 8, width // 8, 3), dtype=np.uint8)
    return tiles.repeat(8, axis=1).repeat(8, axis=2)


def random_audio(seconds, seed=0):
    """A wandering tone in noise, at 16 kHz, in whole 16-bit steps."""
    rng, count = np.random.default_rng(seed), round(seconds * 16000)
    pitch = np.interp(np.arange(count), np.linspace(0, count, 12), rng.uniform(200, 4000, 12))
    sound = 0.4 * np.sin(2 * np.pi * np.cumsum(pitch) / 16000) + rng.normal(0, 0.03, count)
    return (np.round(sound * 2**15) / 2**15).astype(np.float32)


def write_wav(path, sound):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((sound * 2**15).astype("<i2").tobytes())
    return path


def write_clip(path, frames, rate, sound=None, codec="ffv1", pixel_format="bgr0", options=None):
    with av.open(str(path), "w") as container:
        video = container.add_stream(codec, rate, options)
        video.cctx.height, video.cctx.width, video.cctx.pix_fmt = *frames.shape[1:3], pixel_format
        audio = None if sound is None else container.add_stream("pcm_s16le", 16000, layout="mono")
        for pixels in frames:
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(video.encode())
        for start in range(0, 0 if sound is None else len(sound), 1600):
            samples = (sound[None, start : start + 1600] * 2**15).astype(np.int16)
            block = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            block.rate, block.pts = 16000, start
            container.mux(audio.encode(block))
    return path


def branch_prompts(adapter, clip, budget=30_000):
    prepared = adapter.arrange(adapter.read(clip, budget))
    return {branch: prepared.prompt(branch) for branch in ("av", "v", "a", "t")}
