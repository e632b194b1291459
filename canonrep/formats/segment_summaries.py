"""A segment's summary: a few rows that stand for all of its metrics (docs/reference/streams.md).

Where a metric's steps rise, only the first and the last point stay, and a `Gaps` row says how many
lay between them. The rows are read as a segment's are. So a summary settles nothing: whoever
reads one decides whether the points that it lacks could matter.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import msgspec

from canonrep.formats.metric_columns import Gap, Gaps, RankLog, Wanted, read_rank, rises, steps_at
from canonrep.formats.metric_values import MAIN_KINDS, spelled
from canonrep.formats.rows import first_seq
from canonrep.formats.stages import OwnAxis, StageStart

# So much is decoded at a time, which bounds the memory that a trainer's process needs for this.
_PART_BYTES = 8 * 2**20

_Row = dict[str, Any]


def summarised(batches: Iterable[bytes], limit: int) -> bytes | None:
    """Return the summary's lines, or None if they would be more than `limit` bytes."""
    summary, rest = bytearray(), iter(batches)
    for first in rest:
        envelope = {"seq": first_seq(first), "step": None, "time": ""}
        for log in read_rank(0, 0, [], chain([first], _part_of(rest)), Wanted()):
            for row in _rows_of(log):
                summary += msgspec.json.encode(envelope | row, order="sorted")
                summary += b"\n"
                if len(summary) > limit:
                    return None
        if not summary:  # Readers order a rank's segments by their first lines.
            summary += msgspec.json.encode(envelope | _announcing(Gaps())) + b"\n"
    return bytes(summary)


def _part_of(batches: Iterator[bytes]) -> Iterator[bytes]:
    size = 0
    while size < _PART_BYTES and (data := next(batches, None)) is not None:
        size += len(data)
        yield data


def _rows_of(log: RankLog) -> Iterator[_Row]:
    if log.stage:
        yield {"kind": StageStart.KIND, "payload": log.start}
    if log.own_axis:
        yield _announcing(OwnAxis(names=sorted(log.own_axis)))
    # These rows' steps depend on what came before them, so each of them stays as it was.
    unknown = {*log.early, *log.unplaced}
    payloads: defaultdict[int, dict[str, object]] = defaultdict(dict, {n: {} for n in unknown})
    if log.steps:  # Later rows that have no step get one from these two.
        payloads.update({log.steps.index(max(log.steps)): {}, len(log.steps) - 1: {}})
    gaps = Gaps(kinds=sorted(log.kinds))
    known: tuple[Sequence[int], list[int], list[Gap]] = (), [], []
    for name, (rows, values) in log.columns.items():
        if rows != known[0]:  # Most metrics are in the same rows as the one before.
            known = rows, *_thinned(log, rows, unknown)
        for place in known[1]:
            payloads[rows[place]][name] = spelled(values[place])
        if known[2]:
            gaps.by_name[name] = known[2]
    yield _announcing(gaps)
    for row, payload in sorted(payloads.items()):
        field = "reached" if row in log.stepless else "step"
        step = None if row in unknown else log.steps[row]
        yield {"kind": MAIN_KINDS[0], "payload": payload, field: step, "time": log.times[row]}


def _thinned(log: RankLog, rows: "array[int]", unknown: set[int]) -> tuple[list[int], list[Gap]]:
    """Return the places of the points that stay: where the steps begin or cease to rise."""
    steps = steps_at(log.steps, rows)
    kept = {0, len(steps) - 1}
    if unknown or not rises(steps):
        for place, (step, following) in enumerate(pairwise(steps)):
            if step >= following or rows[place] in unknown:
                kept |= {place, place + 1}
    places = sorted(kept)
    return places, [Gap(steps[a], steps[b], b - a - 1) for a, b in pairwise(places) if b - a > 1]


def _announcing(payload: OwnAxis | Gaps) -> _Row:
    return {"kind": payload.KIND, "payload": payload}
