"""A spool as one end of a sync."""

import errno
import hashlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from operator import methodcaller

from canonrep.errors import ConflictError, SpoolError
from canonrep.formats.journal_lines import Labels
from canonrep.formats.labels import is_labelled_document
from canonrep.formats.snapshots import Series, Snapshot
from canonrep.runs import LiveRun, snapshots
from canonrep.store import Charge, Cursor, Lock, Segment, Spool, Streams, labelled_id, store_of
from canonrep.sync.endpoint import (
    MOST_BYTES,
    MOST_PIECES,
    CheckedReport,
    ItemError,
    ListedReport,
    ListedSnapshot,
    OnError,
    OnNote,
    Piece,
    conflict,
    damaged,
    etag_of,
)

_PRUNING_LOCK = "pruning"
_PRUNING_WAIT = 120.0


class SpoolEndpoint:
    def __init__(self, spool: Spool, name: str) -> None:
        self.spool = spool
        self.name = name
        self._charges: dict[str, Charge] = {}
        self._streams = Streams(store_of(spool))
        self._turn: AbstractContextManager[object] = nullcontext()

    def identity(self) -> str:
        return store_of(self.spool).identity()

    def list_reports(self, on_note: OnNote) -> dict[str, ListedReport]:
        found = store_of(self.spool).inventory()
        if found.unknown:
            on_note(
                f"{self.name} holds files that canonrep did not store there, such as "
                f"{found.unknown[0]}.json; they are copied once `canonrep verify --repair --adopt` "
                "has added them to the spool"
            )
        if found.damaged_lines:
            on_note(f"{self.name} has a damaged journal; run `canonrep verify` on it")
        # Under a budget, two writes could both be told that the last of the room is theirs.
        self._turn = threading.Lock() if store_of(self.spool).budget() else nullcontext()
        self._charges = {charge.id: charge for charge in found.reports}
        return {charge.id: _listed(charge) for charge in found.reports}

    def fetch(self, listed: ListedReport) -> CheckedReport:
        [(c, data)] = store_of(self.spool).read_many([self._charges[listed.id]])
        if isinstance(data, SpoolError):
            # A teammate's private report keeps no other back.
            raise ItemError(str(data), errno=data.errno) if data.errno == errno.EACCES else data
        return CheckedReport(
            c.id, data, c.sha256, c.profile, c.priority, c.owner, c.time_us, c.labels
        )

    def digest(self, listed: ListedReport, measure: bool) -> str:
        return self._charges[listed.id].sha256

    def labels(self, listed: ListedReport) -> Labels | None:
        charge = self._charges[listed.id]
        return charge.labels if is_labelled_document(charge) else None

    def store(self, report: CheckedReport) -> tuple[str, bool]:
        if report.id in self._charges:
            id = self._put(report)
        else:
            # Asked first, because a refused write counts as an omission, and would in every sync.
            with self._turn:
                if refusal := store_of(self.spool).refusal(report.priority, size=len(report.data)):
                    raise refusal
                id = self._put(report)
        return id, id not in self._charges

    def _put(self, report: CheckedReport) -> str:
        try:
            return (
                store_of(self.spool)
                .put(
                    report.data,
                    id=report.id,
                    limit=len(report.data),
                    profile=report.profile,
                    priority=report.priority,
                    owner=report.owner,
                    time_us=report.time_us,
                    labels=report.labels,
                )
                .stem
            )
        except ConflictError as error:
            raise conflict(report.id, self.name, error.stored_sha256, report.sha256) from None

    def confirm(self, id: str, sha256: str) -> bool:
        try:
            stored = hashlib.sha256(self.spool.read(id)).hexdigest()
        except SpoolError as error:
            if error.errno == errno.ENOENT:
                return False
            raise
        if stored != sha256:
            raise conflict(id, self.name, stored, sha256)
        return True

    def make_durable(self, segments: Sequence[Segment]) -> None:
        for path in [(), *((segment.folder_names, segment.file_name) for segment in segments)]:
            store_of(self.spool).run_reading("sync a copy in", methodcaller("sync_path", *path))

    def pruning_lock(self, shared: bool) -> Lock:
        hold = methodcaller("hold", _PRUNING_LOCK, _PRUNING_WAIT, shared)
        # Not `run_writing`, which needs room on the disk. Pruning is how room is made.
        lock: Lock | None = store_of(self.spool).run_reading("lock", hold)
        if lock is None:
            raise SpoolError(
                f"another `sync --prune` has held {self.name} for {_PRUNING_WAIT:g} s, so nothing "
                "more was removed; resume or end it if it is stopped, and sync again",
                errno=errno.ETIMEDOUT,
            )
        return lock

    def remove_reports(self, confirmed: Iterable[ListedReport]) -> int:
        """Remove the reports that still have the bytes and the labels that were copied."""
        now = {c.id: (c.sha256, c.labels) for c in store_of(self.spool).inventory().reports}
        copied = (self._charges[listed.id] for listed in confirmed)
        same = [c.id for c in copied if now.get(c.id) == (c.sha256, c.labels)]
        return len(store_of(self.spool).remove_many(same))

    def list_rows(self, on_note: OnNote, on_error: OnError) -> dict[Segment, int]:
        def unlisted(run: str, error: SpoolError) -> None:
            on_error(f"the rows of run {run}" if run else "streams", error)

        listed = self._streams.segments(on_error=unlisted)
        whole = self._streams.checksummed_to_the_end(listed)
        ends = {}
        for segment in listed:
            try:
                ends[segment] = (
                    segment.size if segment in whole else self._streams.extent(segment)[1]
                )
            except SpoolError as error:
                on_error(segment.id, error)
        return ends

    def fetch_rows(self, starts: Mapping[Segment, int], on_error: OnError) -> Iterator[list[Piece]]:
        pieces: list[Piece] = []
        for segment, start in starts.items():
            for piece in self._pieces(segment, start, on_error):
                size = sum(len(other.data) for other in pieces) + len(piece.data)
                if len(pieces) == MOST_PIECES or (pieces and size > MOST_BYTES):
                    yield pieces
                    pieces = []
                pieces.append(piece)
        if pieces:
            yield pieces

    def _pieces(self, segment: Segment, start: int, on_error: OnError) -> Iterator[Piece]:
        """Yield a segment's sound rows from `start` on: in one piece, unless damage parts them."""
        cursor, parts, stop = Cursor(offset=start), list[bytes](), start
        for span in self._streams.spans(replace(segment, spool=str(self.spool.path)), cursor):
            if span.offset != stop:
                if parts:
                    yield Piece(segment, start, b"".join(parts))
                parts, start = [], span.offset
            parts.append(span.data)
            stop = span.offset + len(span.data)
        if parts:
            yield Piece(segment, start, b"".join(parts))
        for problem in cursor.problems:
            on_error(segment.id, damaged(problem.message))

    def store_rows(self, pieces: Sequence[Piece], known: Mapping[Segment, int]) -> list[Piece]:
        try:
            sizes = [(p, self._streams.extend(*p, known.get(p.segment, 0))) for p in pieces]
        except SpoolError as error:
            if error.errno == errno.EAGAIN:
                raise ItemError(str(error), errno=error.errno) from None
            raise
        return [piece.after(piece.stop - size) for piece, size in sizes if size]

    def summarise(self, segment: Segment, size: int, original: "SpoolEndpoint | None") -> None:
        """Take the summary from the `original`, if that has one. It must have the same bytes."""
        known = None
        with suppress(SpoolError):
            known = original._streams.summary(segment) if original else None
        self._streams.summarise(segment, size, known)

    def has_only(self, piece: Piece, since: int) -> bool:
        """Tell whether `piece` holds all our rows from the offset `since` to its own end."""
        for span in self._streams.spans(piece.segment, Cursor(offset=since)):
            if span.offset >= piece.stop:
                break
            data = span.data[: piece.stop - span.offset]
            if span.offset < piece.start or not piece.data.startswith(
                data, span.offset - piece.start
            ):
                return False
        return True

    def finished(self, segments: Iterable[Segment], on_error: OnError) -> list[Segment]:
        """Return those that have no writer and no damage."""
        sound = []
        for segment in segments:
            run, place = LiveRun(self.spool, segment.run), (segment.attempt, segment.rank)
            if not (self._streams.is_live(segment) or run.is_beyond_locks(*place)):
                problems = self._streams.check(segment).problems
                for problem in problems:
                    on_error(segment.id, damaged(problem.message))
                sound += [] if problems else [segment]
        return sound

    def remove_segments(self, confirmed: Iterable[Segment]) -> list[Segment]:
        """Remove those that still have no writer, and have not grown since the listing."""
        return self._streams.remove(confirmed)

    def take_snapshots(self, on_error: OnError) -> Iterator[Snapshot]:
        return snapshots.take(self.spool, on_error)

    def list_snapshots(self, on_error: OnError) -> dict[Series, ListedSnapshot]:
        kept = snapshots.read_all_kept(self.spool, on_error)
        return {series: ListedSnapshot(number, etag_of(data)) for series, number, data in kept}

    def fetch_snapshot(self, series: Series, number: int) -> bytes:
        return snapshots.read_kept(self.spool, series, number)

    def store_snapshot(self, series: Series, number: int, data: bytes) -> bool:
        return snapshots.keep(self.spool, series, number, data)


def _listed(charge: Charge) -> ListedReport:
    labels = charge.labels if is_labelled_document(charge) else None
    usual_id = labelled_id(charge.sha256, labels) if labels else charge.sha256
    return ListedReport(
        charge.id,
        charge.size,
        sha256=charge.sha256,
        urgent=charge.priority == "failure",
        implies_labels=bool(charge.owner) or charge.id == usual_id,
    )
