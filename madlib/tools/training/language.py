"""The second stage: the language model learns to answer, from the fixed encoders' features of new clips."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import cross_entropy

from madlib.adapters.prompt import PLACEHOLDER
from madlib.adapters.qwen_omni import QwenOmniAdapter
from madlib.demo.questions import CHOICE_KINDS, LETTERS, can_ask, make_question, with_options
from madlib.demo.wordings import KINDS, wordings
from madlib.demo.world import AGREEMENT, COLOURS, THINGS, Scene, pick, random_scene
from madlib.distortion import BRANCHES, uses_audio, uses_video
from madlib.extraction import MODALITY_WORDS, QUERIES, Weights, assessment_prompt
from madlib.options import LETTER_INSTRUCTION
from madlib.tools.training.encoders import Encoders
from madlib.tools.training.optimise import optimise
from madlib.tools.training.probe import WordProbe

CLIPS, STEPS, BATCH = 12_000, 6500, 8
ROW_TOKENS = 288  # one clip, then as many questions as fit
STREAM_SHARES = {"av": 0.62, "v": 0.24, "a": 0.12, "t": 0.02}
USUAL_COLOUR = 0.45  # with the world's own share, it names even a clear thing by its colour
KIND_SHARES = {
    **dict.fromkeys(KINDS, 1.0),
    **{"see": 5, "hear": 5, "see and hear": 2, "match": 2, "is colour": 2, "usual colour": 0.2},
    **{"what is seen": 4, "what is heard": 3, "what colour": 2, "describe picture": 0.5, "describe sound": 0.5},
}
ASSESSMENT_SHARE = 0.14
PROBED_LAYER = 1
NO_TARGET = -100
TURN_END = "<|im_end|>\n<|im_start|>assistant\n"


@dataclass
class Layout:
    """A branch's prompt before the question."""

    tokens: list[int]
    positions: Tensor  # [3, tokens + 1], the last being where a question starts


def corpus() -> Iterator[str]:
    """Every word of the world, so that each becomes one token."""
    yield from (f" {word}" for name, thing in THINGS.items() for word in (name, thing.sounding, thing.usual_colour))
    yield from (assessment_prompt("Is it?", query) for query in QUERIES)
    yield from (f"{letter}. It is an option?{LETTER_INSTRUCTION}" for letter in LETTERS)
    yield "I see and hear " + " ".join(COLOURS)
    for kind in KINDS:
        for wording in wordings(kind, held_out=False):
            text = wording.format(thing="bell", sounding="ringing", colour="red")
            yield from (text, f" {text}")


def train_language(adapter: QwenOmniAdapter, encoders: Encoders, rng: Generator, effort: float) -> None:
    network, config = adapter.network, adapter.network.config
    scenes = [random_scene(rng, usual_colour=USUAL_COLOUR) for _ in range(round(CLIPS * effort))]
    video_features, audio_features = encoders.encode(scenes)
    layouts = {branch: _layout(adapter, encoders, branch) for branch in BRANCHES}
    probe = WordProbe(adapter)
    for name, weight in network.get_decoder().named_parameters():
        if weight.ndim == 2:  # the stock 0.02 is meant for wide models, and leaves a narrow one stuck at chance
            torch.nn.init.normal_(weight, std=0.5 if "embed" in name else 0.07)

    def next_loss() -> Tensor:
        chosen = rng.integers(len(scenes), size=BATCH)
        branches = _draw(rng, STREAM_SHARES, BATCH)
        shown = [_limited(scenes[index], branch) for index, branch in zip(chosen, branches, strict=True)]
        rows = [_row(adapter, layouts[branch], scene, rng) for scene, branch in zip(shown, branches, strict=True)]
        tokens, positions, turns, targets = map(torch.stack, zip(*rows, strict=True))
        embeddings = network.get_input_embeddings()(tokens)
        embeddings[tokens == config.video_token_id] = video_features[chosen[[uses_video(b) for b in branches]]].flatten(
            0, 1
        )
        embeddings[tokens == config.audio_token_id] = audio_features[chosen[[uses_audio(b) for b in branches]]].flatten(
            0, 1
        )
        # Each question sees the clip, which is turn 0, and itself.
        visible = ((turns[:, :, None] == turns[:, None]) | (turns[:, None] == 0)).tril()
        output = network.get_decoder()(
            inputs_embeds=embeddings,
            position_ids=positions.transpose(0, 1),
            attention_mask=visible[:, None],
            use_cache=False,
            output_hidden_states=True,
        )
        answering = targets != NO_TARGET
        loss = cross_entropy(network.lm_head(output.last_hidden_state[answering]), targets[answering])
        return loss + probe.loss(output.hidden_states[PROBED_LAYER], tokens, shown)

    parameters = [*network.get_decoder().parameters(), *network.lm_head.parameters(), *probe.parameters()]
    optimise("Language", parameters, next_loss, round(STEPS * effort), 1.5e-3)


def _layout(adapter: QwenOmniAdapter, encoders: Encoders, branch: str) -> Layout:
    plan = encoders.plan if uses_video(branch) else None
    mel_frames = encoders.mel_frames if uses_audio(branch) else 0
    _, tokens = adapter.lay_out(plan, mel_frames)
    question_start = len(tokens) - len(adapter.tokenizer.encode(PLACEHOLDER + TURN_END))
    return Layout(tokens[:question_start], adapter.positions(tokens, plan, mel_frames)[:, 0, : question_start + 1])


def _limited(scene: Scene, branch: str) -> Scene:
    scene = scene if uses_video(branch) else replace(scene, seen=None, colour=None)
    return scene if uses_audio(branch) else replace(scene, heard=None)


def _row(adapter: QwenOmniAdapter, layout: Layout, scene: Scene, rng: Generator) -> tuple[Tensor, ...]:
    """Tokens, positions, turn numbers and next-token targets for one clip and its questions."""
    encode = adapter.tokenizer.backend_tokenizer.encode
    start = len(layout.tokens)
    tokens, offsets, turns = np.zeros((3, ROW_TOKENS), np.int64)
    targets = np.full(ROW_TOKENS, NO_TARGET)
    tokens[:start] = layout.tokens
    for turn, (prompt, answer) in enumerate(_exchanges(scene, rng), 1):
        asked, said = encode(prompt + TURN_END).ids, encode(answer).ids
        if (end := start + len(asked) + len(said)) > ROW_TOKENS:
            break
        tokens[start:end] = asked + said
        offsets[start:end] = range(end - start)
        turns[start:end] = turn
        targets[end - len(said) - 1 : end] = [*said, adapter.tokenizer.eos_token_id]
        start = end
    positions = layout.positions[:, -1:] + torch.from_numpy(offsets)
    positions[:, : len(layout.tokens)] = layout.positions[:, :-1]
    return torch.from_numpy(tokens), positions, torch.from_numpy(turns), torch.from_numpy(targets)


def _exchanges(scene: Scene, rng: Generator) -> Iterator[tuple[str, str]]:
    """Prompts and their true answers, without end."""
    answerable = {kind: share for kind, share in KIND_SHARES.items() if can_ask(scene, kind)}
    if "match" in answerable and scene.seen != scene.heard:  # or the answer would nearly always be yes
        answerable["match"] *= AGREEMENT / (1 - AGREEMENT)
    # What a question needs does not depend on the clip, so that is asked whatever streams there are.
    assessable = {kind: share for kind, share in KIND_SHARES.items() if KINDS[kind][0] != "t"}
    while True:
        assessed = rng.random() < (ASSESSMENT_SHARE if scene.seen or scene.heard else 0.8)
        [kind] = _draw(rng, assessable if assessed else answerable, 1)
        question = make_question(random_scene(rng) if assessed else scene, kind, rng)
        if kind in CHOICE_KINDS and rng.random() < 0.7:
            question = with_options(question, rng, 4 if rng.random() < 0.8 else 3)
        prompt = question.text + question.instruction * (rng.random() < 0.4)
        if assessed:
            yield assessment_prompt(prompt, pick(rng, QUERIES)), MODALITY_WORDS[Weights._fields.index(question.needs)]
        else:
            yield prompt, question.answer


def _draw(rng: Generator, shares: dict[str, float], count: int) -> list[str]:
    weights = np.array(list(shares.values()))
    return rng.choice(list(shares), count, p=weights / weights.sum()).tolist()
