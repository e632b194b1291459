"""One sync, in passes.

The only state that matters is what the two ends hold, so a pass can die anywhere and the next one
finishes the job. What may leave the source is decided in pruning.py.
"""

import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from canonrep.errors import BudgetError, Error, SpoolError
from canonrep.store import Segment
from canonrep.sync.endpoint import Endpoint, ListedReport, conflict, etag_of, ignore
from canonrep.sync.pruning import BATCH_ITEMS, Pruner
from canonrep.sync.removed_runs import Origin, RemovedRuns
from canonrep.sync.spool_endpoint import SpoolEndpoint
from canonrep.sync.status_transfer import StatusTransfer
from canonrep.sync.workers import run_all, run_by_rank


@dataclass(frozen=True)
class SyncProblem:
    """`reason` is "conflict", "damaged", "budget" or "failed"."""

    name: str
    reason: str
    message: str


@dataclass
class RowTotals:
    rows: int = 0
    bytes: int = 0
    pruned_segments: int = 0


@dataclass
class PassResult:
    copied: int = 0
    copied_bytes: int = 0
    present: int = 0
    pruned: int = 0
    snapshots: int = 0
    streams: RowTotals = field(default_factory=RowTotals)
    problems: list[SyncProblem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_problem(self, name: str, error: Error) -> None:
        reasons = {errno.EEXIST: "conflict", errno.EBADMSG: "damaged", errno.EFBIG: "damaged"}
        reason = reasons.get(getattr(error, "errno", 0), "failed")
        if isinstance(error, BudgetError):
            reason = "budget"
        self.problems.append(SyncProblem(name, reason, str(error)))


class Sync:
    def __init__(self, source: Endpoint, destination: Endpoint, *, jobs: int, prune: bool) -> None:
        self._source = source
        self._destination = destination
        self._jobs = jobs
        self._pruner = None
        if prune and isinstance(source, SpoolEndpoint):
            self._pruner = Pruner(source, destination, jobs)
        self._status = StatusTransfer(source, destination, jobs)
        # An object store is listed once, since put-if-absent finds whatever came later. A spool
        # is listed in each pass, since things can be removed from it.
        self._lists_again = isinstance(destination, SpoolEndpoint)
        self._there: dict[str, ListedReport] | None = None
        self._rows_there: dict[Segment, int] | None = None
        self._known_there: set[ListedReport] = set()
        # The reports of removed runs, which a watch then need not fetch again.
        self._left_out: dict[ListedReport, Origin] = {}

    def run(
        self,
        result: PassResult,
        *,
        status: bool = True,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        """Make one pass. `result` is filled as it goes, so it is true even if this raises."""
        offered: dict[str, ListedReport] = {}
        with _past_unreadable_names(result, "listing"):
            offered = self._source.list_reports(result.notes.append)
        self._known_there &= set(offered.values())
        due = [listed for listed in offered.values() if listed not in self._known_there]
        removed = RemovedRuns(self._destination)
        if status or any(listed.urgent and listed not in self._left_out for listed in due):
            with _past_unreadable_names(result, "status"):
                result.snapshots += self._status.deliver(removed, result.add_problem)
        if self._there is None or self._lists_again:
            with _past_unreadable_names(result, "listing"):
                self._there = self._destination.list_reports(ignore)
        if not self._pruner:
            self._known_there.update(filter(self._is_listed_alike, due))
        result.present += len(self._known_there)
        due = [listed for listed in due if listed not in self._known_there]
        # Failures first: the node may not last until the end of the pass.
        due.sort(key=lambda listed: not listed.urgent)
        self._move_reports(due, removed, result, progress or ignore)
        with _past_unreadable_names(result, "streams"):
            self._move_rows(removed, result)
        if note := removed.note():
            result.notes.append(note)

    def _is_listed_alike(self, here: ListedReport) -> bool:
        """Do the two listings alone show that the copy is in place?"""
        there = (self._there or {}).get(here.id)
        return bool(there and here.implies_labels and here.sha256 == there.sha256)

    def _move_reports(
        self,
        due: list[ListedReport],
        removed: RemovedRuns,
        result: PassResult,
        progress: Callable[[int, int], object],
    ) -> None:
        copy_ids: dict[ListedReport, str] = {}
        move = partial(self._move, removed=removed)
        for done, (listed, moved) in enumerate(run_all(move, due, self._jobs), 1):
            if isinstance(moved, Error):
                result.add_problem(listed.id, moved)
            elif moved is not None:
                copy_id, is_new = moved
                result.copied += is_new
                result.copied_bytes += listed.size * is_new
                result.present += not is_new
                if self._pruner:
                    copy_ids[listed] = copy_id
                else:
                    self._known_there.add(listed)
            if self._pruner and (len(copy_ids) == BATCH_ITEMS or done == len(due)):
                result.pruned += self._pruner.remove_reports(copy_ids, result.add_problem)
                copy_ids.clear()
            progress(done, len(due))

    def _move(self, listed: ListedReport, removed: RemovedRuns) -> tuple[str, bool] | None:
        """Return the copy's id and whether it is new, or None if it is gone or left out."""
        if listed in self._left_out and removed.bars(self._left_out[listed]):
            return None
        there = (self._there or {}).get(listed.id)
        if there and not self._pruner:
            self._require_same(listed, there)
            if self._has_the_labels(listed, there):
                return listed.id, False
        try:
            report = self._source.fetch(listed)
        except SpoolError as error:
            if error.errno == errno.ENOENT:
                return None
            raise
        if removed.bars(origin := Origin.of_report(report)):
            self._left_out[listed] = origin
            return None
        return self._destination.store(report)

    def _has_the_labels(self, here: ListedReport, there: ListedReport) -> bool:
        # An object's labels take a request, which is spared where its copy's id implies them.
        if here.implies_labels or (here.sha256 is None and there.implies_labels):
            return True
        labels = self._source.labels(here)
        return not labels or labels == self._destination.labels(there)

    def _move_rows(self, removed: RemovedRuns, result: PassResult) -> None:
        listed = self._source.list_rows(result.notes.append, result.add_problem)
        offered = {s: end for s, end in listed.items() if not removed.bars(Origin.of_segment(s))}
        if not offered:
            return
        if self._rows_there is None or self._lists_again:
            self._rows_there = self._destination.list_rows(ignore, ignore)
        there, before = self._rows_there, self._rows_there.copy()
        moved: list[tuple[Segment, int, int]] = []  # Each piece's rows and bytes.

        def move(starts: dict[Segment, int]) -> None:
            for pieces in self._source.fetch_rows(starts, result.add_problem):
                new = self._destination.store_rows(pieces, there)
                moved.extend((p.segment, p.data.count(b"\n"), len(p.data)) for p in new)
                there.update((piece.segment, piece.stop) for piece in pieces)

        try:
            run_by_rank(move, there, offered, self._jobs, result.add_problem)
        finally:
            result.streams.rows += sum(rows for _, rows, _ in moved)
            result.streams.bytes += sum(size for _, _, size in moved)
        # Before the pruning, which takes the source's summaries away.
        if moved and isinstance(self._destination, SpoolEndpoint):
            # Only a segment that came in one piece is known to have no blank where damage was.
            whole = {segment for segment, _, size in moved if size == segment.size}
            source = self._source if isinstance(self._source, SpoolEndpoint) else None
            for segment in _worth_a_summary(offered, before, there):
                original = source if segment in whole else None
                self._destination.summarise(segment, there[segment], original)
        if self._pruner:
            sent = {s: end for s, end in offered.items() if there.get(s, 0) >= end}
            result.streams.pruned_segments += self._pruner.remove_segments(sent, result.add_problem)

    def _require_same(self, here: ListedReport, there: ListedReport) -> None:
        by_etag = self._etag_matches(here, there) if here.size == there.size else False
        if by_etag:
            return
        # An object's metadata is believed only if nothing in the listing speaks against it.
        measure = by_etag is False
        offered, stored = (
            self._source.digest(here, measure),
            self._destination.digest(there, measure),
        )
        if offered != stored:
            raise conflict(here.id, self._destination.name, stored, offered)

    def _etag_matches(self, here: ListedReport, there: ListedReport) -> bool | None:
        """An ETag that is an MD5 saves a request for each report."""
        for end, local, remote in ((self._source, here, there), (self._destination, there, here)):
            if isinstance(end, SpoolEndpoint) and len(remote.etag or "") == 32:
                try:
                    data = end.fetch(local).data
                except SpoolError as error:
                    if error.errno == errno.ENOENT:
                        return None
                    raise
                return etag_of(data) == remote.etag
        return None


def _worth_a_summary(
    offered: Iterable[Segment], before: dict[Segment, int], now: dict[Segment, int]
) -> Iterator[Segment]:
    """Yield the segments whose copies have doubled in a pass, or that a new segment has ended.

    A copy cannot tell when its writer has finished. To summarise each one that grew would make
    every pass of a watch read whole segments.
    """
    ended = {
        segment
        for segment, following in pairwise(sorted(now))
        if following not in before and following.folder_names == segment.folder_names
    }
    return (s for s in offered if s in ended or now.get(s, 0) > 2 * before.get(s, 0))


@contextmanager
def _past_unreadable_names(result: PassResult, name: str) -> Iterator[None]:
    """A key that no listing gets past is a problem, but must not keep the rest of a pass back."""
    try:
        yield
    except SpoolError as error:
        if error.errno != errno.EINVAL:
            raise
        result.add_problem(name, error)
