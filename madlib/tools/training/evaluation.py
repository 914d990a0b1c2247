"""The demo model on clips and wordings that it never trained on, through real mp4 files and `ask`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from tqdm.auto import trange

from madlib.demo.questions import CHOICE_KINDS, Question, can_ask, make_question, with_options, worded
from madlib.demo.wordings import KINDS, wordings
from madlib.demo.world import COLOURS, THINGS, Scene, pick, random_scene
from madlib.extraction import QUERIES
from madlib.model import Model

SEED = (2026, 1)  # a pair, so that no training seed gives the same clips


def evaluate(model: Model, clips: int, methods: Sequence[str] = ("base",)) -> pd.DataFrame:
    """One row per question and method. On half of the clips the audio is that of another thing."""
    rng = np.random.default_rng(SEED)
    rows = []
    with TemporaryDirectory() as folder:
        for index in trange(clips, desc="Evaluating"):
            scene = random_scene(rng, agreement=index % 2)
            path = scene.write(Path(folder) / f"{index}.mp4", lossless=True)
            for group, question in _questions(scene, rng):
                prompt = question.text + question.instruction * (rng.random() < 0.5)
                query = pick(rng, QUERIES)
                for method in methods:
                    answer = model.ask(path, prompt, method=method, query=query, max_new_tokens=16)
                    rows.append(
                        {
                            "clip": index,
                            "streams": "agree" if scene.seen == scene.heard else "disagree",
                            "group": group,
                            "method": method,
                            "correct": answer.text == question.answer,
                            "right_modality": answer.weights.winner == question.needs,
                        }
                    )
    return pd.DataFrame(rows)


def naming(model: Model, repeats: int) -> dict[str, float]:
    """How often plain decoding names the thing in one clear stream, in percent. Each comes in every colour."""
    rng = np.random.default_rng(SEED)
    kinds = {
        "what is seen": [Scene(thing, None, colour) for thing, colour in product(THINGS, COLOURS)],
        "what is heard": [Scene(None, thing) for thing in THINGS for _ in COLOURS],
    }
    shares = {}
    with TemporaryDirectory() as folder:
        for kind, scenes in kinds.items():
            correct = []
            for index, scene in enumerate(scenes * repeats):
                path = replace(scene, seed=int(rng.integers(2**62))).write(Path(folder) / f"{index}.mp4", lossless=True)
                question = make_question(scene, kind, rng, held_out=True)
                correct.append(model.ask(path, question.text, method="base", max_new_tokens=16).text == question.answer)
            shares[kind] = 100 * float(np.mean(correct))
    return shares


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """Percent correct for each group of questions and for all, and how often the right modality was on top."""
    rows = pd.concat([results, results.assign(group="all")])
    table = rows.pivot_table("correct", "group", ["streams", "method"], sort=False).sort_index(
        axis=1, level=0, sort_remaining=False
    )
    table["right modality", ""] = rows.groupby("group")["right_modality"].mean()
    return 100 * table


def _questions(scene: Scene, rng: np.random.Generator) -> list[tuple[str, Question]]:
    questions = []
    for kind, (needs, _) in KINDS.items():
        if needs == "t" or not can_ask(scene, kind):
            continue
        question = make_question(scene, kind, rng, held_out=True)
        if kind in ("see", "hear") and question.answer == "No" and scene.seen != scene.heard:
            # As in the paper's benchmarks, the thing to deny is the one in the other stream.
            lure = scene.heard if kind == "see" else scene.seen
            question = worded(scene, kind, pick(rng, wordings(kind, held_out=True)), str(lure))
        questions.append((kind, question))
        if kind in CHOICE_KINDS:
            questions.append((f"{kind}, by letter", with_options(question, rng)))
    return questions
