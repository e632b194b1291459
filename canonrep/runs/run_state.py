"""What is known of a run besides its reports, from its spool or from a synced snapshot.

Nothing here writes or keeps a lock, so it all works on a read-only spool.
"""

import contextlib
import errno
import functools
import math
import os
import re
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from canonrep.errors import SpoolError
from canonrep.formats.envelope import now_us, seconds_between, timestamp
from canonrep.formats.manifests import Manifest, decode_manifest
from canonrep.formats.progress import HEARTBEAT_SECONDS, ProgressRecord, decode_progress
from canonrep.formats.snapshots import Snapshot, run_of_part
from canonrep.runs import processes
from canonrep.runs.run_files import (
    UNSHARED_FIELDS,
    attempt_name,
    lock_name,
    manifest_name,
    manifest_path,
    progress_name,
    run_folder,
    runs_folder,
)
from canonrep.store import Spool, Tree, line_of
from canonrep.support import notices

# One beat may be on its way, and on NFS a write can take as long again to reach another host.
FRESH_SECONDS = 3 * HEARTBEAT_SECONDS
_LOOK_SECONDS = 0.25
# A synced copy that is older than this no longer shows that a rank lives.
STALE_COPY_SECONDS = 600

_ATTEMPT_NAME = re.compile(r"attempt-([0-9]+)(?:\.json)?")
_MANIFEST_NAME = re.compile(r"attempt-([0-9]+)\.json")
_PROGRESS_NAME = re.compile(r"rank-([0-9]+)")
_PROGRESS_PATH = re.compile(r"/rank-[0-9]+\Z")
_LOCK_NAME = re.compile(r"rank-([0-9]+)\.lock")


class StoredLaunch(NamedTuple):
    """One spool's share of an attempt, as `relation` compares it."""

    manifest: Manifest
    ranks: frozenset[int]
    last_seen: str
    unshared: list[str]  # The config's fields on which its ranks differed.

    @property
    def began(self) -> str:
        return self.manifest.time


class RunState(ABC):
    """`taken_us` is when the snapshot was taken, or None if this reads the spool itself."""

    run: str
    taken_us: int | None = None

    @abstractmethod
    def attempts(self) -> list[int]:
        """Return the numbers of the attempts that have a manifest, lowest first."""

    @abstractmethod
    def is_alive(self, rank: int) -> bool:
        """Tell whether a process is this rank, in any attempt."""

    @abstractmethod
    def living_ranks(self) -> list[int]:
        """Return the ranks that are alive, with those that have yet to join an attempt."""

    @abstractmethod
    def attachment(self, attempt: int, name: str) -> bytes | None:
        """Return one of the attempt's `attachments`, or None if it is not there."""

    @abstractmethod
    def files_starting_with(self, start: str) -> dict[str, bytes]:
        """Return some of the files that belong to the whole run, by name."""

    def manifest(self, attempt: int) -> Manifest:
        """Raise `SpoolError` for a manifest that is gone, damaged or of a newer format."""
        data = self._manifest_bytes(attempt) or b""
        return decode_manifest(data, manifest_path(self.run, attempt))

    def manifest_or_stand_in(self, attempt: int) -> tuple[Manifest, SpoolError | None]:
        """Return the manifest, or else a stand-in and what is wrong. Raise for a newer format."""
        try:
            return self.manifest(attempt), None
        except SpoolError as error:
            if error.errno == errno.ENOTSUP:
                raise
            return self.stand_in(attempt), error

    def stand_in(self, attempt: int) -> Manifest:
        """Make up for a lost manifest from what else the run has. Its config is not known."""
        records, name = [], None
        with contextlib.suppress(SpoolError):
            records = self.progress(attempt)
        for other in self.attempts():
            with contextlib.suppress(SpoolError):
                name = name or self.manifest(other).name
        times = [t for each in records for t in (each.time, each.step_time, each.phase_time) if t]
        return Manifest(
            run=self.run,
            attempt=attempt,
            world_size=max((record.world_size for record in records), default=1),
            time=min(times, default=timestamp(self.taken_us or now_us())),
            launch="",
            config={},
            may_differ=["*"],
            name=name,
        )

    def launch(self, attempt: int) -> StoredLaunch:
        manifest, _ = self.manifest_or_stand_in(attempt)
        records = self.progress(attempt)
        times = [manifest.time, *(record.time for record in records)]
        running = (record.rank for record in records if record.status == "running")
        if self.attempts()[-1:] == [attempt] and any(map(self.is_alive, running)):
            times.append(timestamp(self.taken_us or now_us()))
        ranks = frozenset(self.ranks(attempt))
        return StoredLaunch(manifest, ranks, max(times), self.unshared_fields(attempt))

    def unshared_fields(self, attempt: int) -> list[str]:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            data = self.attachment(attempt, UNSHARED_FIELDS) or b"[]"
            return msgspec.json.decode(data, type=list[str])
        return []

    def ranks(self, attempt: int) -> list[int]:
        """Return the ranks that joined the attempt."""
        return _numbers(self._names_in(attempt), _PROGRESS_NAME)

    def progress(self, attempt: int) -> list[ProgressRecord]:
        """Return the last record of each rank that joined the attempt, less any that are torn."""
        records = (self.progress_of(attempt, rank) for rank in self.ranks(attempt))
        return [record for record in records if record is not None]

    def progress_of(self, attempt: int, rank: int) -> ProgressRecord | None:
        return decode_progress(self._progress_line(attempt, rank) or b"", self.run, rank)

    def attachments(self, attempt: int) -> list[str]:
        """Name the attempt's files other than progress records."""
        return sorted(n for n in self._names_in(attempt) if not _PROGRESS_NAME.fullmatch(n))

    @abstractmethod
    def _manifest_bytes(self, attempt: int) -> bytes | None: ...

    @abstractmethod
    def _progress_line(self, attempt: int, rank: int) -> bytes | None: ...

    @abstractmethod
    def _names_in(self, attempt: int) -> Iterable[str]: ...


class LiveRun(RunState):
    """Reads the spool again at each call."""

    def __init__(self, spool: Spool, run: str) -> None:
        self.run = run
        self._folder = run_folder(spool, run)

    def attempts(self) -> list[int]:
        return _numbers(self._folder.names(), _MANIFEST_NAME)

    def begun_attempts(self) -> list[int]:
        """Return `attempts`, and those whose manifest is gone while their folder is there."""
        return _numbers(self._folder.names(), _ATTEMPT_NAME)

    def is_alive(self, rank: int) -> bool:
        return bool(self._living([rank]))

    def living_ranks(self) -> list[int]:
        return self._living(_numbers(self._folder.names(), _LOCK_NAME))

    def _living(self, ranks: list[int]) -> list[int]:
        """A fresh heartbeat outranks a free lock: some filesystems keep locks to one node."""
        last = functools.cache(lambda: max(self.attempts(), default=0))
        return [r for r in ranks if self._folder.is_held(lock_name(r)) or self.heartbeat(last(), r)]

    def is_locked(self, attempt: int, rank: int) -> bool:
        """Tell whether the rank's lock in this very attempt is seen to be held."""
        return self._folder.child(attempt_name(attempt)).is_held(progress_name(rank))

    def beats_again(self, attempt: int, rank: int) -> bool:
        """Wait until a fresh heartbeat is renewed or goes stale. With none, return at once."""
        first = record = self.heartbeat(attempt, rank)
        if first is not None:
            notices.say(
                f"rank {rank} of run {self.run} was alive on {first.host} a moment ago; "
                f"waiting up to {FRESH_SECONDS:.0f} s to see whether it still is"
            )
        while record is not None and record == first:
            time.sleep(_LOOK_SECONDS)
            record = self.heartbeat(attempt, rank)
        return record is not None

    def is_beyond_locks(self, attempt: int, rank: int) -> bool:
        """Tell whether the rank is alive on a node whose locks do not reach this one."""
        return self.heartbeat(attempt, rank) is not None and not self.is_locked(attempt, rank)

    def heartbeat(self, attempt: int, rank: int) -> ProgressRecord | None:
        """Return the rank's record if it is fresh, and nothing shows that its writer has ended."""
        record = self.progress_of(attempt, rank)
        if record is None or record.status != "running":
            return None
        return record if may_still_live(record.host, record.pid, record.time) else None

    def attachment(self, attempt: int, name: str) -> bytes | None:
        return self._folder.child(attempt_name(attempt)).read(name)

    def files_starting_with(self, start: str) -> dict[str, bytes]:
        files = {n: self._folder.read(n) for n in self._folder.names() if n.startswith(start)}
        return {name: data for name, data in files.items() if data is not None}

    def _manifest_bytes(self, attempt: int) -> bytes | None:
        return self._folder.read(manifest_name(attempt))

    def _progress_line(self, attempt: int, rank: int) -> bytes | None:
        return self._folder.child(attempt_name(attempt)).read_record(progress_name(rank))

    def _names_in(self, attempt: int) -> Iterable[str]:
        return self._folder.child(attempt_name(attempt)).names()


class EndedRun(RunState):
    """A run of this spool that had no process when all its files were read, in one walk."""

    def __init__(self, run: str, files: dict[str, bytes]) -> None:
        self.run = run
        self._files = files
        self._attempts = _numbers(files, _MANIFEST_NAME)
        self._manifests: dict[int, Manifest] = {}
        self._names: dict[str, list[str]] = {}
        for folder, _, name in (path.rpartition("/") for path in files):
            self._names.setdefault(folder, []).append(name)

    @classmethod
    def of(cls, run: str, tree: Tree) -> "EndedRun | None":
        """Return None if a rank may live, or if a record is torn."""
        records = (data for path, data in tree.files.items() if _PROGRESS_PATH.search(path))
        may_live = tree.held or any(b'"running"' in (line_of(r) or b'"running"') for r in records)
        return None if may_live or not (state := cls(run, tree.files)).attempts() else state

    def attempts(self) -> list[int]:
        return self._attempts

    def manifest(self, attempt: int) -> Manifest:
        if attempt not in self._manifests:
            self._manifests[attempt] = super().manifest(attempt)
        return self._manifests[attempt]

    def is_alive(self, rank: int) -> bool:
        return False

    def living_ranks(self) -> list[int]:
        return []

    def attachment(self, attempt: int, name: str) -> bytes | None:
        return self._files.get(f"{attempt_name(attempt)}/{name}")

    def files_starting_with(self, start: str) -> dict[str, bytes]:
        return {name: self._files[name] for name in self._names[""] if name.startswith(start)}

    def _manifest_bytes(self, attempt: int) -> bytes | None:
        return self._files.get(manifest_name(attempt))

    def _progress_line(self, attempt: int, rank: int) -> bytes | None:
        return line_of(self.attachment(attempt, progress_name(rank)) or b"")

    def _names_in(self, attempt: int) -> Iterable[str]:
        return self._names.get(attempt_name(attempt), [])


class CopiedRun(RunState):
    """A run as it was when a sync took its snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.run, _ = run_of_part(snapshot.part) or (snapshot.part, 0)
        self.series = snapshot.series
        self.taken_us = snapshot.time_us
        self._snapshot = snapshot
        self._held = frozenset(snapshot.held)

    def attempts(self) -> list[int]:
        return _numbers(self._snapshot.files, _MANIFEST_NAME)

    def is_alive(self, rank: int) -> bool:
        return lock_name(rank) in self._held

    def living_ranks(self) -> list[int]:
        return _numbers(self._held, _LOCK_NAME)

    def attachment(self, attempt: int, name: str) -> bytes | None:
        return _encoded(self._snapshot.files.get(f"{attempt_name(attempt)}/{name}"))

    def files_starting_with(self, start: str) -> dict[str, bytes]:
        return {n: text.encode() for n, text in self._snapshot.files.items() if n.startswith(start)}

    def _manifest_bytes(self, attempt: int) -> bytes | None:
        return _encoded(self._snapshot.files.get(manifest_name(attempt)))

    def _progress_line(self, attempt: int, rank: int) -> bytes | None:
        path = f"{attempt_name(attempt)}/{progress_name(rank)}"
        return _encoded(self._snapshot.records.get(path))

    def _names_in(self, attempt: int) -> Iterable[str]:
        prefix = f"{attempt_name(attempt)}/"
        paths = {*self._snapshot.files, *self._snapshot.records, *self._held}
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]


def live_run(spool: Spool, run: str) -> LiveRun:
    return LiveRun(spool, run)


def live_runs(spool: Spool) -> dict[str, RunState]:
    return {run: LiveRun(spool, run) for run in runs_folder(spool).names()}


def may_still_live(host: str, pid: int, written: str) -> bool:
    """Tell whether what a process wrote is fresh, and nothing shows that it has ended since."""
    age = seconds_between(written, timestamp(now_us()), unknown=math.inf)
    if abs(age) >= FRESH_SECONDS:
        return False
    if host != socket.gethostname():
        return True
    # This process sees its own locks. One that is younger than the record has reused the pid.
    lived = None if pid == os.getpid() else processes.age(pid)
    return lived is not None and lived >= age


def _numbers(names: Iterable[str], pattern: re.Pattern[str]) -> list[int]:
    return sorted({int(match[1]) for match in map(pattern.fullmatch, names) if match})


def _encoded(text: str | None) -> bytes | None:
    return None if text is None else text.encode()
