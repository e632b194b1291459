"""One process's way into a spool: opens its folders for each operation, and names what fails.

Nothing stays open between operations. What is remembered (the ledger's accounts) is checked
against the disk before each use, so a spool that was deleted or replaced is noticed.
"""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from canonrep.errors import ConfigError, SpoolError
from canonrep.store import creation, disk, failures
from canonrep.store.budget import Budget
from canonrep.store.folders import FORMAT_FILE, LOCK_TIMEOUT, META, Folders, read_identity
from canonrep.store.ledger import Ledger, Transaction
from canonrep.store.recovery import Caretaker

T = TypeVar("T")

# A spool that fails a trial write in one of these ways can still be read, pruned or repaired.
_STILL_OPENS = (errno.EACCES, errno.EROFS, errno.EBADMSG, *disk.FULL)


class Writer:
    """What a process keeps for a spool that it has found fit to write to."""

    __slots__ = ("caretaker", "ledger")

    def __init__(self, identity: str) -> None:
        self.ledger = Ledger(identity)
        self.caretaker = Caretaker(self.ledger)


class Access:
    def __init__(
        self,
        path: str,
        *,
        budget: Budget | None = None,
        shared: bool = False,
        timeout: float = LOCK_TIMEOUT,
        writable: bool = True,
        creates: bool = True,
    ) -> None:
        self.path = path
        self.budget = budget
        self.shared = shared
        self.timeout = timeout
        self.writable = writable
        self.creates = creates
        self.writer: Writer | None = None
        self._agreed_with = ""

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"writer": None}

    def open(self) -> None:
        """Make the spool if need be, and raise whatever would make it useless."""
        with failures.explained("open the spool", self.path):
            identity = creation.ensure_spool(self.path, self.shared)
            try:
                self.writer = self._prepare(identity)
            except OSError as error:
                if error.errno not in _STILL_OPENS:
                    raise

    @contextmanager
    def reading(self, action: str = "read the spool") -> Iterator[Folders]:
        with failures.explained(action, self.path), self._existing_folders() as folders:
            try:
                yield folders
            except FileNotFoundError as error:
                if error.filename == FORMAT_FILE:
                    raise self._not_a_spool() from None
                raise

    def _existing_folders(self) -> Folders:
        try:
            return Folders(self.path, self.shared, self.timeout)
        except FileNotFoundError:
            raise self._not_a_spool() from None

    def identity(self) -> str:
        with self.reading("open the spool") as folders:
            return read_identity(folders)

    def _not_a_spool(self) -> SpoolError:
        if disk.look(None, self.path) is None:
            return SpoolError(
                f"there is no spool at {self.path}: no such folder; check the path",
                errno=errno.ENOENT,
            )
        return SpoolError(
            f"{self.path} is not a spool: it has no {META}/format. Name the folder that reports "
            "were stored in, or bring JSON files into a spool with `canonrep put`",
            errno=errno.ENOENT,
        )

    def require_writable(self, action: str) -> None:
        if not self.writable:
            message = f"cannot {action} {self.path}: it was opened for reading only"
            raise SpoolError(message, errno=errno.EROFS)

    def change(self, action: str, work: Callable[[Writer, Folders], T]) -> T:
        """Do `work`, and again from the start if the spool turns out to be deleted or replaced."""
        tries_left = 3
        while True:
            try:
                writer = self.writer or self._reopen(action)
                with Folders(self.path, self.shared, self.timeout) as folders:
                    return work(writer, folders)
            except OSError as error:
                if isinstance(error, FileNotFoundError | failures.Replaced):
                    self.writer = None
                    if tries_left := tries_left - 1:
                        continue
                if isinstance(error, SpoolError):
                    raise
                raise failures.explain(error, action, self.path) from error

    def _reopen(self, action: str) -> Writer:
        self.require_writable(action)
        identity = (
            creation.ensure_spool(self.path, self.shared) if self.creates else self.identity()
        )
        self.writer = writer = self._prepare(identity)
        return writer

    def _prepare(self, identity: str) -> Writer:
        writer = Writer(identity)
        with Folders(self.path, self.shared, self.timeout) as folders:
            # First, because on a full disk this is what makes room. It can wait if it fails.
            with suppress(OSError):
                writer.caretaker.tidy(folders)
            if self.budget is not None and identity != self._agreed_with:
                self._agree_on_budget(writer.ledger, folders, self.budget)
            self._agreed_with = identity
            try:
                creation.try_writing(folders)
            except OSError as error:
                if error.errno not in disk.FULL:  # Removing needs no new file.
                    raise
        return writer

    def _agree_on_budget(self, ledger: Ledger, folders: Folders, given: Budget) -> None:
        with Transaction(ledger, folders, "look") as transaction:
            if transaction.accounts.budget == given:
                return
        with Transaction(ledger, folders) as transaction:
            recorded = transaction.accounts.budget
            if recorded is None:
                transaction.set_budget(given)
            elif recorded != given:
                raise ConfigError(
                    f"{self.path} has the budget {recorded}, but was opened with {given}; leave "
                    "budget= out to keep the first, or change it with Spool.set_budget() or "
                    "`canonrep budget`",
                    setting="budget",
                    values={"spool": recorded, "argument": given},
                )
