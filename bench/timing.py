"""Times rivals in turns, so that a slow moment on the machine falls on all of them alike."""

import gc
import multiprocessing
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module


@dataclass(frozen=True)
class Row:
    """One comparison. `goal` is the highest ratio that we aim for, or None if there is no aim."""

    measure: str
    against: str
    ours: float
    theirs: float
    goal: float | None = None
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


def race(
    rivals: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 41,
    calls: int = 1,
    before_turn: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Return each rival's median seconds a call. A turn is `calls` calls; the order is shuffled."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    order = list(rivals.items())
    shuffle = random.Random(0).shuffle
    for _, rival in order:
        before_turn()
        rival()
    gc.collect()
    gc.freeze()  # The collector still runs, but does not bill a rival for the workloads.
    for _ in range(rounds):
        shuffle(order)
        for name, rival in order:
            before_turn()
            start = time.perf_counter()
            for _ in range(calls):
                rival()
            samples[name].append((time.perf_counter() - start) / calls)
    gc.unfreeze()
    return {name: statistics.median(times) for name, times in samples.items()}


def measure_apart(area: str) -> list[Row]:
    """Give an area a new process. The heap that another has left can halve an encoder's speed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, area).result()


def _measure(area: str) -> list[Row]:
    return import_module(f"bench.{area}").measure()


def peak_memory(work: Callable[[], object]) -> int:
    """Return the most bytes that Python's allocators held for `work` at one time."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
