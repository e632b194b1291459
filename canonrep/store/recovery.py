"""Frees what dead writers and `rm` left charged, and removes reports.

An id is freed under the ledger's lock, and in one order: unlink the charge's partial file, so that
a late link fails; see that the report is absent; make that durable; add the release. So no report
ends up uncharged.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from canonrep.store import disk, partials
from canonrep.store.folders import Folders
from canonrep.store.ledger import Ledger, Transaction
from canonrep.store.names import SUFFIX
from canonrep.store.records import Charge

T = TypeVar("T")

# Reports dealt with under one hold of the lock.
_BATCH = 500
_TIDY_SECONDS = 60.0
_SWEEP_EVERY_REPORTS = 2**14
# A sweep slower than this takes at most one part in _SWEEP_SHARE of the time.
_QUICK_SWEEP = 0.02
_SWEEP_SHARE = 20


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


def settle(transaction: Transaction, charges: Iterable[Charge]) -> None:
    """Release those of these charges that have neither a writer nor a report."""
    folders, live = transaction.folders, transaction.accounts.charges
    orphans = [
        charge
        for charge in charges
        if live.get(charge.id) == charge and not partials.has_writer(folders, charge.partial)
    ]
    for charge in orphans:
        partials.discard(folders, charge.partial)
    disk.refresh(folders.root)
    _release(transaction, [c for c in orphans if not disk.look(folders.root, c.id + SUFFIX)])


def remove(transaction: Transaction, ids: Iterable[str]) -> list[Charge]:
    """Delete these reports and return their charges. One still being written is not yet stored."""
    folders, live = transaction.folders, transaction.accounts.charges
    removed: list[Charge] = []
    try:
        for charge in filter(None, map(live.get, ids)):
            name = charge.id + SUFFIX
            if disk.look(folders.root, name) or not partials.has_writer(folders, charge.partial):
                partials.discard(folders, charge.partial)
                disk.unlink(folders.root, name)
                removed.append(charge)
    finally:
        _release(transaction, removed)
    return removed


def _release(transaction: Transaction, charges: list[Charge]) -> None:
    if charges:
        disk.sync(transaction.folders.root)
        transaction.end_torn_line()
        accounts = transaction.accounts
        transaction.append(*accounts.releases(c for c in charges if c.id in accounts.charges))


def clear_abandoned(ledger: Ledger, folders: Folders) -> None:
    """Deal with the partial files of dead writers, and with their charges."""
    tokens = partials.abandoned(folders)
    if tokens:
        with Transaction(ledger, folders, "free") as transaction:
            charges = transaction.accounts.charges.values()
            settle(transaction, [charge for charge in charges if charge.partial in tokens])
            for token in tokens:
                partials.discard(folders, token)


def sweep(ledger: Ledger, folders: Folders) -> None:
    """Release the charges of reports that were deleted behind the ledger's back."""
    with Transaction(ledger, folders, "look") as transaction:
        charges = list(transaction.accounts.charges.values())
    present = set(disk.names(folders.root))
    for batch in batches([charge for charge in charges if charge.id + SUFFIX not in present]):
        with Transaction(ledger, folders, "free") as transaction:
            settle(transaction, batch)


class Caretaker:
    """Decides when recovery runs, so that its cost for each report does not grow with the spool."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._next_tidy = 0.0
        self._next_sweep = 0.0
        self._stamp: tuple[int, int, int] | None = None
        self._stamp_settles = 0.0
        self._swept = False

    def make_room(self, folders: Folders) -> None:
        """Recover what can be, before a report is refused."""
        clear_abandoned(self._ledger, folders)
        self._sweep_if_changed(folders)

    def tidy(self, folders: Folders) -> None:
        """Now and then, keep a spool that is never full from collecting the dead."""
        if time.monotonic() >= self._next_tidy:
            self._next_tidy = time.monotonic() + _TIDY_SECONDS
            clear_abandoned(self._ledger, folders)

    def after_write(self, folders: Folders) -> None:
        self.tidy(folders)
        if len(self._ledger.last_seen.charges) % _SWEEP_EVERY_REPORTS == 0:
            self._sweep_if_changed(folders)

    def _sweep_if_changed(self, folders: Folders) -> None:
        status = disk.status(folders.root)
        stamp = status.st_mtime_ns, status.st_ctime_ns, len(self._ledger.last_seen.charges)
        started = time.monotonic()
        if stamp != self._stamp:
            # A second change within one tick of the filesystem's clock leaves the same stamp.
            tick = 0.05 if status.st_ctime_ns % 10**9 else 2.0
            self._stamp, self._stamp_settles, self._swept = stamp, started + tick, False
        if self._swept or started < self._next_sweep:
            return
        # Time on the CPU, so that waiting for a lock or a disk does not make a spool look large.
        work = time.thread_time()
        sweep(self._ledger, folders)
        self._swept = stamp == self._stamp and started >= self._stamp_settles
        if time.thread_time() - work > _QUICK_SWEEP:
            self._next_sweep = started + (time.monotonic() - started) * _SWEEP_SHARE
