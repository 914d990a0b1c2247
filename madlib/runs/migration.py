"""Reading run format 1, whose records belong to a question by its id and clip, as the present format."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from madlib.runs.digests import question_key
from madlib.runs.parts import SCHEMAS, Damaged, open_parquet

NEW_COLUMNS = ("key", "bad_input")

Keys = Mapping[tuple[str, str], str]


def upgraded_questions(table: pa.Table) -> pa.Table:
    keys = [question_key(row) for row in table.select(["clip", "prompt", "max_tokens"]).to_pylist()]
    return _with_new_columns("questions", table, keys)


def keys_by_id_and_clip(questions: pa.Table) -> Keys:
    return dict(zip(_ids_and_clips(questions), questions["key"].to_pylist(), strict=True))


def upgraded_records(kind: str, table: pa.Table, keys: Keys) -> pa.Table:
    """A record whose question is gone is kept, under a key that no question has: what was asked is unknown."""
    return _with_new_columns(kind, table, [keys.get(pair, f"unknown {pair}") for pair in _ids_and_clips(table)])


def intact_records(kind: str, damaged: Path, keys: Keys) -> Iterator[pa.Table]:
    """Format 1 kept a whole run in one file, so its row groups whose page checksums hold are worth saving."""
    groups = 0
    with suppress(Damaged), open_parquet(damaged) as file:
        groups = file.num_row_groups
    for group in range(groups):
        with suppress(Damaged), open_parquet(damaged) as file:
            yield upgraded_records(kind, file.read_row_group(group), keys)


def _with_new_columns(kind: str, table: pa.Table, keys: list[str]) -> pa.Table:
    columns = {
        field.name: pa.nulls(len(table), field.type) if field.name in NEW_COLUMNS else table[field.name]
        for field in SCHEMAS[kind]
    }
    return pa.table(columns | {"key": pa.array(keys, pa.string())}, SCHEMAS[kind])


def _ids_and_clips(table: pa.Table) -> Iterator[tuple[str, str]]:
    return zip(table["id"].to_pylist(), table["clip"].to_pylist(), strict=True)
