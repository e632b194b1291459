"""Work that a second thread begins while the first has other things to do."""

import _thread
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from canonrep.support.interrupts import suppress

T = TypeVar("T")


class HeadStart(Generic[T]):
    """The work is done by whichever thread comes first, so the other need never run.

    It must be safe to repeat: if it fails on the second thread, the first does it again, and so
    raises the error itself.
    """

    __slots__ = ("_is_wanted", "_lock", "_results", "_work")

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._lock = _thread.allocate_lock()
        self._is_wanted = True
        self._results: list[T] = []

    def work_early(self) -> None:
        with self._lock:
            if self._is_wanted:
                # Not `suppress`, which needs memory: the error may be that there is none.
                try:  # noqa: SIM105
                    self._results.append(self._work())
                except BaseException:
                    pass

    def result(self) -> T:
        self._is_wanted = False
        with self._lock:  # Waits for the second thread, if it has begun.
            pass
        if not self._results:
            self._results.append(self._work())
        return self._results[0]


def start_in_turn(jobs: Sequence[HeadStart[Any]]) -> None:
    """Have one new thread do each job that has not been asked for by the time it gets there."""

    def work() -> None:
        for job in jobs:
            job.work_early()

    # Not `Thread.start`, which waits for the thread, and for ever if that has no memory.
    with suppress(RuntimeError, MemoryError):
        _thread.start_new_thread(work, ())
