"""A run's history: the one account of what it logged, over all its attempts and ranks.

Curves, summaries, the run's step and its divergence all come from here. docs/reference/reading.md
gives the rules, and tests/reading/reference.py follows them in the plainest way. They are applied
in turn:

1. Each stage trains or does not. An attempt that no callback announced is one stage.
2. Rows that have no step are placed.
3. A training abandons what earlier stages logged at its first step or later.
4. Of several values at one step, one stays.
"""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

from canonrep.formats.metric_columns import Column, RankLog, Wanted, rises, steps_at
from canonrep.formats.metric_values import AFTER
from canonrep.formats.stages import StageStart
from canonrep.reading.curves import Curve, Piece, Summary
from canonrep.reading.metric_names import is_counter, is_evaluation, is_training_loss

_MOST_NAMED = 3
# A training that begins at 0 or 1 starts over, so it also abandons steps that count other things.
_FIRST_STEPS = 1

_Columns = dict[str, tuple[RankLog, Column]]


class Stage(NamedTuple):
    """An attempt, or a part of one that a callback announced. `trains` is None if nothing tells."""

    attempt: int
    trains: bool | None
    first_step: int | None


class Abandoned(NamedTuple):
    """What one attempt logged of one metric, and a later training left behind."""

    name: str
    attempt: int
    curve: Curve


class History:
    """`step` is the highest of any training, and `hidden` counts the replaced values."""

    def __init__(self, stages: list[Stage]) -> None:
        self.stages = stages
        # By attempt. One that logged no metric, and that no callback spoke of, is not here.
        self.trains: dict[int, bool] = {}
        for stage in stages:
            if stage.trains is not None:
                self.trains[stage.attempt] = self.trains.get(stage.attempt) or stage.trains
        self.curves: dict[str, Curve] = {}
        self.step: int | None = None
        self.hidden: Counter[str] = Counter()
        self.kinds: set[str] = set()
        # Only in a history that was read from summaries: whether its curves lack points, and
        # whether those could change its summary, its step or its warning.
        self.has_gaps = self.gaps_matter = False
        # By metric: each log that lacks points, and the step below which those are the history's.
        self.gaps: dict[str, list[tuple[RankLog, int]]] = {}
        self._abandoned: list[tuple[str, Piece, int]] = []  # Each with the step of the cut.

    @cached_property
    def summary(self) -> Summary:
        full_names = defaultdict(list)
        for name in self.curves if self.kinds else ():
            for place in (place for place, character in enumerate(name) if character == "/"):
                if name[:place] in self.kinds:
                    full_names[name[place + 1 :]].append(name)
        last = {name: curve.pieces[-1].values[-1] for name, curve in self.curves.items()}
        return Summary(last, dict(full_names))

    @cached_property
    def abandoned(self) -> list[Abandoned]:
        return [
            Abandoned(name, piece.log.attempt, _settled([piece])[0])
            for name, piece, _ in self._abandoned
        ]

    @property
    def warning(self) -> str | None:
        """Say which values the curves leave out, though no later training abandoned them."""
        if not self.hidden:
            return None
        names = [name for name, _ in self.hidden.most_common()]
        shown = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
        count = self.hidden.total()
        return (
            f"{count:,} value{'s' * (count != 1)} of {shown} {'are' if count > 1 else 'is'} hidden "
            "by a later one at the same step; the SQL view `logs` has every row"
        )

    @property
    def setback(self) -> str | None:
        """Say that a later training has not got as far as one whose steps it abandoned."""
        beyond = [
            (end, piece.log.attempt)
            for name, piece, _ in self._abandoned
            if (end := max(piece.steps))
            > (self.curves[name].pieces[-1].steps[-1] if name in self.curves else -math.inf)
        ]
        if not beyond:
            return None
        step, attempt = max(beyond)
        return (
            f"what attempt {attempt} logged up to step {step} is partly left out, because a later "
            f"training went back; `canonrep metrics --attempt {attempt}` shows it"
        )

    @property
    def notes(self) -> list[str]:
        """Say all that the curves leave out."""
        spans: defaultdict[int, list[int]] = defaultdict(list)
        for _, piece, first in self._abandoned:
            spans[piece.log.attempt] += first, max(piece.steps)
        notes = [
            f"steps {min(steps)} to {max(steps)} of attempt {attempt} are left out, because a "
            "later training began at or before them"
            for attempt, steps in sorted(spans.items())
        ]
        return [*notes, self.warning] if self.warning else notes


def _by_stage(logs: list[RankLog]) -> dict[tuple[int, int], tuple[list[RankLog], _Columns]]:
    """Give each stage its logs, and each name's column from the attempt's lowest rank with it."""
    lowest: dict[tuple[int, str], int] = {}
    stages: dict[tuple[int, int], tuple[list[RankLog], _Columns]] = {}
    for log in sorted(logs, key=lambda log: log.rank):
        of_stage, columns = stages.setdefault((log.attempt, log.stage), ([], {}))
        of_stage.append(log)
        for name, column in log.columns.items():
            if lowest.setdefault((log.attempt, name), log.rank) == log.rank:
                columns[name] = log, column
    return dict(sorted(stages.items()))


def _announcement(of_stage: list[RankLog]) -> StageStart | None:
    return next((log.start for log in of_stage if log.start), None)


def judge_stages(logs: list[RankLog], is_alone: bool = False) -> dict[tuple[int, int], Stage]:
    """Decide whether each stage trains, and from which step."""
    stages = {}
    own_axis = set[str]().union(*(log.own_axis for log in logs))
    earlier: Counter[str] = Counter()  # How often the trainings so far have logged each metric.
    for key, (of_stage, columns) in _by_stage(logs).items():
        said = _announcement(of_stage)
        first_step = said.first_step if said else None
        if is_alone:
            stages[key] = Stage(key[0], said.trains if said else True, first_step)
            continue
        counts = Counter(
            {
                name: len(column.rows) + sum(gap.points for gap in log.gaps.get(name, ()))
                for name, (log, column) in columns.items()
                if name not in own_axis and not is_counter(name)
            }
        )
        main = [name for name in _most_often(earlier) if name in counts]
        trains: bool | None
        if said:
            trains, main = said.trains, main or _most_often(counts)
        else:
            # A baseline that was measured once is no curve that a training would have to continue.
            is_first = not earlier or max(earlier.values()) == 1 < max(counts.values(), default=0)
            trains = (bool(main) or is_first) if columns else None
        if trains and first_step is None:
            first_step = min(chain(*(_given_steps(*columns[name]) for name in main)), default=None)
        stages[key] = Stage(key[0], trains, first_step if trains else None)
        if trains:
            earlier.update(counts)
    return stages


def _most_often(counts: Counter[str]) -> list[str]:
    """Name the metrics logged most often. An evaluation may log one too, unless it is the loss."""
    weights = {
        name: (count, is_training_loss(name), not is_evaluation(name))
        for name, count in counts.items()
    }
    most = max(weights.values(), default=None)
    return [name for name, weight in weights.items() if weight == most]


def _given_steps(log: RankLog, column: Column) -> Iterable[int]:
    unknown = {*log.early, *log.unplaced}
    rows = [row for row in column.rows if row not in unknown] if unknown else column.rows
    return map(log.steps.__getitem__, rows)


def history_from(
    logs: list[RankLog], stages: dict[tuple[int, int], Stage], wanted: Wanted
) -> History:
    history = History([*stages.values()])
    own_axis = set[str]().union(*(log.own_axis for log in logs))
    pieces: defaultdict[str, list[Piece]] = defaultdict(list)
    by_stage, placer = _by_stage(logs), _Placer(logs)
    for key in sorted({*stages, *by_stage}):
        of_stage, columns = by_stage.get(key, ([], {}))
        # A rank above those that were judged may have a stage of its own.
        if (stage := stages.get(key)) is None:
            said = _announcement(of_stage)
            stage = Stage(key[0], said.trains if said else history.trains.get(key[0]), None)
        trains = stage.trains is not False
        if stage.first_step is not None:
            placer.rewind(stage.first_step)
            history._abandoned += _abandon(pieces, key[0], stage.first_step, own_axis)
        steps = {log: placer.steps_of(log, trains) for log in of_stage}
        gathered: dict[tuple[RankLog, int], tuple[array[int], array[int]]] = {}
        for name, (log, (rows, values)) in columns.items():
            if not wanted.has(name):
                continue
            # The metrics of one row share their steps.
            known = gathered.get((log, len(rows)))
            if known is None or known[0] != rows:
                known = gathered[log, len(rows)] = rows, steps_at(steps[log], rows)
            pieces[name].append(Piece(log, trains, *known, values, log.gaps.get(name, ())))
        history.kinds.update(*(log.kinds for log in of_stage))
    _settle_all(history, pieces, own_axis)
    history.has_gaps = any(log.gaps for log in logs)
    for name, of_name in pieces.items() if history.has_gaps else ():
        history.gaps_matter |= _gaps_matter(of_name)
        history.gaps[name] = [(p.log, max(gap.before for gap in p.gaps)) for p in of_name if p.gaps]
    return history


class _Placer:
    """Finds a step for the rows whose writer had given none yet, stage by stage."""

    def __init__(self, logs: list[RankLog]) -> None:
        self._is_needed = any(log.early or log.unplaced for log in logs)
        self._with_steps = {log.rank for log in logs if len(log.unplaced) < len(log.steps)}
        self._counts: Counter[int] = Counter()
        self._reached = 0

    def rewind(self, first_step: int) -> None:
        self._reached = max(min(self._reached, first_step - 1), 0)

    def steps_of(self, log: RankLog, trains: bool) -> "array[int]":
        if not self._is_needed or not log.steps:
            return log.steps
        if trains and log.rank not in self._with_steps:
            first = self._counts[log.rank]
            self._counts[log.rank] += len(log.steps)
            self._reached = max(self._reached, self._counts[log.rank] - 1)
            return array("q", range(first, self._counts[log.rank]))
        steps = log.steps[:]
        for row in log.early:
            steps[row] = self._reached
        if trains:
            self._reached = max(self._reached, *steps)
        for row in log.unplaced:
            steps[row] = self._reached
        return steps


def _abandon(
    pieces: dict[str, list[Piece]], attempt: int, first_step: int, own_axis: set[str]
) -> Iterator[tuple[str, Piece, int]]:
    """Take what lies at `first_step` or later out of `pieces`, and yield it."""
    for name, of_name in pieces.items():
        if name in own_axis and first_step > _FIRST_STEPS:
            continue
        limit = -(2**63) if name in own_axis else first_step
        for place, piece in enumerate(of_name):
            # What no callback announced may be a forked child's, and need not have come earlier.
            if (piece.log.attempt, piece.log.stage) != (attempt, 0) and max(piece.steps) >= limit:
                of_name[place], abandoned = piece.cut_at(limit)
                yield name, abandoned, max(limit, min(piece.steps))
        of_name[:] = [piece for piece in of_name if piece.rows]


def _settle_all(history: History, pieces: dict[str, list[Piece]], own_axis: set[str]) -> None:
    curves, rising = {}, dict[int, bool]()  # By the id of steps, which metrics share.
    for name, of_name in sorted(pieces.items()):
        for piece in of_name:
            if id(piece.steps) not in rising:
                rising[id(piece.steps)] = rises(piece.steps)
        ends = [step for piece in of_name for step in {piece.steps[0]: 0, piece.steps[-1]: 0}]
        if all(rising[id(piece.steps)] for piece in of_name) and rises(ends):
            curves[name] = Curve(of_name)
            continue
        curves[name], after, hidden = _settled(of_name)
        if not is_counter(name):
            history.hidden += Counter({name: hidden[False], AFTER + name: hidden[True]})
            if after.pieces and AFTER + name not in pieces:
                curves[AFTER + name] = after
            else:
                history.hidden += Counter({name: len(after.steps)})
    history.curves = {name: curves[name] for name in sorted(curves) if curves[name].pieces}
    for names in (pieces.keys() - own_axis, own_axis & pieces.keys()):
        ends = [
            piece.steps[-1] if rising[id(piece.steps)] else max(piece.steps)
            for name in names
            for piece in pieces[name]
            if piece.trains
        ]
        if history.step is None:
            history.step = max(ends, default=None)


def _settled(pieces: list[Piece]) -> tuple[Curve, Curve, Counter[bool]]:
    """Keep one value at each step. Also return those that came after it, and how many of each
    are hidden.

    A value replaces an earlier one only if it comes from a training, and with a step of its own.
    """
    kept: dict[int, tuple[int, int, float]] = {}  # By step: the piece, the row and the value.
    after: dict[int, tuple[int, int, float]] = {}
    hidden: Counter[bool] = Counter()
    for place, piece in enumerate(pieces):
        for row, step, value in zip(piece.rows, piece.steps, piece.values, strict=True):
            target = kept
            if step in kept and (not piece.trains or row in piece.log.stepless):
                target = after
            if (old := target.get(step)) and (target is after or old[0] == place):
                is_same = old[2] == value or (math.isnan(old[2]) and math.isnan(value))
                hidden[target is after] += not is_same
            target[step] = place, row, value
    return _curve(kept, pieces), _curve(after, pieces), hidden


def _gaps_matter(pieces: list[Piece]) -> bool:
    """Tell whether a point that a summary lacks could meet another at its step, or be the last."""
    if not (gaps := sorted(gap for piece in pieces for gap in piece.gaps)):
        return False
    steps = sorted(chain.from_iterable(piece.steps for piece in pieces))
    last = max((max(piece.steps) for piece in pieces if piece.trains), default=-math.inf)
    return (
        gaps[-1].before > last
        or any(one.before > other.after for one, other in pairwise(gaps))
        or any(bisect_right(steps, gap.after) < bisect_left(steps, gap.before) for gap in gaps)
    )


def _curve(points: dict[int, tuple[int, int, float]], pieces: list[Piece]) -> Curve:
    found = []
    in_order = [(*points[step], step) for step in sorted(points)]
    for place, group in groupby(in_order, key=itemgetter(0)):
        _, rows, values, steps = zip(*group, strict=True)
        columns = array("I", rows), array("q", steps), array("d", values)
        found.append(Piece(pieces[place].log, pieces[place].trains, *columns))
    return Curve(found)
