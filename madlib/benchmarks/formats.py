"""The published benchmarks' annotation formats: each turns a file into rows, and a row into a Question."""

import json
import logging
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from string import ascii_uppercase

from madlib.benchmarks.files import Row, at_row, read_json
from madlib.benchmarks.question import (
    Question,
    free_text,
    letters_of,
    multiple_choice,
    short_answer,
    split_options,
    yes_no,
)
from madlib.common.errors import InputError, first_line
from madlib.common.saving import replacing

NEAR_ENOUGH = 0.8
CMM_GROUPS = {
    "overrely_visual_ignore_audio": "visual",
    "overrely_audio_ignore_visual": "audio",
    "overrely_language_ignore_visual": "language",
}
AVHBENCH_GROUPS = {
    "Video-driven Audio Hallucination": "video-driven",
    "Audio-driven Video Hallucination": "audio-driven",
    "AV Matching": "matching",
    "AV Captioning": "captioning",
}

logger = logging.getLogger("madlib")


def cmm_question(index: int, row: Row) -> Question:
    video, audio = (_text(row, key) if row[key] else "" for key in ("video_path", "audio_path"))
    if not video and not audio:
        raise InputError("it has neither a video_path nor an audio_path")
    group = CMM_GROUPS.get(row["sub_category"]) or _text(row, "sub_category")
    question = Question(
        str(index),
        video or audio,
        group,
        _text(row, "question"),
        _text(row, "answer"),
        (video and audio) or None,
        fields=row,
    )
    return yes_no(question)


def avhbench_question(index: int, row: Row) -> Question:
    """The audio is the mp4's own. The wav copies are not in every download, and no result should depend on that."""
    row = {**row, "video_id": str(row["video_id"]).zfill(5)}
    group = AVHBENCH_GROUPS.get(row["task"]) or _text(row, "task")
    question = Question(
        str(index), f"videos/{row['video_id']}.mp4", group, _text(row, "text"), _text(row, "label"), fields=row
    )
    return free_text(question) if group == "captioning" else yes_no(question)


def video_mme_question(index: int, row: Row) -> Question:
    question = Question(
        str(row["question_id"]),
        f"{row['videoID']}.mp4",
        _text(row, "duration"),
        _text(row, "question"),
        _text(row, "answer"),
        fields=row,
    )
    return multiple_choice(question, split_options(row["options"]))


def omnibench_question(index: int, row: Row) -> Question:
    options = split_options(row["options"])
    answer = _text(row, "answer")
    # Its makers' scorer does not ask that the answer equal an option to the letter either.
    nearest = [answer, *get_close_matches(answer, options, n=1, cutoff=NEAR_ENOUGH)]
    as_letter = answer if answer.upper() in list(ascii_uppercase[: len(options)]) else None
    label = next((letter for text in nearest for letter in letters_of(text, options)), as_letter)
    if label is None:
        logger.warning(
            "OmniBench's question %s is not scored: its answer %r is none of its options.", row["index"], answer
        )
    image = f"mm_data/image/{row['image_path']}"
    audio = f"mm_data/audio/{row['audio_path']}"
    # The transcript and the caption are for text-only models, and would be most of a run's size.
    fields = {key: value for key, value in row.items() if not key.endswith(" content")}
    question = Question(
        str(row["index"]), image, _text(row, "task type"), _text(row, "question"), label, audio, fields=fields
    )
    return multiple_choice(question, options)


def worldsense_question(index: int, row: Row) -> Question:
    video = row["video_id"]
    question = Question(
        f"{video}-{row['task']}",
        f"{video}.mp4",
        _text(row, "domain"),
        _text(row, "question"),
        _text(row, "answer"),
        fields=row,
    )
    return multiple_choice(question, split_options(row["candidates"]))


def music_avqa_question(index: int, row: Row) -> Question:
    (modality, task) = split_options(row["type"])
    text = _text(row, "question_content")
    values = split_options(row["templ_values"])
    slots = re.findall(r"<\w+>", text)
    if len(values) != len(slots):
        raise InputError(f"the question has {len(slots)} slots, and templ_values has {len(values)}")
    for slot, value in zip(slots, values, strict=True):
        text = text.replace(slot, value.replace("_", " "), 1)
    video = f"{row['video_id']}.mp4"
    fields = {**row, "modality": modality}
    question = Question(str(row["question_id"]), video, f"{modality} {task}", text, _text(row, "anser"), fields=fields)
    return short_answer(question)


def plain_rows(path: Path) -> Iterator[Row]:
    return _parquet_rows(path) if path.suffix == ".parquet" else iter(read_json(path))


def music_avqa_rows(path: Path) -> Iterator[Row]:
    return (row for row in read_json(path) if not (isinstance(row, dict) and row.get("question_deleted")))


def worldsense_rows(path: Path) -> Iterator[Row]:
    with at_row(path, 1):
        [videos] = read_json(path)
        for key, video in videos.items():
            tasks = {name: task for name, task in video.items() if re.match(r"task\d", name)}
            # The caption is for text-only models, and would be stored with every question.
            about = {name: value for name, value in video.items() if name not in tasks and name != "video_caption"}
            yield from ({**about, "video_id": key, "task": name, **task} for name, task in tasks.items())


def omnibench_rows(path: Path) -> Iterator[Row]:
    """The hub's copy embeds its media. They are written out beside it, where GitHub's copy has them."""
    for row in plain_rows(path):
        for kind in ("image", "audio") if path.suffix == ".parquet" else ():
            if isinstance(embedded := row.pop(kind, None), dict):
                name = Path(row.get(f"{kind}_path") or embedded["path"] or str(row["index"])).name
                row[f"{kind}_path"] = name
                if not (target := path.parent / "mm_data" / kind / name).exists():
                    with replacing(target) as file:
                        file.write(embedded["bytes"])
        yield row


def stored_fields(row: Row) -> str:
    """What a run keeps of a row: JSON of its single values, and of its lists of them."""

    def is_plain(value: object) -> bool:
        return all(isinstance(each, str | int | float | None) for each in (value if type(value) is list else [value]))

    return json.dumps({key: value for key, value in row.items() if is_plain(value)})


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=64):
                yield from batch.to_pylist()
    except pa.ArrowInvalid as error:
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}.") from None


def _text(row: Row, key: str) -> str:
    if not isinstance(row[key], str) or not row[key].strip():
        raise InputError(f"{key} must be some text, not {row[key]!r}")
    return row[key].strip()
