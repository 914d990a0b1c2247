"""Reading run format 1, whose records belong to a question by its id and clip, as the present format."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from madlib.benchmarks.question import INSTRUCTIONS, PHRASE_TOKENS, YES_NO, Form
from madlib.runs.digests import question_key
from madlib.runs.parts import SCHEMAS, Damaged, open_parquet

NEW_COLUMNS = (
    *("key", "bad_input", "version", "choice_logits", "streams", "text_modality_logits", "entropy"),
    *("top_tokens", "top_texts", "top_probabilities"),
)
# How its questions were asked. A run keeps these for good, so that all its answers can be compared.
PROTOCOL = {"forced_choice": False, "missing_modality": None}
SETTINGS: dict[str, object] = PROTOCOL | {"plausibility": None, "prompt": {}, "frames": {}, "sampling": {}}

Keys = Mapping[tuple[str, str], str]


def upgraded_questions(table: pa.Table, benchmark: str) -> pa.Table:
    choices = table["choices"].combine_chunks()
    rows = table.drop_columns("choices").to_pylist()
    for place, row in enumerate(rows):
        row["form"] = _form(row["max_tokens"], choices[place])
        if row["form"] is Form.SHORT_ANSWER and benchmark == "table":
            # Its choices were all the table's answers, and its label the first that looked alike, as C does C#.
            row |= {"choices": [], "label": json.loads(row["fields"]).get("answer")}
        else:
            row["choices"] = choices[place].as_py()
        instruction = INSTRUCTIONS[row["form"]]
        row["instruction"] = instruction if row["prompt"].endswith(instruction) else ""
        row["key"] = question_key(row)
    return pa.Table.from_pylist(rows, SCHEMAS["questions"])


def keys_by_id_and_clip(questions: pa.Table) -> Keys:
    return dict(zip(_ids_and_clips(questions), questions["key"].to_pylist(), strict=True))


def upgraded_records(kind: str, table: pa.Table, keys: Keys) -> pa.Table:
    """Format 1's records in the present schema. One whose question is gone gets a key that no question has."""
    found = [keys.get(pair, f"unknown {pair}") for pair in _ids_and_clips(table)]
    columns = {
        field.name: pa.nulls(len(table), field.type) if field.name in NEW_COLUMNS else table[field.name]
        for field in SCHEMAS[kind]
    }
    return pa.table(columns | {"key": pa.array(found, pa.string())}, SCHEMAS[kind])


def intact_records(kind: str, damaged: Path, keys: Keys) -> Iterator[pa.Table]:
    """The row groups of a damaged format 1 file whose checksums hold. Such a file held a whole run."""
    groups = 0
    with suppress(Damaged), open_parquet(damaged) as file:
        groups = file.num_row_groups
    for group in range(groups):
        with suppress(Damaged), open_parquet(damaged) as file:
            yield upgraded_records(kind, file.read_row_group(group), keys)


def _form(max_tokens: int, choices: pa.ListScalar) -> Form:
    """Infer a question's form, for which format 1 had no column."""
    if max_tokens == PHRASE_TOKENS:
        return Form.SHORT_ANSWER
    if not len(choices):
        return Form.FREE_TEXT
    return Form.YES_NO if tuple(choices.as_py()) == YES_NO else Form.LETTER


def _ids_and_clips(table: pa.Table) -> Iterator[tuple[str, str]]:
    return zip(table["id"].to_pylist(), table["clip"].to_pylist(), strict=True)
