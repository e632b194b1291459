"""Reads one generation of the ledger, and later only what was added to it.

A journal is only ever appended to. Bytes after its last newline are not yet a line.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from canonrep.store import disk, failures, records, strays
from canonrep.store.accounts import ANY_NUMBER, Accounts
from canonrep.store.folders import Folders, read_identity
from canonrep.store.records import Record, Seal

_CHUNK = 2**20
_LANDMARK = 256
_match_name = re.compile(r"ledger\.([1-9][0-9]*)").fullmatch


def name_of(generation: int) -> str:
    return f"ledger.{generation}"


def generations(folders: Folders) -> list[int]:
    return sorted(int(found[1]) for found in map(_match_name, disk.names(folders.meta)) if found)


class Journal:
    def __init__(self, identity: str, generation: int) -> None:
        self.identity = identity
        self.generation = generation
        self.name = name_of(generation)
        self.accounts = Accounts()
        self.offset = 0
        self.lines = 0
        self.sealed = False
        # False while the accounts are between two states, where an exception or a fork can
        # leave them.
        self.steady = True
        self._first = b""
        self._last = b""

    def continues_in(self, fd: int) -> bool:
        """Is this the file that was read so far? Its inode cannot say: those are reused."""
        first, last = self._first, self._last
        return (
            disk.read(fd, 0, len(first)) == first
            and disk.read(fd, self.offset - len(last), len(last)) == last
        )

    def follow(self, fd: int, size: int, *, past_damage: bool) -> None:
        """Apply the lines that end before `size`.

        Without the lock, NFS can show a hole where a write has yet to land. A reader that will
        go on to write therefore stops at damage, and judges it under the lock.
        """
        self.steady = False
        span = _CHUNK
        while self.offset < size:
            chunk = disk.read(fd, self.offset, min(span, size - self.offset))
            lines = chunk.split(b"\n")
            lines.pop()
            if not lines and len(chunk) == span:
                span *= 2
                continue
            taken = self._apply(lines, past_damage)
            self._advance(chunk[: sum(map(len, lines[:taken])) + taken], taken)
            if taken < len(lines) or len(chunk) < span:
                break
        if past_damage and not self.accounts.checkpointed:
            self.accounts.checkpointed = True
            self.accounts.damaged = self.accounts.damaged or 1
            self.accounts.doubt = ANY_NUMBER
        self.steady = True

    def extend(self, written: bytes, added: list[Record]) -> None:
        """Take in the lines that this process appended, without reading them back."""
        self.steady = False
        for record in added:
            self.take(record)
        self._advance(written, len(added))
        self.steady = True

    def _apply(self, lines: list[bytes], past_damage: bool) -> int:
        for index, line in enumerate(lines):
            record = records.from_line(line)
            if record is not None:
                self.take(record)
                continue
            if not line.endswith(records.TORN):
                if not past_damage:
                    return index
                if line.endswith(records.LOST):
                    self.accounts.note_loss()
                else:
                    self.accounts.note_damage(len(line))
            for record in records.salvage(line):
                self.take(record)
        return len(lines)

    def take(self, record: Record) -> None:
        if type(record) is Seal:
            self.sealed = True
        else:
            self.accounts.apply(record)

    def _advance(self, data: bytes, lines: int) -> None:
        if data:
            self._first = self._first or data[:_LANDMARK]
            self._last = data[-_LANDMARK:]
            self.offset += len(data)
            self.lines += lines


def newest(folders: Folders) -> Journal:
    """Return the current generation, unread."""
    identity = read_identity(folders)
    found = generations(folders)
    if not found:
        raise failures.needs_repair(folders.path, "is missing")
    return Journal(identity, found[-1])


def read_ledger(folders: Folders) -> Journal:
    """Read the whole ledger as it stands, with no lock. A lost one reads as damaged."""
    identity = read_identity(folders)
    vanished = None
    while found := generations(folders):
        journal = Journal(identity, found[-1])
        try:
            _read_on(journal, folders)
            return journal
        except OSError as error:
            if not disk.is_gone(error) or vanished == journal.generation:
                raise
            vanished = journal.generation
    journal = Journal(identity, 0)
    journal.follow(-1, 0, past_damage=True)
    return journal


class Reader:
    """Keeps a journal between reads, so that each reads only the lines that are new."""

    def __init__(self) -> None:
        # A thread takes the journal out while it uses it, so none waits for another.
        self._idle: list[Journal] = []

    def __reduce__(self) -> tuple[type["Reader"], tuple[()]]:
        return Reader, ()

    @contextmanager
    def current(self, folders: Folders) -> Iterator[Journal]:
        try:
            journal = self._idle.pop()
            reusable = _read_on(journal, folders) and not journal.sealed
        except (IndexError, OSError):
            reusable = False
        if not reusable:
            journal = read_ledger(folders)
        yield journal
        # What looked like damage may have been a write that had yet to reach this host.
        if not journal.accounts.damaged:
            self._idle.append(journal)


def _read_on(journal: Journal, folders: Folders) -> bool:
    """Read to the end with no lock, or return False if the file is not the one that was read."""
    fd = disk.open_file(folders.meta, journal.name, disk.READ)
    try:
        if not journal.continues_in(fd):
            return False
        size = disk.regular_size(fd, journal.name)
        journal.follow(fd, size, past_damage=True)
        if size > journal.offset:
            _judge_tail(journal, folders, fd, size)
        return True
    finally:
        disk.close(fd)


def _judge_tail(journal: Journal, folders: Folders, fd: int, size: int) -> None:
    """Note the bytes after the last newline as damage, unless a writer can have left them."""
    tail = disk.read(fd, journal.offset, min(size - journal.offset, _CHUNK))
    if not tail.endswith(records.TORN) and (record := records.from_line(tail[:-1])):
        journal.accounts.note_damage(0)  # Whole, but for a wrong last byte.
        journal.take(record)
    elif strays.show_lost_charges(folders, journal.accounts) and disk.status(fd).st_size == size:
        journal.accounts.note_loss()
