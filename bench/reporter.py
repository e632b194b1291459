"""What a Reporter adds to `encode` and `persist`, and what its calls for every step cost."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import workloads
from bench.timing import Row, race
from canonrep import Reporter, Spool, encode

_ROUNDS = 31


def measure() -> list[Row]:
    rows = []
    for name, payload in (workloads.large() | {"small": workloads.small()}).items():
        with tempfile.TemporaryDirectory() as folder:
            rows.append(_report(name, payload, Path(folder)))
            rows.append(_background(name, payload, Path(folder)))
    with tempfile.TemporaryDirectory() as folder:
        return rows + _every_step(Path(folder))


def _report(name: str, payload: Any, folder: Path) -> Row:
    # New ids, or `persist` would find the bytes there already and write nothing.
    spool, ids = Spool(folder / "plain"), map(str, itertools.count())
    with Reporter(folder / "reporter") as reporter:
        times = race(
            {
                "ours": lambda: reporter.report("batch", payload, step=1),
                "theirs": lambda: spool.persist(encode(payload), id=next(ids)),
            },
            rounds=_ROUNDS,
        )
    _require_whole(reporter)
    goal = None if name == "small" else 1.25
    return Row(f"report, {name}", "encode + persist", times["ours"], times["theirs"], goal)


def _background(name: str, payload: Any, folder: Path) -> Row:
    """Time how long the caller is held. The writer catches up between turns, as in a real step."""
    with Reporter(folder / "background", background=True) as reporter:
        rivals: dict[str, Callable[[], object]] = {
            "ours": lambda: reporter.report("batch", payload, step=1),
            "theirs": lambda: encode(payload),
        }
        times: dict[str, list[float]] = {rival: [] for rival in rivals}
        for _ in range(_ROUNDS):
            for rival, call in rivals.items():
                # Each rival follows a write, and so finds the caches as cold as the other does.
                reporter.report("batch", payload)
                reporter.flush()
                start = time.perf_counter()
                call()
                times[rival].append(time.perf_counter() - start)
                reporter.flush()
    _require_whole(reporter)
    ours, theirs = map(statistics.median, times.values())
    goal = None if name == "small" else 1.5
    return Row(f"report in the background, {name}", "encode", ours, theirs, goal)


class _Idle:
    def call(self, *arguments: object, threshold_pct: float = 0) -> None:
        pass


def _every_step(folder: Path) -> list[Row]:
    idle, steps = _Idle(), itertools.count()
    with Reporter(folder) as reporter:
        times = race(
            {
                "progress": lambda: reporter.progress(next(steps)),
                "estimate": lambda: reporter.estimate("peak", 100.0, 104.0, threshold_pct=10),
                "call": lambda: idle.call("peak", 100.0, 104.0, threshold_pct=10),
            },
            calls=10_000,
        )
    return [
        Row("progress", "an empty method", times["progress"], times["call"], 5),
        Row("estimate that does not miss", "an empty method", times["estimate"], times["call"], 5),
    ]


def _require_whole(reporter: Reporter) -> None:
    stats = reporter.stats
    if stats.degraded or stats.omitted or stats.failed:
        raise RuntimeError(f"the Reporter did less work than its rival: {stats}")
