"""The plainest MAD, on decoded arrays: stock transformers, no cache, a full pass per branch and token.

It imports nothing from madlib.
"""

import math

import numpy as np
import torch
from PIL import Image
from transformers import Qwen2_5OmniProcessor, Qwen2_5OmniThinkerForConditionalGeneration

SYSTEM = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving "
    "auditory and visual inputs, as well as generating text and speech."
)
ASSESS = "Question: {}\nTo answer this question, which modality is needed (audio, video, or both): "


def equation_9(z, w, gamma):
    return (
        (z["av"] + gamma * w["av"] * (z["av"] - z["a"]))
        + (z["av"] + gamma * w["av"] * (z["av"] - z["v"]))
        + (z["v"] + gamma * w["v"] * (z["v"] - z["t"]))
        + (z["a"] + gamma * w["a"] * (z["a"] - z["t"]))
    )


class Oracle:
    """Subclasses give `network`, `processor`, and `inputs(text, video, sound)` for the stock forward."""

    words = ("both", "video", "audio")
    senses = (1, 1, 1)  # 0 for a word that names a sense which the model lacks

    @torch.inference_mode()
    def next_logits(self, inputs, tokens):
        length, inputs = inputs["input_ids"].shape[1], dict(inputs)
        for name in ("input_ids", "attention_mask", "mm_token_type_ids"):
            if name in inputs:
                more = {"input_ids": tokens, "attention_mask": [1] * len(tokens)}.get(name, [0] * len(tokens))
                inputs[name] = torch.cat([inputs[name][:, :length], torch.tensor([more], dtype=torch.long)], dim=1)
        self.network.base_model.rope_deltas = None  # no state from the last pass
        return self.network(**inputs, use_cache=False).logits[0, -1].float().numpy()

    def mad(self, question, video=None, sound=None, gamma=2.5, steps=10):
        """Weights, tokens, and logits [step, vocab] for each branch and fused."""
        word_ids = [self.processor.tokenizer.encode(word, add_special_tokens=False)[0] for word in self.words]
        odds = np.exp(self.next_logits(self.inputs(ASSESS.format(question), video, sound), [])[word_ids])
        odds *= self.senses
        weights = dict(zip(("av", "v", "a"), (odds / odds.sum()).tolist(), strict=True))
        streams = {"av": (video, sound), "v": (video, None), "a": (None, sound), "t": (None, None)}
        branches = {name: self.inputs(question, *given) for name, given in streams.items()}
        tokens, history = [], []
        while len(tokens) < steps and self.processor.tokenizer.eos_token_id not in tokens:
            z = {name: self.next_logits(inputs, tokens) for name, inputs in branches.items()}
            history.append({**z, "fused": equation_9(z, weights, gamma)})
            tokens.append(int(history[-1]["fused"].argmax()))
        return weights, tokens, {name: np.stack([z[name] for z in history]) for name in history[0]}


class QwenOracle(Oracle):
    """A video is a PIL image, or (frames [time, 3, height, width], their rate)."""

    def __init__(self, folder, weights=True):
        self.processor = Qwen2_5OmniProcessor.from_pretrained(folder)
        if weights:
            self.network = Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)

    def inputs(self, text, video, sound):
        kinds, options = [], {}
        if isinstance(video, Image.Image):
            kinds, options = ["image"], {"images": [video]}
        elif video is not None:
            kinds, options = ["video"], {"videos": [video[0]], "fps": video[1], "do_resize": False}
        interleaved = kinds == ["video"] and sound is not None
        if sound is not None:
            options |= {"audio": [sound], "audio_kwargs": {"max_length": max(300 * 16000, len(sound) + 16000)}}
            kinds += [] if interleaved else ["audio"]
        if interleaved and hasattr(self.processor, "load_audio_from_video"):
            options |= {"load_audio_from_video": True, "audio_from_video_indices": [0]}
        elif interleaved:
            options["use_audio_in_video"] = True
        chat = [
            {"role": "system", "content": [{"type": "text", "text": SYSTEM}]},
            {"role": "user", "content": [*({"type": kind} for kind in kinds), {"type": "text", "text": text}]},
        ]
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return dict(self.processor(text=prompt, return_tensors="pt", **options), use_audio_in_video=interleaved)


def recipe_video(frames, rate):
    """What qwen-omni-utils makes of all of a video's frames, uint8 [time, height, width, 3]."""
    count = math.floor(min(max(len(frames) / rate * 2, 4), 768, len(frames)) / 2) * 2
    chosen = frames[torch.linspace(0, len(frames) - 1, count).round().long().numpy()]
    return resized(chosen, _recipe_size(*frames.shape[1:3], 128, 768)), 2.0


def recipe_image(pixels):
    return Image.fromarray(pixels).resize(_recipe_size(*pixels.shape[:2], 4, 16384)[::-1])


def resized(frames, size):
    frames = torch.tensor(frames).permute(0, 3, 1, 2).float()
    return torch.nn.functional.interpolate(frames, size, mode="bicubic", antialias=True).clamp(0, 255).round()


def _recipe_size(height, width, least, most):
    rows, columns = round(height / 28), round(width / 28)
    if not least <= rows * columns <= most:
        tokens, rounding = (most, math.floor) if rows * columns > most else (least, math.ceil)
        rows, columns = rounding(math.sqrt(tokens * height / width)), rounding(math.sqrt(tokens * width / height))
    return 28 * rows, 28 * columns


def assert_agrees(answer, expected, at_least=10):
    """The same tokens, and weights and logits within 1e-4."""
    weights, tokens, logits = expected
    assert len(tokens) >= at_least
    assert answer.tokens == tokens
    np.testing.assert_allclose(answer.weights, list(weights.values()), atol=1e-4, rtol=0)
    for name, values in logits.items():
        np.testing.assert_allclose(
            [step.logits[name] for step in answer.steps], values, atol=1e-4, rtol=0, err_msg=name
        )


PACKED_ROUNDING = 1e-5  # in float32, between forwards that hold other tokens beside the same question
