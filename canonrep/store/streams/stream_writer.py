"""One process's rows: a series of segments, each of which takes its room before it is written."""

import threading
from collections import deque
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from canonrep.store.access import SpoolAccess
from canonrep.store.budget.limits import Budget
from canonrep.store.fs import failures
from canonrep.store.streams import segments, summaries
from canonrep.store.streams.appending import Appender
from canonrep.store.streams.room import Blocks
from canonrep.store.streams.segments import Segment


class _Open(NamedTuple):
    appender: Appender
    blocks: Blocks


class StreamWriter:
    """One thread may `append` while another is in `sync`, so a slow sync holds up no write.

    `rows` and `size` count what was handed to the kernel. `unsure_rows` and `unsure_size` count
    the part of that whose sync failed.
    """

    def __init__(
        self, store: SpoolAccess, run: str, attempt: int, rank: int, quota: Budget | None
    ) -> None:
        self.rows = self.size = self.unsure_rows = self.unsure_size = 0
        self._store = store
        self._place = run, attempt, rank
        self._quota = quota
        self._current: _Open | None = None
        self._appending = threading.Lock()
        self._ended: deque[_Open] = deque()
        self.unsummarised: deque[Segment] = deque()

    def append(self, lines: bytes) -> None:
        """Write whole lines, in order, until one meets a `BudgetError` or another `SpoolError`."""
        with self._appending, failures.explained("append rows in", str(self._store.path)):
            self._heed_new_budget()
            while lines:
                first = lines.index(b"\n") + 1
                appender, blocks = self._segment_for(first, len(lines))
                rows, size = appender.rows, appender.size
                end = min(blocks.reach(size + first, size + len(lines)), segments.SEGMENT_BYTES)
                stop = lines.rfind(b"\n", 0, end - size) + 1 or first
                try:
                    appender.append(lines[:stop])
                finally:
                    self.rows += appender.rows - rows
                    self.size += appender.size - size
                lines = lines[stop:]

    def is_ready_for(self, size: int) -> bool:
        """Would an append of `size` bytes need no new segment and no more room? This has no I/O."""
        if (current := self._current) is None or current.appender.is_broken:
            return False
        return current.appender.size + size <= min(current.blocks.size, segments.SEGMENT_BYTES)

    def sync(self) -> None:
        """Make every row so far durable. A failure in one segment keeps no other from its sync."""
        current, errors = self._current, []
        while self._ended:
            ended = self._ended.popleft()
            if ended is current:
                current = None
            try:
                self._sync(ended.appender)
            except OSError as error:
                errors.append(error)
            self._finish(ended)
        try:
            if current is not None:
                self._sync(current.appender)
        except OSError as error:
            errors.append(error)
        if current is not None and not self._is_in_place(current.appender):
            current.appender.is_broken = True  # So the next row starts a segment at the path.
        else:
            self._prepare_room()
        if errors:
            raise failures.explain(errors[0], "sync rows in", str(self._store.path))

    def close(self) -> None:
        """Sync and end the segment. No `append` may be under way."""
        self._end_segment()
        self.sync()

    def summarise(self) -> None:
        """Give the segments that have ended their summaries. Readers can do without those."""
        while self.unsummarised:
            summaries.try_to_write(self._store, self.unsummarised.popleft())

    def _segment_for(self, first: int, whole: int) -> _Open:
        """Return the segment that takes a row of `first` bytes. An empty one takes any row."""
        if (current := self._current) is not None and not current.appender.is_broken:
            size = current.appender.size
            if not size or size + first <= segments.SEGMENT_BYTES:
                return current
        self._end_segment()
        identity = self._store.run_writing("start a segment in", lambda folders: folders.identity)
        segment = Segment(*self._place, segments.new_name(identity), str(self._store.path))
        blocks = Blocks(self._store, segment, self._quota, self.size)
        try:
            blocks.reach(first, whole)
            create = partial(Appender.create, segment=segment)
            self._current = _Open(self._store.run_writing("start a segment in", create), blocks)
        except Exception:
            blocks.close(0)
            raise
        return self._current

    def _is_in_place(self, appender: Appender) -> bool:
        """False once the spool was moved: rows would follow it, while reports go by its path."""
        with suppress(OSError):
            return appender.is_at_its_path()
        return True

    def _heed_new_budget(self) -> None:
        if self._current is not None:
            self._current.blocks.heed_new_budget(self._current.appender.size)

    def _prepare_room(self) -> None:
        # An idle stream must give up its block too, or that would keep reports out of the budget.
        if self._appending.acquire(blocking=False):
            try:
                with suppress(OSError):
                    self._heed_new_budget()
            finally:
                self._appending.release()
        if (current := self._current) is not None:
            current.blocks.take_ahead(current.appender.size)

    def _end_segment(self) -> None:
        # In this order, so that `sync` finds the segment in one place or the other.
        if self._current is not None:
            self._ended.append(self._current)
            self._current = None

    def _sync(self, appender: Appender) -> None:
        rows, size = appender.unsure_rows, appender.unsure_size
        try:
            appender.sync(self._sync_names)
        finally:
            self.unsure_rows += appender.unsure_rows - rows
            self.unsure_size += appender.unsure_size - size

    def _sync_names(self, segment: Segment) -> None:
        self._store.run_reading("sync rows in", partial(segments.sync_names, segment=segment))

    def _finish(self, ended: _Open) -> None:
        appender, blocks = ended
        if not appender.size:
            with suppress(OSError):
                unlink = partial(segments.unlink_files, segment=appender.segment)
                self._store.run_reading("remove an empty segment from", unlink)
        blocks.close(appender.size)
        appender.close()
        if appender.size >= summaries.SMALLEST_BYTES:
            self.unsummarised.append(appender.segment)
