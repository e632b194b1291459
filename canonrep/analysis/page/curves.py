"""A run's history as lines of a bounded number of points.

A long line is cut into buckets of neighbouring points. Each gives its mean, and a band from its
lowest value to its highest, so that no spike is lost and none is drawn as an oscillation.
"""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import islice, pairwise
from operator import le

from msgspec import Struct

from canonrep.formats.envelope import seconds_between
from canonrep.reading import Curve, History, chosen_metrics, higher_is_better

MOST_CHARTS = 60
MOST_AXES = 8
# A bucket takes about 27 bytes and Plotly takes 5 MB, so these keep a page near 10 MB.
_BUCKETS_ON_A_PAGE, _BUCKETS_IN_A_CHART = 160_000, 20_000
_FEWEST_BUCKETS, _MOST_BUCKETS = 20, 1000
# A bucket holds three numbers, so a line of fewer points than that would only grow by thinning.
_FEWEST_IN_A_BUCKET = 3
_DIGITS = 6
_NUMBER = re.compile(r"\d+")  # Padded for sorting, so that `layer2` comes before `layer10`.

Values = list[float | None]  # None is a value that is not finite, which leaves a gap.


class Places(Struct, omit_defaults=True):
    """Where a line's points lie. Metrics that were logged together share one."""

    steps: list[int]
    seconds: list[float]  # From the run's first value.
    # Of a thinned line only: each bucket's number of points, and its first and last step.
    counts: list[int] = []
    firsts: list[int] = []
    lasts: list[int] = []


class Line(Struct, omit_defaults=True):
    places: int  # An index into `Curves.places`.
    values: Values
    lows: Values = []
    highs: Values = []
    non_finite: int = 0
    first_non_finite: int | None = None
    abandoned_attempt: int | None = None


class Curves(Struct):
    places: list[Places]
    lines: dict[str, list[Line]]  # By metric: what was abandoned, then the history's own line.
    axes: dict[str, Line]  # The metrics that only rise, such as tokens, and so can be an x axis.

    @property
    def has_abandoned(self) -> bool:
        return any(line.abandoned_attempt for lines in self.lines.values() for line in lines)


def in_order(names: Iterable[str], globs: Sequence[str] = ()) -> list[str]:
    """Put the most telling first, and equals in the order of their names."""
    padded = {name: _NUMBER.sub(lambda found: found[0].zfill(20), name) for name in set(names)}
    return chosen_metrics(sorted(padded, key=lambda name: (padded[name], name)), globs)


def names_in(history: History) -> set[str]:
    return {*history.curves, *(each.name for each in history.abandoned)}


def curves_of(history: History, names: Sequence[str], runs_on_page: int) -> Curves:
    share = min(_BUCKETS_ON_A_PAGE // max(len(names), 1), _BUCKETS_IN_A_CHART) // runs_on_page
    thinner, buckets = _Thinner(history), min(share, _MOST_BUCKETS)
    lines: dict[str, list[Line]] = {name: [] for name in names}
    for name, attempt, curve in history.abandoned:
        if name in lines:
            # Its buckets are as wide as those of the history's own line.
            own = max(len(history.curves.get(name, curve).steps), len(curve.steps))
            lines[name].append(thinner.line(curve, buckets * len(curve.steps) // own, attempt))
    for name in lines.keys() & history.curves.keys():
        lines[name].append(thinner.line(history.curves[name], buckets))
    # Counters come last in the order of metrics, and are the likeliest axes.
    rising = (name for name in in_order(history.curves)[::-1] if _is_axis(name, history))
    axes = {name: thinner.axis(history.curves[name], buckets) for name in islice(rising, MOST_AXES)}
    return Curves(thinner.places, lines, axes)


def _is_axis(name: str, history: History) -> bool:
    values = history.curves[name].values
    if higher_is_better(name) is not None or not -math.inf < values[0] < values[-1] < math.inf:
        return False
    return all(map(le, values, islice(values, 1, None)))


class _Thinner:
    def __init__(self, history: History) -> None:
        self.places: list[Places] = []
        self._known: dict[object, int] = {}
        curves = [*history.curves.values(), *(each.curve for each in history.abandoned)]
        self._began = min((curve.times_at([0])[0] for curve in curves), default="")

    def line(self, curve: Curve, buckets: int, abandoned_attempt: int | None = None) -> Line:
        values, spans = curve.values, _spans(len(curve.steps), buckets)
        line = Line(self._places_of(curve, spans), [], abandoned_attempt=abandoned_attempt)
        for start, end in spans:
            bucket = [*values[start:end]]
            mean = sum(bucket) / len(bucket)
            if not math.isfinite(mean):
                finite = [*filter(math.isfinite, bucket)]
                if line.first_non_finite is None and len(finite) < len(bucket):
                    first = [*map(math.isfinite, bucket)].index(False)
                    line.first_non_finite = curve.steps[start + first]
                line.non_finite += len(bucket) - len(finite)
                # Each is divided first, because the sum of finite values can overflow.
                bucket, mean = finite, sum(value / len(finite) for value in finite)
            line.values.append(_rounded(mean) if bucket else None)
            if len(spans) < len(values):
                line.lows.append(_rounded(min(bucket)) if bucket else None)
                line.highs.append(_rounded(max(bucket)) if bucket else None)
        return line

    def axis(self, curve: Curve, buckets: int) -> Line:
        spans = _spans(len(curve.steps), buckets)
        return Line(self._places_of(curve, spans), [curve.values[_middle(span)] for span in spans])

    def _places_of(self, curve: Curve, spans: list[tuple[int, int]]) -> int:
        steps = curve.steps
        middles = [*map(_middle, spans)]
        places, times = Places([steps[at] for at in middles], []), curve.times_at(middles)
        if len(spans) < len(steps):
            places.counts = [end - start for start, end in spans]
            places.firsts = [steps[start] for start, _ in spans]
            places.lasts = [steps[end - 1] for _, end in spans]
        key = (*places.steps, *places.counts, *places.firsts, *places.lasts, *times)
        if key not in self._known:
            places.seconds = [round(seconds_between(self._began, time), 3) for time in times]
            self._known[key] = len(self.places)
            self.places.append(places)
        return self._known[key]


def _spans(count: int, buckets: int) -> list[tuple[int, int]]:
    """Return each bucket's bounds. The first point and the last stand alone, and stay exact."""
    buckets = max(buckets, _FEWEST_BUCKETS)
    if count <= _FEWEST_IN_A_BUCKET * buckets:
        return [*pairwise(range(count + 1))]
    inner = (1 + (count - 2) * number // buckets for number in range(buckets + 1))
    return [*pairwise([0, *inner, count])]


def _middle(span: tuple[int, int]) -> int:
    return (span[0] + span[1] - 1) // 2


def _rounded(value: float) -> float:
    """Keep six digits, or all those before the point: a count of parameters stays as it was."""
    if 10**_DIGITS <= abs(value) < 2**53:
        return round(value)
    return float(f"{value:.{_DIGITS}g}")
