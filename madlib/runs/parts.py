"""The Parquet files of a run: their columns, and writing and reading one so that damage is always noticed."""

import hashlib
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from madlib.common.errors import InputError, first_line
from madlib.common.saving import replacing
from madlib.distortion import BRANCHES

_TEXT = pa.string()
_TOKENS = pa.list_(pa.int32())
_FLOATS = pa.list_(pa.float32())
_EVERY_RECORD = {"key": _TEXT, "id": _TEXT, "clip": _TEXT, "error": _TEXT, "bad_input": pa.bool_()}
SCHEMAS = {
    "questions": pa.schema(
        dict.fromkeys(("id", "video", "audio", "group", "prompt", "instruction", "label", "form"), _TEXT)
        | {"choices": pa.list_(_TEXT), "max_tokens": pa.int32(), "start": pa.float64(), "end": pa.float64()}
        | dict.fromkeys(("clip", "video_file", "audio_file", "fields", "key"), _TEXT)
    ),
    "logits": pa.schema(
        _EVERY_RECORD
        | {"given": _TEXT, "streams": pa.list_(_TEXT)}
        | {"modality_logits": pa.list_(_FLOATS), "text_modality_logits": pa.list_(_FLOATS)}
        | {"tokens": _TOKENS, "texts": pa.list_(_TEXT)}
        | dict.fromkeys(BRANCHES, _FLOATS)
        | {"choice_logits": pa.list_(_FLOATS), "entropy": _FLOATS}
        | {"top_tokens": _TOKENS, "top_texts": pa.list_(_TEXT), "top_probabilities": pa.list_(_FLOATS)}
    ),
    "answers": pa.schema(
        _EVERY_RECORD
        | {"method": _TEXT, "gamma": pa.float64(), "version": _TEXT}
        | {"tokens": _TOKENS, "text": _TEXT, "choice_logits": _FLOATS}
    ),
}
CHECKSUM_DIGITS = 16


class Damaged(InputError):
    """A run's Parquet file is not as it was written."""


def parquet_bytes(table: pa.Table) -> bytes:
    contents = pa.BufferOutputStream()
    pq.write_table(table, contents, compression="zstd", write_statistics=False, write_page_checksum=True)
    return contents.getvalue().to_pybytes()


def write_part(folder: Path, table: pa.Table) -> None:
    """Write a new part, named by the time and a checksum. Parquet's own checksums miss headers and the footer."""
    contents = parquet_bytes(table)
    with replacing(folder / f"{time.time_ns()}-{_checksum(contents)}.parquet") as file:
        file.write(contents)


def stated_checksum(path: Path) -> str | None:
    found = re.search(rf"-([0-9a-f]{{{CHECKSUM_DIGITS}}})$", path.stem)
    return found[1] if found else None


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    contents = path.read_bytes()  # first, so that a fault of the disk is not taken for damage
    try:
        if stated_checksum(path) not in (None, _checksum(contents)):
            raise ValueError("its checksum has changed")
        yield pq.ParquetFile(pa.BufferReader(contents), page_checksum_verification=True)
    except (KeyError, TypeError, ValueError, OSError, NotImplementedError) as error:
        raise Damaged(f"{path} is damaged ({first_line(error)}). Record again, which redoes what it held.") from None


def _checksum(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:CHECKSUM_DIGITS]
