"""Benchmarks of the demo world, written in the real ones' formats, from clips and wordings that its model never saw."""

import csv
import json
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.random import Generator

from madlib.benchmarks.formats import AVHBENCH_GROUPS, CMM_GROUPS
from madlib.benchmarks.modality import FILE_NAME, NEEDS
from madlib.benchmarks.reading import DEMO_WORLD_MARK
from madlib.common.errors import InputError
from madlib.demo.questions import Question, make_question, with_options, worded
from madlib.demo.wordings import wordings
from madlib.demo.world import COLOURS, THINGS, Scene, pick, random_scene
from madlib.media.write import wav_bytes

SEED = (2026, 2)  # a pair, so that no training seed gives the same clips
CLIPS = {"cmm": 240, "avhbench": 180, "video-mme": 100, "worldsense": 80, "table": 12}
TABLE_NAME = "questions.csv"
CHOICE_KINDS = {"what is seen": "Seeing", "what is heard": "Hearing", "what colour": "Colour"}
MODALITY_KINDS = {
    "v": ("see", "is colour", "what is seen", "what colour"),
    "a": ("hear", "what is heard"),
    "av": ("see and hear", "match", "what is seen and heard"),
}

Clips = Iterator[tuple[Scene, list[Path]]]  # a scene, and the files that hold it


def write_benchmark(name: str, folder: Path, clips: int | None = None) -> None:
    """The folder appears only when it is whole."""
    if name not in CLIPS:
        raise InputError(f"The demo world has no {name}. Choose from {', '.join(CLIPS)}.")
    if folder.exists():
        raise InputError(f"{folder} already exists.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    writers: dict[str, Callable[[Path, int, Generator], Clips]] = {
        "cmm": _cmm,
        "avhbench": _avhbench,
        "video-mme": _video_mme,
        "worldsense": _worldsense,
        "table": _table,
    }
    with TemporaryDirectory(prefix=".writing-", dir=folder.parent) as scratch:
        (draft := Path(scratch, name)).mkdir()
        rng = np.random.default_rng([*SEED, list(CLIPS).index(name)])
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            list(pool.map(lambda clip: _write_clip(*clip), writers[name](draft, clips or CLIPS[name], rng)))
        (draft / DEMO_WORLD_MARK).touch()
        draft.rename(folder)


def _cmm(folder: Path, clips: int, rng: Generator) -> Clips:
    """Each clip has a yes row and a no row, under two names. The no row names what the dominant source suggests."""
    rows = []
    for index in range(clips):
        sub_category, group = list(CMM_GROUPS.items())[index * len(CMM_GROUPS) // clips]
        scene = random_scene(rng, agreement=0)
        seen, heard = str(scene.seen), str(scene.heard)
        if group == "language":
            usual = THINGS[seen].usual_colour
            scene = replace(scene, heard=None, colour=pick(rng, [colour for colour in COLOURS if colour != usual]))
            questions = [_ask(scene, "is colour", rng, seen, colour) for colour in (str(scene.colour), usual)]
        elif group == "visual":
            questions = [_ask(scene, "hear", rng, thing) for thing in (heard, seen)]
        else:
            questions = [_ask(scene, "see", rng, thing) for thing in (seen, heard)]
        category = "over-reliance_unimodal_priors"
        stems = [f"./reorg_raw_files/{category}/{sub_category}/{index:03}{letter}" for letter in "ab"]
        rows += [
            {
                "category": category,
                "sub_category": sub_category,
                "modality": "visual+audio" if scene.heard else "visual",
                "granularity": "object-level",
                "correlation_type": None,
                "video_path": f"{stem}.mp4",
                "audio_path": f"{stem}.wav" if scene.heard else None,
                "question": question.text,
                "answer": question.answer.lower(),
            }
            for stem, question in zip(stems, questions, strict=True)
        ]
        yield replace(scene, heard=None), [folder / f"{stem}.mp4" for stem in stems]
        if scene.heard:
            yield scene, [folder / f"{stem}.wav" for stem in stems]
    _write_json(folder / "all_data_final_reorg.json", rows)


def _avhbench(folder: Path, clips: int, rng: Generator) -> Clips:
    """On half of the clips the streams disagree, and a no question names the thing in the other stream."""
    tasks = dict(zip(("hear", "see", "match", "describe"), AVHBENCH_GROUPS, strict=True))
    rows = []
    for index in range(clips):
        scene = random_scene(rng, agreement=index % 2)
        questions = [make_question(scene, kind, rng, held_out=True) for kind in ("match", "describe")]
        for kind, present, other in (("hear", scene.heard, scene.seen), ("see", scene.seen, scene.heard)):
            absent = other if other != present else pick(rng, [thing for thing in THINGS if thing != present])
            if kind == "hear" or index % 4 < 2:  # as in AVHBench, there are twice as many questions on hearing
                questions += [_ask(scene, kind, rng, str(thing)) for thing in (present, absent)]
        rows += [
            {"video_id": f"{index:05}", "task": tasks[question.kind], "text": question.text, "label": question.answer}
            for question in questions
        ]
        yield scene, [folder / "videos" / f"{index:05}.mp4"]
    _write_json(folder / "QA.json", rows)


def _video_mme(folder: Path, clips: int, rng: Generator) -> Clips:
    """With modality questions of its own, because the demo model would not understand ours."""
    rows, modality = [], []
    for index in range(clips):
        scene = random_scene(rng)
        name = f"-demo{index:03}"
        about = {"video_id": f"{index:03}", "duration": "short", "domain": "Demo", "sub_category": "Demo", "url": ""}
        for number, (task, text, options, answer) in enumerate(_choice_questions(scene, rng), 1):
            question = {"question_id": f"{index:03}-{number}", "task_type": task, "question": text}
            rows.append(about | {"videoID": name} | question | {"options": options, "answer": answer})
        for kind, needs in NEEDS.items():
            modality.append([kind, make_question(scene, pick(rng, MODALITY_KINDS[needs]), rng, held_out=True).text])
        yield scene, [folder / "data" / f"{name}.mp4"]
    (folder / "videomme").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), folder / "videomme" / "test-00000-of-00001.parquet")
    _write_csv(folder / FILE_NAME, [["kind", "question"], *modality])


def _worldsense(folder: Path, clips: int, rng: Generator) -> Clips:
    """Ordinary clips, whose streams agree as often as in training."""
    videos = {}
    for index in range(clips):
        scene = random_scene(rng)
        name = f"demo{index:04}"
        about = {"video_id": name, "video_duration": "2s", "domain": "Demo", "sub_category": "Demo"}
        videos[name] = {**about, "audio_class": ["Event"]} | {
            f"task{n}": {"task_domain": "Recognition", "task_type": task, "question": text}
            | {"answer": answer, "candidates": options}
            for n, (task, text, options, answer) in enumerate(_choice_questions(scene, rng))
        }
        yield scene, [folder / "videos" / f"{name}.mp4"]
    _write_json(folder / "worldsense_qa.json", videos)


def _table(folder: Path, clips: int, rng: Generator) -> Clips:
    """As a user would write one."""
    rows = []
    for index in range(clips):
        scene = random_scene(rng, agreement=index % 2)
        name = f"clips/{index:02}.mp4"
        for kind, group, thing in (("hear", "hearing", scene.seen), ("see", "seeing", scene.heard)):
            question = _ask(scene, kind, rng, str(thing))
            rows.append([name, question.text, question.answer, group])
        yield scene, [folder / name]
    _write_csv(folder / TABLE_NAME, [["video", "question", "answer", "group"], *rows])


def _choice_questions(scene: Scene, rng: Generator) -> Iterator[tuple[str, str, list[str], str]]:
    for kind, task in CHOICE_KINDS.items():
        question = with_options(make_question(scene, kind, rng, held_out=True), rng)
        text, *options = question.text.split("\n")
        yield task, text, options, question.answer


def _ask(scene: Scene, kind: str, rng: Generator, thing: str, colour: str = "") -> Question:
    return worded(scene, kind, pick(rng, wordings(kind, held_out=True)), thing, colour)


def _write_clip(scene: Scene, paths: list[Path]) -> None:
    first, *copies = paths
    first.parent.mkdir(parents=True, exist_ok=True)
    if first.suffix == ".wav":
        first.write_bytes(wav_bytes(scene.sound()))
    else:
        scene.write(first, lossless=True)
    for copy in copies:
        shutil.copyfile(first, copy)


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1))


def _write_csv(path: Path, rows: list[list[str]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
