"""Invented rows in each benchmark's real layout. No row of a real benchmark may be shared."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from madlib.demo import Scene


def write_omnibench(folder, embedded=False):
    """GitHub's layout, or the hub's."""
    rows = []
    for index, options in enumerate([["A duck.", "A dog.", "A cat.", "A car."], "A. red B. blue C. green D. brown"]):
        scene, image = Scene("duck", "dog", seed=index), io.BytesIO()
        Image.fromarray(next(scene.frames([0]))).save(image, "PNG")
        folder.mkdir(parents=True, exist_ok=True)
        sound = Scene(None, "dog", seed=index).write(folder / "sound")
        media = {"image": (f"{index}.png", image.getvalue()), "audio": (f"{index}.m4a", sound.read_bytes())}
        sound.unlink()
        row = {"index": index, "task type": "Naming", "audio type": ["speech", "music"][index], "question": "Which?\n"}
        row |= {"options": str(options) if embedded else options, "answer": ["A dog.", "Green "][index]}
        for kind, (name, contents) in media.items():
            row[f"{kind}_path"] = name
            if embedded:
                row[kind] = {"bytes": contents, "path": name}
            else:
                _write(folder / "mm_data" / kind / name, contents)
        rows.append(row)
    if embedded:
        (folder / "data").mkdir()
        for index, row in enumerate(rows):
            pq.write_table(pa.Table.from_pylist([row]), folder / "data" / f"train-0000{index}-of-00002.parquet")
    else:
        _write(folder / "dataset" / "batch-5_1142_20240817.jsonl", "\n".join(map(json.dumps, rows)).encode())
    return folder


def write_music_avqa(folder):
    def row(number, video, kind, text, values, answer, deleted=0):
        return {
            "video_id": video,
            "question_id": number,
            "type": json.dumps(kind),
            "question_content": text,
            "templ_values": json.dumps(values),
            "question_deleted": deleted,
            "anser": answer,
        }

    rows = [
        row(7, "00000001", ["Audio", "Counting"], "How many kazoos hum?", [], "two"),
        row(
            8,
            "00000001",
            ["Visual", "Location"],
            "What is <LR> of the <Object>?",
            ["left", "slide_whistle"],
            "steel_drum",
        ),
        row(8, "esa00002", ["Audio-Visual", "Counting"], "How many ants march?", [], "more than ten"),
        row(9, "esa00002", ["Audio", "Counting"], "Withdrawn?", [], "one", deleted=1),
    ]
    _write(folder / "json_update" / "avqa-test.json", json.dumps(rows).encode())
    _write(folder / "json" / "avqa-test.json", json.dumps(rows[:1]).encode())
    for name in ("real/00000001.mp4", "synthetic/esa00002.mp4"):
        (folder / name).parent.mkdir()
        Scene("drum", "drum", seed=len(name)).write(folder / name)
    return folder


def _write(path: Path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
