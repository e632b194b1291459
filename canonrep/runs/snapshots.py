"""Takes snapshots of a spool's status, and keeps those that were synced into it."""

import errno
import re
import time
from collections.abc import Callable, Iterator

from canonrep.errors import SpoolError
from canonrep.formats.snapshots import (
    FORMAT,
    OMISSIONS,
    Omission,
    Series,
    Snapshot,
    file_name,
    parse_key,
    run_part,
)
from canonrep.runs import removals
from canonrep.runs.run_files import lock_name, run_folder, run_trees
from canonrep.runs.run_state import LiveRun
from canonrep.store import Spool, Tree, line_of, store_of

_PROGRESS_PATH = re.compile(r"(attempt-[0-9]+)/(rank-[0-9]+)")


def take(spool: Spool, on_error: Callable[[str, SpoolError], object]) -> Iterator[Snapshot]:
    """Yield the spool's own status, numbered by the clock so that the spool need not be written."""
    now = time.time_ns() // 1000
    identity, omissions = store_of(spool).omissions()
    removed = removals.read(spool)
    omissions = removals.omissions_since(omissions, removed)

    def blank(part: str) -> Snapshot:
        return Snapshot(format=FORMAT, spool=identity, part=part, number=now, time_us=now)

    if omissions:
        snapshot = blank(OMISSIONS)
        for (owner, reason), tally in sorted(omissions.items()):
            snapshot.omissions.append(Omission(owner, reason, tally.reports, tally.bytes))
        yield snapshot
    for run, tree in run_trees(spool):
        snapshot = blank(run_part(run, removed[run].count if run in removed else 0))
        try:
            if isinstance(tree, SpoolError):
                raise tree
            _fill(snapshot, tree, spool, run)
        except SpoolError as error:
            on_error(f"the status of run {run}", error)
        else:
            yield snapshot


def _fill(snapshot: Snapshot, tree: Tree, spool: Spool, run: str) -> None:
    for path, data in tree.files.items():
        line = line_of(data)
        if line is None and (match := _PROGRESS_PATH.fullmatch(path)):
            # The read may have overlapped a rewrite.
            line = run_folder(spool, run).child(match[1]).read_record(match[2])
        texts = snapshot.records if line else snapshot.files
        texts[path] = (line or data).decode(errors="replace")
    held = set(tree.held)
    if any('"running"' in line for line in snapshot.records.values()):
        # A rank's lock may not reach this node, though its heartbeat does.
        held.update(map(lock_name, LiveRun(spool, run).living_ranks()))
    snapshot.held.extend(sorted(held))


def list_kept(
    spool: Spool, on_error: Callable[[str, SpoolError], object] | None = None
) -> dict[Series, int]:
    """Return the highest number of each series that was synced into `spool`.

    A folder that cannot be read is told to `on_error`, if that is given, and hides no other.
    """

    def listed(*parts: str) -> list[str]:
        folder = store_of(spool).side("snapshots", *parts)
        try:
            return folder.names() if len(parts) == 2 else folder.folders()
        except SpoolError as error:
            if on_error is None:
                raise
            on_error(f"status {'/'.join(parts)}".strip(), error)
            return []

    keys = (
        f"{identity}/{part}/{name}"
        for identity in listed()
        for part in listed(identity)
        for name in listed(identity, part)
    )
    return dict(filter(None, map(parse_key, keys)))  # Names come sorted, so the highest stays.


def read_all_kept(
    spool: Spool, on_error: Callable[[str, SpoolError], object]
) -> Iterator[tuple[Series, int, bytes]]:
    """Yield each kept snapshot, a series' newest last. An unreadable folder hides no other."""
    kept = store_of(spool).side("snapshots")
    for identity in kept.folders():
        try:
            for part, tree in kept.child(identity).trees():
                if isinstance(tree, SpoolError):
                    on_error(f"status {identity}/{part}", tree)
                    continue
                for name, data in sorted(tree.files.items()):
                    if found := parse_key(f"{identity}/{part}/{name}"):
                        yield *found, data
        except SpoolError as error:
            on_error(f"status {identity}", error)


def read_kept(spool: Spool, series: Series, number: int) -> bytes:
    data = store_of(spool).side("snapshots", *series).read(file_name(number))
    if data is None:
        raise SpoolError("the snapshot is gone", errno=errno.ENOENT)
    return data


def keep(spool: Spool, series: Series, number: int, data: bytes) -> bool:
    """Store a snapshot unless its number is taken, and drop those that it supersedes."""
    folder = store_of(spool).side("snapshots", *series)
    is_new = folder.create(file_name(number), data)
    for name in folder.names():
        if name < file_name(number):
            folder.remove(name)
    return is_new


def forget(spool: Spool, series: Series) -> None:
    folder = store_of(spool).side("snapshots", series.spool)
    folder.delete([series.part])
    folder.remove_if_empty()
