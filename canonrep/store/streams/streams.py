"""`Streams`: what the rest of the library may ask of a spool's rows."""

import errno
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice

from canonrep.errors import SpoolError
from canonrep.formats.rows import Row, decode_rows
from canonrep.store.access import SpoolAccess
from canonrep.store.budget.limits import Budget
from canonrep.store.fs import failures, syscalls
from canonrep.store.fs.files import File
from canonrep.store.fs.folders import Folders
from canonrep.store.results import Problem
from canonrep.store.streams import repair, segments, summaries
from canonrep.store.streams.room import CopiedSegments
from canonrep.store.streams.scanning import Cursor, Scan, Span, checksummed_to_the_end
from canonrep.store.streams.segments import OnUnlisted, Segment
from canonrep.store.streams.stream_writer import StreamWriter
from canonrep.support.interrupts import let_through

# How long a copy waits for another sync that is extending the same segment.
_COPY_PATIENCE = 30.0
# Each of these is an open file while it is removed.
_REMOVED_AT_ONCE = 100


@dataclass(frozen=True, slots=True)
class Soundness:
    """Which byte `ranges` of a segment's first `size` bytes hold sound rows.

    It `is_plain` if those bytes hold nothing else but blank lines, so that any tool can read them.
    """

    ranges: list[tuple[int, int]]
    rows: int
    size: int
    is_plain: bool
    lost_rows: int
    problems: list[Problem]


class Streams:
    """Reading creates nothing, and a segment that was removed meanwhile reads as empty."""

    def __init__(self, store: SpoolAccess) -> None:
        self._store = store
        self._copies = CopiedSegments(store)

    def start(self, run: str, attempt: int, rank: int, quota: Budget | None = None) -> StreamWriter:
        """Return a writer for a rank. Its first row makes its first segment."""
        return StreamWriter(self._store, run, attempt, rank, quota)

    def segments(self, run: str | None = None, on_error: OnUnlisted | None = None) -> list[Segment]:
        """List the segments by run, attempt and rank, each rank's oldest first.

        With `on_error`, a folder that cannot be read is told to it, and hides no other.
        """
        work = partial(segments.list_segments, run=run, on_error=on_error)
        return self._store.run_reading("list the streams of", work)

    def is_live(self, segment: Segment) -> bool:
        work = partial(segments.is_live, segment=segment)
        return self._store.run_reading("look at a segment of", work)

    def spans(self, segment: Segment, cursor: Cursor | None = None) -> Iterator[Span]:
        """Yield the sound rows past `cursor`, a batch at a time. The cursor is told of damage."""
        with self._scan(segment, cursor or Cursor()) as scan:
            yield from scan.spans() if scan else ()

    def read(self, segment: Segment, cursor: Cursor | None = None) -> Iterator[bytes]:
        return (span.data for span in self.spans(segment, cursor))

    def rows(self, segment: Segment, cursor: Cursor | None = None) -> Iterator[Row]:
        for span in self.spans(segment, cursor):
            yield from decode_rows(span.data, segment.run, segment.attempt, segment.rank)

    def check(self, segment: Segment) -> Soundness:
        cursor, rows = Cursor(), 0
        ranges: list[tuple[int, int]] = []
        for span in self.spans(segment, cursor):
            start = ranges.pop()[0] if ranges and ranges[-1][1] == span.position else span.position
            ranges.append((start, span.position + len(span.data)))
            rows += span.rows
        return Soundness(
            ranges, rows, cursor.size, cursor.is_plain, cursor.lost_rows, cursor.problems
        )

    def summary(self, segment: Segment) -> bytes | None:
        """Return the rows that stand for a listed segment's metrics, if it has a valid summary."""
        if segment.size < summaries.SMALLEST_BYTES:
            return None
        return self._store.run_reading(
            "read a summary in", partial(summaries.read, segment=segment)
        )

    def summarise(self, segment: Segment, size: int, known: bytes | None = None) -> None:
        """Try to give a copy of `size` bytes a summary. Its exact original's may be `known`."""
        if size >= summaries.SMALLEST_BYTES:
            summaries.try_to_write(self._store, segment, known)

    def cursor_near_end(self, segment: Segment, rows: int) -> Cursor:
        """Return a cursor that has at least `rows` rows after it, or else is at the start."""
        cursor = Cursor()
        with self._scan(segment, cursor) as scan:
            if scan is not None:
                scan.skip_to_last(rows)
        return cursor

    def last_rows(self, segment: Segment, count: int) -> list[Row]:
        """Return the last `count` sound rows, oldest first."""
        wanted, last = count, deque[Row](maxlen=count)
        while count:
            cursor = self.cursor_near_end(segment, wanted)
            has_earlier = cursor.offset > 0
            last.clear()
            last.extend(self.rows(segment, cursor))
            if len(last) == count or not has_earlier:
                break
            wanted *= 8  # Some of those were damaged.
        return list(last)

    def extent(self, segment: Segment) -> tuple[int, int]:
        """Return the rows that a segment was given and the offset after them. No batch is read."""
        cursor = Cursor()
        with self._scan(segment, cursor) as scan:
            if scan is not None:
                scan.skip_to_last(0)
                end = cursor.offset
                for span in scan.spans():
                    end = span.offset + len(span.data)
                return cursor.rows, end
        return 0, 0

    def checksummed_to_the_end(self, listed: Iterable[Segment]) -> set[Segment]:
        """Return those whose rows are known to end at their size, without an `extent` of each."""
        work = partial(checksummed_to_the_end, listed=listed)
        return self._store.run_reading("read the checksums of", work)

    def count(self, segment: Segment) -> int:
        """Return how many rows a segment holds by its checksums. No batch is read."""
        with self._scan(segment, Cursor()) as scan:
            given_up = scan.rows_given_up() if scan else 0
        return max(self.extent(segment)[0] - given_up, 0)

    def extend(self, segment: Segment, offset: int, lines: bytes, known: int = 0) -> int:
        """Add another spool's checked rows, which it holds at `offset`, to our copy of a segment.

        Rows that are here already are passed over. Return how many bytes were new. `known` is how
        long the caller last saw our copy.
        """

        def work(folders: Folders) -> int:
            with _awaited(folders, segment) as sums:
                if segments.size_of(folders, segment) is not None:
                    if not repair.ends_as_recorded(folders, segment):
                        self._count_lost(segment, repair.rewrite(folders, segment))
                elif syscalls.status(sums.fd).st_size:  # Someone deleted the rows alone.
                    self._delete(folders, [segment])
            # Locked anew, because the checksum file may have been replaced or deleted.
            with _awaited(folders, segment) as sums:
                if (size := segments.size_of(folders, segment) or 0) < known:
                    if not size:
                        segments.unlink_files(folders, segment)
                    message = f"the copy of {segment.id} was removed meanwhile; sync again"
                    raise SpoolError(message, errno=errno.EAGAIN)
                return self._extend(folders, segment, sums, offset, lines)

        return self._store.run_writing("copy rows into", work)

    def _extend(
        self, folders: Folders, segment: Segment, sums: File, offset: int, lines: bytes
    ) -> int:
        size, new = segments.size_of(folders, segment), 0

        def write() -> None:
            nonlocal new
            with repair.continued(folders, segment, sums) as appender:
                unseen = lines[max(appender.size - offset, 0) :]
                if offset > appender.size:
                    appender.append_blank(offset - appender.size)
                appender.append(unseen)
            new = len(unseen)

        try:
            if offset + len(lines) > (size or 0):
                self._copies.extend(folders, segment, size, offset + len(lines), write)
        finally:
            if segments.size_of(folders, segment) is None:
                segments.unlink_files(folders, segment)
        return new

    def remove(self, unwanted: Iterable[Segment]) -> list[Segment]:
        """Remove those that have no writer and have not grown since they were listed."""
        waiting, removed = iter(unwanted), []
        while some := list(islice(waiting, _REMOVED_AT_ONCE)):
            # Not `run_writing`, which needs room on the disk. Removing is how room is made.
            removed += self._store.run_reading("remove rows from", partial(self._remove, some))
        return removed

    def remove_remains(self, runs: Collection[str]) -> None:
        """Finish the removal of these runs' segments whose rows are gone already."""
        known = self._store.run_reading("list the streams of", segments.list_checksummed)
        self.remove(segment for segment in known if segment.run in runs)  # Each has the size 0.

    def verify(self, progress: Callable[[int, int], object] | None = None) -> list[Problem]:
        return self._each("verify", repair.problems_of, progress)

    def repair(self) -> list[Problem]:
        """Mend each segment that has no writer, and return the problems that are left."""
        return self._each("repair", self._repair, None)

    def _each(
        self,
        verb: str,
        work: Callable[..., list[Problem]],
        progress: Callable[[int, int], object] | None,
    ) -> list[Problem]:
        """Do `work` on every segment. One that cannot be opened holds up no other."""
        unlisted: list[SpoolError] = []
        checksummed = self._store.run_reading(f"{verb} the streams of", segments.list_checksummed)
        known = sorted(
            {*self.segments(on_error=lambda _, error: unlisted.append(error)), *checksummed}
        )
        problems = [Problem("segment_damaged", None, str(error)) for error in unlisted]
        for done, segment in enumerate(known, 1):
            try:
                action = f"{verb} the segment {segment.id} of"
                problems += self._store.run_reading(action, partial(work, segment=segment))
            except SpoolError as error:
                problems.append(Problem("segment_damaged", segment.id, str(error)))
            except MemoryError as error:
                let_through(error)
                message = f"{segment.path} is too large to {verb} in the memory that is free"
                problems.append(Problem("segment_damaged", segment.id, message))
            if progress is not None:
                progress(done, len(known))
        return problems

    def _repair(self, folders: Folders, segment: Segment) -> list[Problem]:
        try:
            sums = segments.take_over(folders, segment)
        except PermissionError:  # Another user's segment can be checked, but not repaired.
            sums = None
        if sums is None:
            return repair.problems_of(folders, segment)
        with sums:
            if segments.size_of(folders, segment) is None:
                self._delete(folders, [segment])
            else:
                self._count_lost(segment, repair.repair(folders, segment, sums))
                with failures.ignored():
                    summaries.write(folders, segment)
        return []

    def _count_lost(self, segment: Segment, rows: int) -> None:
        if rows:
            self._store.omit(segment.owner, "damaged", None, rows)

    def _remove(self, unwanted: list[Segment], folders: Folders) -> list[Segment]:
        sizes = {
            segment: segments.size_of(folders, segment)
            for segment in unwanted
            if _lock_for_removal(folders, segment)
        }
        idle = [segment for segment, size in sizes.items() if (size or 0) <= segment.size]
        self._delete(folders, idle)
        return [segment for segment in idle if sizes[segment] is not None]

    def _delete(self, folders: Folders, locked: list[Segment]) -> None:
        try:
            self._store.remove_segments([segment.relative_path for segment in locked])
        except SpoolError as error:
            # The store frees the room of a file that is gone once it can write again.
            if error.errno not in syscalls.FULL:
                raise
        for segment in locked:
            segments.unlink_files(folders, segment)

    @contextmanager
    def _scan(self, segment: Segment, cursor: Cursor) -> Iterator[Scan | None]:
        def opened(folders: Folders) -> Scan | None:
            with segments.unless_gone():
                return Scan(folders, segment, cursor)
            return None

        action = f"read the segment {segment.id} of"
        scan = self._store.run_reading(action, opened)
        with failures.explained(action, str(self._store.path)), scan or nullcontext():
            yield scan


def _lock_for_removal(folders: Folders, segment: Segment) -> bool:
    try:
        return segments.take_over(folders, segment) is not None
    except OSError as error:
        if error.errno not in syscalls.FULL or not failures.is_system(error):
            raise
        return True  # Its checksum file had to be made, so it has no writer.


def _awaited(folders: Folders, segment: Segment) -> File:
    sums = segments.take_over(folders, segment, _COPY_PATIENCE)
    if sums is None:
        message = f"another process is writing the segment {segment.id} in {folders.path}"
        raise SpoolError(f"{message}; sync again later", errno=errno.ETIMEDOUT)
    return sums
