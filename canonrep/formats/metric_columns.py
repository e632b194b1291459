"""From one rank's rows and reports to a column of numbers for each metric, in the order logged.

This is the only place that decodes rows for their metrics, and all the time that grows with the
rows is spent here. It hides nothing and settles nothing: reading/history.py does that.
"""

import functools
import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, compress, islice, repeat
from operator import countOf, is_not, itemgetter, lt
from typing import Any, ClassVar, NamedTuple, TypedDict

import msgspec
from msgspec import Struct

from canonrep.formats.envelope import RawReport
from canonrep.formats.metric_values import AFTER, MAIN_KINDS, metric_prefix, number_in, values_of
from canonrep.formats.payloads import Vitals
from canonrep.formats.stages import OwnAxis, StageStart

REPORT_KINDS = (*MAIN_KINDS, StageStart.KIND, OwnAxis.KIND)

# Each column has a fixed cost in each chunk, so wide rows are decoded many at a time.
_CHUNK_LINES = 256
_CHUNK_BYTES = 4 * 2**20
# Below this share of filled cells, it is quicker to go row by row than column by column.
_SPARSE = 1 / 8
_VITALS_START = b'\n{"kind":"%s"' % Vitals.KIND.encode()


class Column(NamedTuple):
    """One metric's values, and for each the index of its row in a `RankLog`."""

    rows: "array[int]"
    values: "array[float]"


class Gap(NamedTuple):
    """A summary lacks so many `points` of a metric, whose steps rise between these two."""

    after: int
    before: int
    points: int


class Gaps(Struct, kw_only=True):
    """A row that only a summary has. `kinds` are in front of some of the summary's names."""

    KIND: ClassVar = "canonrep.gaps"

    by_name: dict[str, list[Gap]] = {}
    kinds: list[str] = []


class SummaryLines(bytes):
    """A summary's rows. Their keys are metrics' whole names, with any kind in front."""


class RankLog:
    """What one rank logged in one stage of an attempt. Stage 0 is what no callback announced."""

    def __init__(self, attempt: int, stage: int, rank: int) -> None:
        self.attempt = attempt
        self.stage = stage
        self.rank = rank
        self.start: StageStart | None = None
        self.own_axis: set[str] = set()
        self.columns: dict[str, Column] = {}
        self.gaps: dict[str, list[Gap]] = {}
        self.kinds: set[str] = set()  # Those that are in front of names.
        self.steps = array("q")
        self.times: list[str] = []
        self.stepless: set[int] = set()  # The rows that gave no step of their own.
        # Of those, the rows that came before their writer's first step, and the rows of a writer
        # that gave none. Their steps are 0 until the history places them.
        self.early: list[int] = []
        self.unplaced: list[int] = []


def steps_at(steps: "array[int]", rows: "array[int]") -> "array[int]":
    """Return the steps of a column's rows. If it has every row, that is the same object."""
    return steps if len(rows) == len(steps) else array("q", [steps[row] for row in rows])


class _Line(Struct, gc=False):
    kind: str
    payload: Any
    step: int | None
    time: str
    reached: int | None = None


class Wanted:
    """The metrics to read: `names`, under any of their spellings, or else all that pass `test`."""

    def __init__(
        self,
        names: Collection[str] = (),
        test: Callable[[str], bool] | None = None,
        *,
        times: bool = True,
    ) -> None:
        self.names = frozenset(names)
        self.times = times
        self._test = test

    def has(self, name: str) -> bool:
        if self.names:
            parts = name.split("/")
            tails = ("/".join(parts[start:]) for start in range(len(parts)))
            if AFTER + name not in self.names and self.names.isdisjoint(tails):
                return False
        return self._test is None or self._test(name)

    def without(self, taken: Collection[str]) -> "Wanted":
        """`taken` may grow later."""
        return Wanted(
            self.names, lambda name: name not in taken and self.has(name), times=self.times
        )

    @property
    def decode(self) -> Callable[[bytes], list[_Line]]:
        """With `names`, other keys are skipped and not built, which halves the time."""
        # msgspec takes a TypedDict's key that is not ASCII for the empty one.
        is_choosy = self.names and all(map(str.isascii, self.names))
        return _decoder_of(self.names) if is_choosy else _decode_whole


_decode_whole = msgspec.json.Decoder(_Line).decode_lines


@functools.lru_cache(4)
def _decoder_of(names: frozenset[str]) -> Callable[[bytes], list[_Line]]:
    keys = {"step", *StageStart.__struct_fields__, *OwnAxis.__struct_fields__}
    keys.update(key for name in names for key in _top_keys(name))
    known = TypedDict("known", dict.fromkeys(keys, Any), total=False)  # type: ignore[misc]
    payload = known | list[Any] | str | int | float | bool | None
    line = msgspec.defstruct("_Line", [("payload", payload)], bases=(_Line,), gc=False)
    return msgspec.json.Decoder(line).decode_lines  # type: ignore[return-value]


def read_rank(
    attempt: int, rank: int, reports: list[RawReport], batches: Iterable[bytes], wanted: Wanted
) -> list[RankLog]:
    """Return a log for each stage. In each, the reports come before the rows."""
    logs: dict[int, RankLog] = {}

    def log_of(stage: int) -> RankLog:
        return logs.get(stage) or logs.setdefault(stage, RankLog(attempt, stage, rank))

    in_order = sorted(reports, key=lambda report: report.seq)
    for chunks in ([[*map(_as_line, in_order)]], _chunks(batches, wanted.decode)):
        writer = _Writer(log_of, wanted)
        for lines in chunks:
            writer.add(lines)
        writer.end()
    return [logs[stage] for stage in sorted(logs)]


class _Writer:
    """Takes one sequence of lines: a rank's reports, or its rows."""

    def __init__(self, log_of: Callable[[int], RankLog], wanted: Wanted) -> None:
        self._log_of = log_of
        self._wanted = wanted
        self._stage = 0
        self._step: int | None = None
        self._waiting: list[tuple[RankLog, int]] = []  # The rows before the first step.

    def add(self, lines: list[_Line]) -> None:
        kinds = {line.kind for line in lines}
        if all(map(_is_metric_kind, kinds)):
            self._add_metrics(lines, kinds)
            return
        taken = 0
        for place in [place for place, line in enumerate(lines) if line.kind in _ANNOUNCEMENTS]:
            self.add(lines[taken:place])
            self._announce(lines[place])
            taken = place + 1
        kinds = set(filter(_is_metric_kind, kinds))
        self._add_metrics([line for line in lines[taken:] if line.kind in kinds], kinds)

    def end(self) -> None:
        for log, row in self._waiting:
            (log.unplaced if self._step is None else log.early).append(row)

    def _announce(self, line: _Line) -> None:
        try:
            said = msgspec.convert(line.payload, _ANNOUNCEMENTS[line.kind])
        except msgspec.ValidationError:  # The payload is null when memory ran out.
            said = None
        if line.kind == StageStart.KIND:
            self._stage += 1
        log = self._log_of(self._stage)
        if isinstance(said, StageStart):
            log.start = said
        elif isinstance(said, OwnAxis):
            log.own_axis.update(said.names)
        elif isinstance(said, Gaps):
            log.kinds.update(said.kinds)
            for name, gaps in said.by_name.items():
                log.gaps.setdefault(name, []).extend(gaps)

    def _add_metrics(self, lines: list[_Line], kinds: set[str]) -> None:
        if not lines:
            return
        log = self._log_of(self._stage)
        first = len(log.steps)
        try:
            log.steps.fromlist([line.step for line in lines])  # type: ignore[misc]
            self._step = log.steps[-1]
        except (TypeError, OverflowError):
            log.steps.extend(self._step_of(line, log, row) for row, line in enumerate(lines, first))
        if self._wanted.times:
            log.times += [line.time for line in lines]
        payloads = [line.payload for line in lines]
        if others := kinds.difference(MAIN_KINDS):
            log.kinds |= others
            payloads = [
                {line.kind: each} if line.kind in others and type(each) is dict else each
                for line, each in zip(lines, payloads, strict=True)
            ]
        found: defaultdict[str, list[Column]] = defaultdict(list)
        rows = array("I", range(first, len(log.steps)))
        for name, column in _columns_below("", rows, payloads, self._wanted.has):
            found[name].append(column)
        for name, columns in found.items():
            column = columns[0] if len(columns) == 1 else _merged(columns)
            if known := log.columns.get(name):
                known.rows.extend(column.rows)
                known.values.extend(column.values)
            else:
                log.columns[name] = Column(column.rows[:], column.values)

    def _step_of(self, line: _Line, log: RankLog, row: int) -> int:
        step = _whole(line.step)
        if step is None and type(line.payload) is dict:
            step = _whole(line.payload.get("step"))
        if step is None:
            log.stepless.add(row)
            step = self._step if line.reached is None else _whole(line.reached)
        if step is None:
            self._waiting.append((log, row))
            return 0
        self._step = step
        return step


_ANNOUNCEMENTS = {StageStart.KIND: StageStart, OwnAxis.KIND: OwnAxis, Gaps.KIND: Gaps}


def rises(steps: Sequence[int]) -> bool:
    return all(map(lt, steps, islice(steps, 1, None)))


def _is_metric_kind(kind: str) -> bool:
    return metric_prefix(kind) is not None


def _whole(value: object) -> int | None:
    if type(value) is not int:
        number = number_in(value)
        if number is None or not number.is_integer():
            return None
        value = int(number)
    return value if -(2**63) <= value < 2**63 else None


def _as_line(report: RawReport) -> _Line:
    payload = values_of(report.kind, msgspec.json.decode(report.payload))
    return _Line(report.kind, payload, report.step, report.time, report.reached)


def _chunks(
    batches: Iterable[bytes], decode: Callable[[bytes], list[_Line]]
) -> Iterator[list[_Line]]:
    lines: list[_Line] = []
    size = 0
    for data in batches:
        # Most ranks of a large job write nothing but vitals.
        if data.startswith(_VITALS_START[1:]) and data.count(_VITALS_START) + 1 == data.count(
            b"\n"
        ):
            continue
        lines += _decode_whole(data) if isinstance(data, SummaryLines) else decode(data)
        size += len(data)
        if len(lines) >= _CHUNK_LINES or size >= _CHUNK_BYTES:
            yield lines
            lines, size = [], 0
    yield lines


def _columns_below(
    above: str, rows: "array[int]", values: list[Any], test: Callable[[str], bool]
) -> Iterator[tuple[str, Column]]:
    """Yield the numbers in those of `values` that are objects. Nested keys join with a slash."""
    if _types_in(values) != {dict}:
        rows, values = _kept(rows, values, [type(value) is dict for value in values])
    for key, key_rows, items in _by_key(rows, values):
        name, kinds = above + key, _types_in(items)
        if dict in kinds:
            yield from _columns_below(name + "/", key_rows, items, test)
        if kinds != {dict} and test(name):
            column = _numbers(key_rows, items, kinds)
            if column.rows:
                yield name, column


def _by_key(
    rows: "array[int]", objects: list[dict[str, Any]]
) -> Iterator[tuple[str, "array[int]", list[Any]]]:
    keys, filled = sorted(set().union(*objects)), sum(map(len, objects))
    if filled == len(keys) * len(objects):
        yield from ((key, rows, [*map(itemgetter(key), objects)]) for key in keys)
        return
    if filled >= len(keys) * len(objects) * _SPARSE:
        for key in keys:
            yield key, rows, [*map(dict.get, objects, repeat(key))]
        return
    sparse: dict[str, tuple[array[int], list[Any]]] = {key: (array("I"), []) for key in keys}
    for row, each in zip(rows, objects, strict=True):
        for key, item in each.items():
            sparse[key][0].append(row)
            sparse[key][1].append(item)
    yield from ((key, *found) for key, found in sparse.items())


def _types_in(items: list[Any]) -> set[type]:
    """Most columns have one type, and counting that is quicker than building a set."""
    is_uniform = items and countOf(map(type, items), type(items[0])) == len(items)
    return {type(items[0])} if is_uniform else set(map(type, items))


def _numbers(rows: "array[int]", items: list[Any], kinds: set[type]) -> Column:
    if kinds == {float}:  # This takes half the time of giving `array` the list.
        return Column(rows, array("d", struct.pack(f"{len(items)}d", *items)))
    if not kinds <= {float, int, type(None)}:
        items = [*map(number_in, items)]
    if not kinds <= {float, int}:
        rows, items = _kept(rows, items, [*map(is_not, items, repeat(None))])
    try:
        return Column(rows, array("d", items))
    except OverflowError:
        return _numbers(rows, items, {object})


def _kept(
    rows: "array[int]", items: Sequence[Any], mask: list[bool]
) -> tuple["array[int]", list[Any]]:
    return array("I", compress(rows, mask)), [*compress(items, mask)]


def _merged(columns: list[Column]) -> Column:
    """Join the spellings of one name: the key `a/b`, and `b` inside `a`."""
    values = dict(chain.from_iterable(zip(*column, strict=True) for column in columns))
    rows = sorted(values)
    return Column(array("I", rows), array("d", map(values.__getitem__, rows)))


def _top_keys(name: str) -> set[str]:
    """Return each key of a payload that may hold `name`. A kind may stand before it."""
    parts = name.split("/")
    spans = ((start, end) for start in range(len(parts)) for end in range(start, len(parts)))
    return {"/".join(parts[start : end + 1]) for start, end in spans}
