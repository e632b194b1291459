"""Histories as a DuckDB table: a row for each run, step and rank, and a column for each name."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import get_close_matches
from functools import cache
from itertools import groupby
from math import isfinite
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from canonrep.errors import ConfigError
from canonrep.formats.metric_columns import Wanted
from canonrep.formats.metric_values import spelled
from canonrep.reading.curves import Curve, Piece
from canonrep.reading.database import free_title, identifier, literal, scratch_folder
from canonrep.reading.gap_filling import GapFiller
from canonrep.reading.history import History
from canonrep.reading.reader import Reader
from canonrep.reading.run_log import RunLog, read_history

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

FIXED_COLUMNS = ("run", "step", "time", "attempt", "rank")
_TYPES = {"step": "BIGINT", "time": "TIMESTAMP", "attempt": "BIGINT"}
# DuckDB is handed lines of columns. It shares the lines out among its threads.
_CELLS_IN_A_LINE = 2**16
_MOST_NAMED = 12

# One rank, every rank (None), or for each metric the lowest rank that logs it.
Ranks = int | Literal["lowest"] | None


class MetricTable:
    """Loads histories into `loaded.metrics`, and writes the query that shows them.

    `spelled` are the words of a user's query. A metric that is among them gets that very title.
    """

    def __init__(
        self,
        connection: "DuckDBPyConnection",
        names: Sequence[str] = (),
        spelled: Collection[str] = (),
    ) -> None:
        self._connection = connection
        self._names = list(dict.fromkeys(names))
        self._spelled = spelled
        self._runs: list[str] = []
        self._columns: dict[str, str] = {}  # The column of `loaded.metrics` for each name.
        self._is_in_order = True
        self._filler = GapFiller(connection)
        self._fillings: list[tuple[str, str]] = []  # A run, and a query for more of its points.
        self.warnings: list[str] = []
        self.notes: list[str] = []  # The warnings, and what was abandoned.

    @property
    def is_empty(self) -> bool:
        return not self._columns

    def load(
        self, reader: Reader, runs: Sequence[str], rank: Ranks, attempt: int | None = None
    ) -> None:
        """Refuse a mistyped name. If the runs have logged nothing, the table is empty."""
        self._runs = list(runs)
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
            path, longest = os.path.join(folder, "metrics.jsonl"), 0
            with open(path, "wb") as file:
                for number, run in enumerate(runs):
                    for line in self._lines(reader, run, rank, attempt):
                        data = msgspec.json.encode(line | {"run": number})
                        longest = max(longest, file.write(data + b"\n"))
            self._connection.execute(self._creation(path, longest))
        self._note_titles()
        if missing := [name for name in self._names if name not in self._columns]:
            only = rank if isinstance(rank, int) else None
            histories = (read_history(reader, run, rank=only, attempt=attempt) for run in runs)
            if known := sorted({name for history in histories for name in history.curves}):
                place = f"run {reader.name_of(runs[0])}" if len(runs) == 1 else reader.where
                place += f" on rank {only}" * (only is not None)
                raise no_such_metric(
                    missing[0], known, place + f" in attempt {attempt}" * bool(attempt)
                )

    @property
    def titles(self) -> list[str]:
        return [*FIXED_COLUMNS, *self._titles().values()]

    def select(self, with_run: bool = True, beside: tuple[str, str] | None = None) -> str:
        """`beside` are more columns, and their table, which has a row for each run's `number`."""
        shown = "".join(
            f", {self._columns.get(name, 'NULL::DOUBLE')} AS {identifier(title)}"
            for name, title in self._titles().items()
        )
        run = f"([{', '.join(map(literal, self._runs))}]::VARCHAR[])[run + 1] AS run, "
        source = f"{self._source()} m"
        if beside:
            shown, source = f"{shown}, {beside[0]}", f"{source} JOIN {beside[1]} ON number = m.run"
        is_in_order = self._is_in_order and not beside and not self._fillings
        order = "" if is_in_order else " ORDER BY m.run, m.step, m.rank"
        return f"SELECT {run * with_run}step, time, attempt, rank{shown} FROM {source}{order}"

    def _lines(
        self, reader: Reader, run: str, rank: Ranks, attempt: int | None
    ) -> Iterator[dict[str, Any]]:
        tables = 0
        for each, history in self._histories(reader, run, rank, attempt):
            by_rank: defaultdict[int, dict[str, Curve]] = defaultdict(dict)
            for column, name in self._columns_of(history).items():
                pieces = sorted(history.curves[name].pieces, key=_rank_of)
                for number, of_rank in groupby(pieces, key=_rank_of):
                    by_rank[number][column] = Curve([*of_rank])
            for number, curves in by_rank.items():
                tables += 1
                yield from (line | {"rank": number} for line in _cut(_aligned(curves)))
            about = f"run {reader.name_of(run)}{f', rank {each}' * bool(each)}: "
            self.notes += [about + note for note in history.notes]
            self.warnings += [about + history.warning] if history.warning else []
        self._is_in_order &= tables <= 1

    def _histories(
        self, reader: Reader, run: str, rank: Ranks, attempt: int | None
    ) -> Iterator[tuple[int | None, History]]:
        """Yield the history of each rank wanted. If it has gaps, their points are noted apart."""
        brief = RunLog(reader, run, Wanted(self._names), attempt, summaries=True)
        whole = cache(lambda: RunLog(reader, run, Wanted(self._names), attempt))
        for each in brief.ranks if rank is None else [None if rank == "lowest" else rank]:
            history = brief.history(each)
            if history.has_gaps:
                queries = None
                if not history.gaps_matter:
                    queries = self._filler.fill(brief, history, self._columns_of(history))
                history = whole().history(each) if queries is None else history
                self._fillings += [(run, query) for query in queries or ()]
            yield each, history

    def _columns_of(self, history: History) -> dict[str, str]:
        """Return the history's name for each column that it has."""
        summary = history.summary
        bare = [word for word in summary.full_names if word in self._spelled]
        names = self._names or [*history.curves, *bare]
        found = {name: summary.full_name(name) for name in names}
        return {
            self._columns.setdefault(name, f"m{len(self._columns)}"): full
            for name, full in found.items()
            if full is not None
        }

    def _source(self) -> str:
        if not self._fillings:
            return "loaded.metrics"
        numbers = {run: number for number, run in enumerate(self._runs)}
        parts = (f"SELECT {numbers[run]} AS run, * FROM ({query})" for run, query in self._fillings)
        points = f"({' UNION ALL BY NAME '.join(['FROM loaded.metrics', *parts])})"
        if len(self._columns) == 1:
            return points
        # A step's metrics can come from several rows. As in `_aligned`, the latest gives the time.
        values = ", ".join(f"any_value({column}) AS {column}" for column in self._columns.values())
        return (
            "(SELECT run, step, rank, unnest(max({attempt: attempt, time: time})), "
            f"{values} FROM {points} GROUP BY run, step, rank)"
        )

    def _creation(self, path: str, longest: int) -> str:
        types = _TYPES | dict.fromkeys(self._columns.values(), "DOUBLE")
        declared = ", ".join(f"{name}: '{kind}[]'" for name, kind in types.items())
        unnested = ", ".join(f"unnest({name}) AS {name}" for name in types)
        return (
            f"CREATE TABLE loaded.metrics AS SELECT run, rank, {unnested} FROM read_json("
            f"{literal(path)}, columns = {{run: 'INTEGER', rank: 'BIGINT', {declared}}}, "
            f"format = 'newline_delimited', maximum_object_size = {longest + 1}, "
            "ignore_errors = true, hive_partitioning = false)"
        )

    def _titles(self) -> dict[str, str]:
        """SQL ignores case, so a name that another column has in any case gets a `_`."""
        names = self._names or sorted(self._columns)
        taken, titles = set(FIXED_COLUMNS), {}
        for name in sorted(
            names, key=lambda name: (name not in self._spelled, name != name.lower())
        ):
            titles[name] = free_title(name, taken)
        return {name: titles[name] for name in names}

    def _note_titles(self) -> None:
        titles = self._titles()
        plain = {name.lower(): name for name, title in titles.items() if name == title}
        said = [
            f"SQL ignores case, so beside {plain[name.lower()]} the metric {name} "
            f"is the column {title}"
            for name, title in titles.items()
            if name != title and name.lower() in plain
        ]
        self.warnings += said[:_MOST_NAMED]
        self.notes += said[:_MOST_NAMED]


def no_such_metric(name: str, known: list[str], place: str) -> ConfigError:
    close = get_close_matches(name, known, _MOST_NAMED)
    shown = [*dict.fromkeys([*close, *known])][:_MOST_NAMED]
    advice = f"choose from {', '.join(shown)}" + ", ..." * (len(known) > len(shown))
    return ConfigError(
        f"there is no metric {name!r} in {place}; {advice if known else 'none has been logged'}",
        setting="names",
        values={"argument": name},
    )


def _rank_of(piece: Piece) -> int:
    return piece.log.rank


def _aligned(curves: dict[str, Curve]) -> dict[str, Sequence[Any]]:
    """Return one rank's curves as columns of equal length. A row has its latest point's time."""
    # Metrics that were logged together have the same rows, and need to be looked at only once.
    distinct = {tuple(id(piece.rows) for piece in curve.pieces): curve for curve in curves.values()}
    longest, *others = sorted(distinct.values(), key=lambda curve: -len(curve.steps))
    steps, attempts, times = longest.steps, longest.attempts, longest.times
    if others:
        latest = dict(zip(steps, zip(attempts, times, strict=True), strict=True))
        for curve in others:
            for step, attempt, time in zip(curve.steps, curve.attempts, curve.times, strict=True):
                latest[step] = max(latest.get(step, (0, "")), (attempt, time))
        steps = sorted(latest)
        attempts, times = [latest[step][0] for step in steps], [latest[step][1] for step in steps]
    columns: dict[str, Sequence[Any]] = {"step": steps, "time": times, "attempt": attempts}
    for column, curve in curves.items():
        values: Sequence[Any] = curve.values
        # JSON has no number for NaN. One that is there makes the sum not finite.
        if not isfinite(sum(values)):
            values = [*map(spelled, values)]
        if len(values) < len(steps):
            values = [*map(dict(zip(curve.steps, values, strict=True)).get, steps)]
        columns[column] = values
    return columns


def _cut(columns: dict[str, Sequence[Any]]) -> Iterable[dict[str, Any]]:
    rows = max(_CELLS_IN_A_LINE // len(columns), 16)
    for start in range(0, len(columns["step"]), rows):
        yield {name: [*cells[start : start + rows]] for name, cells in columns.items()}
