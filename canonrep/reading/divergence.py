"""Whether a run's training loss ran away, and from which step."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence

from msgspec import Struct

from canonrep.reading.curves import Curve
from canonrep.reading.history import History
from canonrep.reading.metric_names import is_evaluation, is_gradient_norm, is_loss, is_the_loss

# A finite loss has exploded if it ends this many times above its best, and above where it began.
_ABOVE_BEST = 1e4
_ABOVE_FIRST = 100
# A loss near 0 can grow by many orders of magnitude and still be small.
_SMALLEST_BEST = 0.01
# A side loss that has come back this often from NaN is expected to do so again.
_RECOVERIES = 2
# How many values before the end are searched for the start of a spike.
_MOST_SEARCHED = 500
_BASELINE_VALUES = range(3, 51)
# A spike is this far above the median of the values before it, in both measures.
_DEVIATIONS = 6
_SHARE = 0.25


class Divergence(Struct, frozen=True, kw_only=True):
    """`step` is where the spike began, or `non_finite_step` if there was none.

    A loss that exploded and is still finite has no `non_finite_step`.
    """

    name: str
    rank: int
    step: int | None
    non_finite_step: int | None
    baseline: float | None = None
    peak: float | None = None


def divergence_of(history: History) -> Divergence | None:
    curves, judged = _judged(history)
    found = (_divergence(name, curves, judged) for name in judged)
    return min(filter(None, found), key=lambda each: each.step or 0, default=None)


def may_have_diverged(history: History) -> bool:
    """Go by the curves' first and last points alone. If this says no, so does `divergence_of`."""
    curves, judged = _judged(history)
    return any(_may_have_diverged(curves[name], curves) for name in judged)


@functools.lru_cache(2**14)
def bears_on_divergence(name: str) -> bool:
    return is_loss(name) or is_gradient_norm(name)


def _judged(history: History) -> tuple[dict[str, Curve], list[str]]:
    """Judge the loss itself; or else its parts, as in a GAN; or else the validation losses."""
    curves = {
        name: Curve(pieces)
        for name, curve in history.curves.items()
        if bears_on_divergence(name) and (pieces := [each for each in curve.pieces if each.trains])
    }
    losses = [name for name in curves if is_loss(name)]
    parts = [name for name in losses if not is_evaluation(name)]
    whole = [*filter(is_the_loss, losses)]
    lowest = min((curves[name].rank for name in whole), default=0)
    return curves, [name for name in whole if curves[name].rank == lowest] or parts or losses


def _may_have_diverged(curve: Curve, curves: dict[str, Curve]) -> bool:
    first, last = curve.values[0], curve.values[-1]
    if last == 0.0:
        norms = (curves[name] for name in curves if is_gradient_norm(name))
        return not all(math.isfinite(norm.values[-1]) for norm in norms)
    start = abs(first) if math.isfinite(first) else 0.0
    return not -math.inf < last < max(_ABOVE_BEST * _SMALLEST_BEST, _ABOVE_FIRST * start)


def _divergence(name: str, curves: dict[str, Curve], judged: list[str]) -> Divergence | None:
    curve = curves[name]
    values, steps = curve.values, curve.steps
    lost = _last_stretch(values, lambda value: not math.isfinite(value))
    if lost == len(values):
        lost = _shown_as_zero(curve, curves)
    elif _is_placeholder(name, lost, curves, judged):
        return None
    if lost < len(values):
        end, non_finite_step = lost, steps[lost]
    elif (limit := _explosion_limit(curve)) is not None:
        # The spike's start is sought from where the loss passed the limit for good.
        end, non_finite_step = _last_stretch(values, lambda value: not value < limit) + 1, None
    else:
        return None
    searched = [n for n in range(max(end - _MOST_SEARCHED, 0), end) if math.isfinite(values[n])]
    spike = _spike([values[place] for place in searched])
    if spike is None and non_finite_step is not None:
        return Divergence(
            name=name, rank=curve.rank, step=non_finite_step, non_finite_step=non_finite_step
        )
    best = min(filter(math.isfinite, values))
    start, baseline = (searched[spike[0]], spike[1]) if spike else (end - 1, best)
    return Divergence(
        name=name,
        rank=curve.rank,
        step=steps[start],
        non_finite_step=non_finite_step,
        baseline=baseline,
        peak=max(filter(math.isfinite, values[start:lost])),
    )


def _last_stretch(values: Sequence[float], test: Callable[[float], bool]) -> int:
    """Return the index from which every value passes."""
    return len(values) - sum(1 for _ in itertools.takewhile(test, reversed(values)))


def _is_placeholder(name: str, lost: int, curves: dict[str, Curve], judged: list[str]) -> bool:
    """Tell whether the NaNs at the end of a loss only stand for "not measured"."""
    curve = curves[name]
    if lost == 0:
        others = (curves[other].values[-1] for other in judged if other != name)
        return is_evaluation(name) or any(map(math.isfinite, others))
    stretches = itertools.groupby(curve.values[:lost], key=math.isfinite)
    gaps = [len([*values]) for is_finite, values in stretches if not is_finite]
    if is_the_loss(name):
        # A row of validation results may fill the training loss in with NaN.
        return bool(gaps) and any(
            other.steps[-1] == curve.steps[-1] and math.isfinite(other.values[-1])
            for other in (curves[each] for each in curves if is_loss(each) and is_evaluation(each))
        )
    return len(gaps) >= _RECOVERIES and len(curve.values) - lost <= 2 * max(gaps)


def _shown_as_zero(curve: Curve, curves: dict[str, Curve]) -> int:
    """Return the index from which a loss of 0.0 stands for NaN, as in the transformers Trainer.

    Only the gradient's norm shows that. The norm alone proves nothing: with loss scaling it
    overflows now and then.
    """
    zeros = _last_stretch(curve.values, lambda value: value == 0.0)
    for norm in (curves[name] for name in curves if is_gradient_norm(name)):
        lost = _last_stretch(norm.values, lambda value: not math.isfinite(value))
        if lost < len(norm.values):
            later = (
                n for n in range(zeros, len(curve.steps)) if curve.steps[n] >= norm.steps[lost]
            )
            return next(later, len(curve.values))
    return len(curve.values)


def _explosion_limit(curve: Curve) -> float | None:
    """Return the value from which this loss counts as exploded, if it ends there."""
    last = curve.values[-1]
    if last < _ABOVE_BEST * _SMALLEST_BEST:
        return None
    first = next(filter(math.isfinite, curve.values))
    best = min(filter(math.isfinite, curve.values))
    limit = max(_ABOVE_BEST * max(abs(best), _SMALLEST_BEST), _ABOVE_FIRST * abs(first))
    return limit if last >= limit else None


def _spike(values: list[float]) -> tuple[int, float] | None:
    """Return the first index from which the loss never came back, and its level before."""
    for start in range(_BASELINE_VALUES.start, len(values)):
        before = values[max(start - _BASELINE_VALUES[-1], 0) : start]
        level = statistics.median_low(before[-10:])
        # Changes from step to step measure the noise, and a falling curve does not inflate them.
        noise = statistics.median_low(abs(b - a) for a, b in itertools.pairwise(before))
        if min(values[start:]) > level + max(_DEVIATIONS * noise, _SHARE * abs(level)):
            return start, level
    return None
