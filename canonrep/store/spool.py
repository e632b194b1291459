"""`Spool` and `persist`: the store's public face, and the private one that the library uses."""

import copy
import os
import re
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from canonrep.codec import admit
from canonrep.codec.checking import Bytes
from canonrep.errors import BudgetError, ConfigError, SpoolError
from canonrep.store import disk, failures, inspection, recovery
from canonrep.store.access import Access, Writer
from canonrep.store.budget import Budget, Excess, Tally, checked_budget
from canonrep.store.folders import LOCK_TIMEOUT, Folders
from canonrep.store.journal import Reader
from canonrep.store.ledger import Transaction
from canonrep.store.names import SUFFIX, checked_id, checked_label, checked_priority
from canonrep.store.publishing import Delivery, Publisher
from canonrep.store.records import Charge, Omission
from canonrep.store.repair import repair
from canonrep.store.side import SideFolder
from canonrep.store.views import Entry, Problem, Progress, Room, Survey, Usage

Location = str | os.PathLike[str]
Priority = Literal["routine", "failure"]

_is_url = re.compile(r"[a-z][a-z0-9+]+://").match


class Spool:
    """A folder of reports that many threads and processes can write to. It is made if need be.

    A `budget` is recorded in the spool, and must equal the one that is there already. New files
    are private to the user unless `shared=True`, which follows the umask. A wait for the ledger's
    lock ends in a `SpoolError` after `lock_timeout` seconds. A spool needs no closing.
    """

    def __init__(
        self,
        path: Location,
        *,
        budget: Budget | None = None,
        shared: bool = False,
        lock_timeout: float = LOCK_TIMEOUT,
    ) -> None:
        budget, timeout = checked_budget(budget), _checked_timeout(lock_timeout)
        self._attach(Access(_absolute(path), budget=budget, shared=shared, timeout=timeout))
        self._access.open()

    @property
    def path(self) -> Path:
        """The folder, as an absolute path."""
        return self._path

    @property
    def budget(self) -> Budget | None:
        """The budget that the spool has on record."""
        with self._access.reading() as folders, self._reader.current(folders) as journal:
            return journal.accounts.budget

    def persist(
        self,
        data: Bytes,
        *,
        id: str | None = None,
        limit: int | None = None,
        profile: str | None = None,
        schema: Any = None,
        priority: Priority = "routine",
    ) -> Path:
        """Store canonical bytes durably, and return the file's path. See `canonrep.persist`."""
        return self._put(
            data, id=id, limit=limit, profile=profile, schema=schema, priority=priority
        )

    def read(self, id: str) -> bytes:
        """Return a report's bytes, checked against the digest that they were stored with."""
        id = checked_id(id)
        blamed: tuple[str, SpoolError] | None = None
        with self._access.reading() as folders:
            while True:
                with self._reader.current(folders) as journal:
                    charge = journal.accounts.charges.get(id)
                if charge is None:
                    raise failures.not_stored(folders.path, id)
                # The file is at fault only if its id did not pass to another report meanwhile.
                if blamed is not None and blamed[0] == charge.partial:
                    raise blamed[1]
                found = inspection.read_report(folders, charge)
                if not isinstance(found, SpoolError):
                    return found
                blamed = charge.partial, found

    def remove(self, id: str) -> None:
        """Delete a report, and free its share of the budget unless that is cumulative."""
        if not self._remove_many([id]):
            raise failures.not_stored(self._access.path, id)

    def usage(self) -> Usage:
        """Return what counts against the budget, and what was turned away."""
        return self._survey().usage

    def verify(self) -> list[Problem]:
        """Read the ledger and every report, and return what is wrong. Nothing is changed."""
        return self._verify(None)

    def repair(self, *, adopt: bool = False) -> list[Problem]:
        """Make the spool writable again, and return the problems that are left.

        No report is deleted or changed. `adopt=True` also enters in the ledger each unknown
        `<id>.json` file that passes the full check.
        """
        return self._repair(adopt, None)

    def set_budget(self, budget: Budget | None) -> None:
        """Change the budget for every process, or lift it with None. No report is removed."""
        checked_budget(budget)

        def work(writer: Writer, folders: Folders) -> None:
            with Transaction(writer.ledger, folders) as transaction:
                transaction.set_budget(budget)

        self._access.change("set the budget of", work)
        self._access.budget = budget

    def __iter__(self) -> Iterator[Entry]:
        """Go through the reports that are stored now, oldest first."""
        return (Entry(c.id, self._path_of(c.id), c.size, c.sha256) for c in self._survey().reports)

    def __len__(self) -> int:
        return len(self._survey().reports)

    def __bool__(self) -> bool:
        # Or `spool or default` would list the folder, and pass over an empty spool.
        return True

    def __repr__(self) -> str:
        return f"Spool({self._access.path!r})"

    def _attach(self, access: Access) -> None:
        self._access = access
        self._path = Path(access.path)
        self._reader = Reader()

    @classmethod
    def _unopened(cls, path: Location, **options: Any) -> "Spool":
        spool = cls.__new__(cls)
        spool._attach(Access(_absolute(path), **options))
        return spool

    @classmethod
    def _existing(cls, path: Location, *, write: bool = False) -> "Spool":
        """Open a spool without making or changing anything. It stays as shared as it was."""
        spool = cls._unopened(path, writable=write, creates=False)
        spool._identity()
        with spool._access.reading() as folders:
            mode = disk.status(folders.meta).st_mode
        spool._access.shared = bool(mode & (stat.S_IRWXG | stat.S_IRWXO))
        return spool

    @classmethod
    def _for_tool(cls, path: Location) -> "Spool":
        """Open or make a spool for a tool that cannot know whether it is meant to be shared."""
        shared = False
        with suppress(SpoolError):
            shared = cls._existing(path)._access.shared
        return cls(path, shared=shared)

    def _with_lock_timeout(self, seconds: float) -> "Spool":
        """Return a twin that waits for another length of time, and knows what this one does."""
        twin = copy.copy(self)
        twin._access = access = copy.copy(self._access)
        access.timeout, access.writer = seconds, self._access.writer
        return twin

    def _require_writable(self) -> None:
        def work(writer: Writer, folders: Folders) -> None:
            with Transaction(writer.ledger, folders):
                disk.check_writable(folders.root, folders.path)

        self._access.change("write to the spool", work)

    def _put(
        self,
        data: Bytes,
        *,
        id: str | None = None,
        limit: int | None = None,
        profile: str | None = None,
        schema: Any = None,
        priority: str = "routine",
        owner: str = "",
        quota: Budget | None = None,
        time_us: int | None = None,
    ) -> Path:
        """`persist` for an `owner`, whose reports in this spool must stay within `quota`."""
        delivery = Delivery(
            admit(data, limit, profile),
            schema,
            "" if id is None else checked_id(id),
            checked_priority(priority),
            owner and checked_label(owner, "owner"),
            quota,
            None if time_us is None else int(time_us),
        )
        if self._access.writer is None:
            delivery.check()  # Bad bytes should not leave even an empty spool behind.

        def work(writer: Writer, folders: Folders) -> None:
            Publisher(writer.ledger, writer.caretaker, folders, delivery).publish()
            with suppress(OSError):  # The report is stored, whatever becomes of the housework.
                writer.caretaker.after_write(folders)

        self._access.change("store a report in", work)
        return self._path_of(delivery.id)

    def _omit(self, owner: str, reason: str, size: int | None = None, count: int = 1) -> None:
        """Count reports that were never offered, with their total `size` if it is known."""
        owner, reason = checked_label(owner, "owner"), checked_label(reason, "reason")
        omission = Omission(reason, max(int(count), 0), max(int(size or 0), 0), owner)

        def work(writer: Writer, folders: Folders) -> None:
            with Transaction(writer.ledger, folders) as transaction:
                transaction.append(omission)

        self._access.change("count an omission in", work)

    def _refusal(
        self, priority: str, *, owner: str = "", quota: Budget | None = None, size: int = 1
    ) -> BudgetError | None:
        """Return the error that `size` bytes would meet now. Nothing is counted."""

        def excess(writer: Writer, folders: Folders) -> Excess | None:
            with Transaction(writer.ledger, folders, "look") as transaction:
                return transaction.accounts.excess(priority, size, owner, quota)

        def work(writer: Writer, folders: Folders) -> Excess | None:
            if excess(writer, folders) is None:
                return None
            writer.caretaker.make_room(folders)
            return excess(writer, folders)

        found = self._access.change("read the budget of", work)
        return None if found is None else found.error(self._access.path, owner)

    def _room(self, owner: str = "") -> Room:
        def work(writer: Writer, folders: Folders) -> Room:
            writer.caretaker.make_room(folders)
            with Transaction(writer.ledger, folders, "look") as transaction:
                accounts = transaction.accounts
                return Room(accounts.budget, accounts.used, accounts.owned(owner))

        return self._access.change("read the budget of", work)

    def _remove_many(self, ids: Iterable[str], progress: Progress | None = None) -> list[Charge]:
        """Remove those of `ids` that are stored, and return their charges."""
        wanted = list(dict.fromkeys(map(checked_id, ids)))
        removed: list[Charge] = []
        done = 0

        def work(writer: Writer, folders: Folders) -> None:
            with Transaction(writer.ledger, folders, "free") as transaction:
                removed.extend(recovery.remove(transaction, batch))
                transaction.unlock()
                transaction.sync()

        for batch in recovery.batches(wanted):
            self._access.change("remove a report from", work)
            done += len(batch)
            if progress is not None:
                progress(done, len(wanted))
        return removed

    def _identity(self) -> str:
        return self._access.identity()

    def _path_of(self, id: str) -> Path:
        return self._path / (id + SUFFIX)

    def _survey(self) -> Survey:
        with self._access.reading() as folders:
            return inspection.survey(folders, self._reader)

    def _omissions(self) -> tuple[str, dict[tuple[str, str], Tally]]:
        """Return the spool's identity and its omissions, without listing its reports."""
        with self._access.reading() as folders, self._reader.current(folders) as journal:
            return journal.identity, dict(journal.accounts.omissions)

    def _read_many(self, charges: Iterable[Charge]) -> Iterator[tuple[Charge, bytes | SpoolError]]:
        with self._access.reading() as folders:
            for charge in charges:
                yield charge, inspection.read_report(folders, charge)

    def _read_unknown(self, id: str, limit: int) -> bytes:
        with self._access.reading("read a file in") as folders:
            return disk.read_file(folders.root, checked_id(id) + SUFFIX, limit)

    def _verify(self, progress: Progress | None = None) -> list[Problem]:
        with self._access.reading("verify") as folders:
            return inspection.verify(folders, progress)

    def _repair(self, adopt: bool = False, progress: Progress | None = None) -> list[Problem]:
        self._access.require_writable("repair")
        with self._access.reading("repair") as folders:
            return repair(folders, adopt, progress)

    def _side(self, *parts: str) -> SideFolder:
        return SideFolder(self._access, ("side", *parts))


def persist(
    data: Bytes,
    spool: Location | Spool = "reports",
    *,
    id: str | None = None,
    limit: int | None = None,
    profile: str | None = None,
    schema: Any = None,
    priority: Priority = "routine",
) -> Path:
    """Store canonical bytes as `<spool>/<id>.json`, and return that path once they are durable.

    Bytes from `encode` are parsed once; any others get the full check, within `limit` and under
    `profile`. `schema` is any type that msgspec decodes. The id is the bytes' SHA-256 unless one
    is given. Nothing is overwritten: the same bytes again succeed, and others under the same id
    raise `ConflictError`. Only `priority="failure"` may use a budget's reserve.
    """
    if not isinstance(spool, Spool):
        spool = _spool_at(_absolute(spool))
    return spool._put(data, id=id, limit=limit, profile=profile, schema=schema, priority=priority)


# Saves reading a spool's whole ledger on each call.
_spool_at = lru_cache(maxsize=16)(Spool._unopened)


def _absolute(location: Location) -> str:
    path = os.fsdecode(location) if isinstance(location, str | bytes | os.PathLike) else None
    if not path or "\0" in path or not (path.isascii() or _can_encode(path)):
        advice = "give the path of a folder"
    elif path.startswith("/"):
        return path
    elif _is_url(path):
        advice = "a spool is a folder; store there, and ship it with `canonrep sync`"
    else:
        with failures.explained("find the working directory for", path):
            return os.path.join(os.getcwd(), os.path.expanduser(path))
    raise ConfigError(
        f"spool is {location!r}; {advice}", setting="spool", values={"argument": location}
    )


def _can_encode(path: str) -> bool:
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        return False
    return True


def _checked_timeout(seconds: float) -> float:
    if isinstance(seconds, int | float) and 0 <= seconds <= threading.TIMEOUT_MAX:
        return seconds
    message = f"lock_timeout is {seconds!r}; give a finite number of seconds, such as 5"
    raise ConfigError(message, setting="lock_timeout", values={"argument": seconds})
