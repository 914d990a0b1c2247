"""The paper's check of self-assessment: questions that need one modality or both, on videos from Video-MME."""

import random
from collections import Counter
from pathlib import Path

from madlib.benchmarks.files import at_row
from madlib.benchmarks.question import Question
from madlib.benchmarks.sheets import Columns, Sheet
from madlib.common.errors import InputError
from madlib.common.shipped import shipped_folder

FILE_NAME = "modality_questions.csv"
NEEDS = {"visual": "v", "audio": "a", "audio-visual": "av"}
VIDEOS, SEED = 100, 0


def modality_questions(video_mme: list[Question], folder: Path) -> list[Question]:
    """The nth question of each kind goes to the nth video. A file of questions in `folder` replaces ours."""
    videos = sorted({question.video for question in video_mme if question.group == "short"})
    if not videos:
        raise InputError(f"{folder} has none of Video-MME's short videos.")
    drawn = random.Random(SEED).sample(videos, min(VIDEOS, len(videos)))
    path = folder / FILE_NAME if (folder / FILE_NAME).is_file() else shipped_folder("data") / FILE_NAME
    counts = Counter[str]()
    questions = []
    for number, row in Sheet(path, Columns({"kind": [], "question": []}, [("kind",), ("question",)])).rows:
        with at_row(path, number):
            if (kind := row["kind"].lower()) not in NEEDS:
                raise InputError(f"the kind {kind!r} is not one of {', '.join(NEEDS)}")
            video = drawn[counts[kind] % len(drawn)]
            counts[kind] += 1
            questions.append(Question(f"{kind}-{counts[kind]}", video, kind, row["question"]))
    return questions
