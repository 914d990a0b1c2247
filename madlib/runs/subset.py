"""Which of a benchmark's questions a recording or a table covers."""

from collections.abc import Collection, Sequence

from madlib.benchmarks.files import Row
from madlib.runs.digests import digest


def chosen_rows(questions: Sequence[Row], groups: Collection[str] | None, limit: int | None) -> list[int]:
    """The places of the questions that are in `groups`, on `limit` whole clips drawn at random.

    The draw goes by each clip's name, so it is the same on every machine and for every encoding of the media, and a
    larger limit includes a smaller.
    """
    rows = [row for row, question in enumerate(questions) if groups is None or question["group"] in groups]
    if limit is None:
        return rows
    lots: dict[str, str] = {}
    for question in (questions[row] for row in rows):
        lots.setdefault(question["clip"], digest(question["video"], question["audio"], float(question["start"] or 0)))
    drawn = set(sorted(lots, key=lots.__getitem__)[:limit])
    return [row for row in rows if questions[row]["clip"] in drawn]
