"""Stores one report.

The partial file exists before the charge that names it. The check has passed, and the file and
the charge are synced, before the link; the folder is synced after it. The first live charge owns
the id.
"""

import errno
import time
from contextlib import suppress
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from canonrep.codec.checking import Candidate
from canonrep.errors import ConflictError, SpoolError
from canonrep.store import disk, failures, partials, recovery
from canonrep.store.accounts import Accounts
from canonrep.store.budget import Budget, Excess
from canonrep.store.folders import Folders
from canonrep.store.hashing import Digest
from canonrep.store.ledger import Ledger, Transaction
from canonrep.store.names import SUFFIX
from canonrep.store.partials import Partial
from canonrep.store.records import Charge, Omission

_ATTEMPTS = 100
_CHUNK = 2**22


class Delivery:
    """A report on its way in. `id` and `sha256` are known once `check` has passed."""

    def __init__(
        self,
        candidate: Candidate,
        schema: Any,
        id: str,
        priority: str,
        owner: str,
        quota: Budget | None,
        time_us: int | None,
    ) -> None:
        self.candidate = candidate
        self.schema = schema
        self.id = id
        self.priority = priority
        self.owner = owner
        self.quota = quota
        self.time_us = time_us
        self.sha256 = ""
        self._digest = Digest(candidate.data)

    def check(self) -> None:
        """Scan and hash the bytes, once however often the write starts again."""
        if not self.sha256:
            self.candidate.verify(self.schema)
            self.sha256 = self._digest.hex()
            self.id = self.id or self.sha256

    def excess(self, accounts: Accounts) -> Excess | None:
        return accounts.excess(self.priority, len(self.candidate.data), self.owner, self.quota)

    def charge(self, accounts: Accounts, partial: Partial) -> Charge:
        size = len(self.candidate.data)
        return Charge(
            self.id,
            size,
            self.sha256,
            self.candidate.profile.name,
            time.time_ns() // 1000 if self.time_us is None else self.time_us,
            partial.token,
            self.priority,
            self.owner,
            accounts.spent_after(size),
        )


class Publisher:
    """Its steps return False where another process got in between, and the write starts again."""

    __slots__ = ("_caretaker", "_compared", "_delivery", "_folders", "_ledger", "_made_room")

    def __init__(
        self, ledger: Ledger, caretaker: recovery.Caretaker, folders: Folders, delivery: Delivery
    ) -> None:
        self._ledger = ledger
        self._caretaker = caretaker
        self._folders = folders
        self._delivery = delivery
        self._made_room = False
        self._compared = False

    def publish(self) -> None:
        for _ in range(_ATTEMPTS):
            if self._settle_without_writing() or self._write():
                return
        raise SpoolError(
            f"{self._delivery.id!r} was removed from {self._folders.path} each time that it was "
            "being stored; stop whatever is deleting files there",
            errno=errno.EAGAIN,
        )

    def _settle_without_writing(self) -> bool:
        """Spare the disk where the accounts already suggest a refusal or a repeat."""
        delivery, seen = self._delivery, self._ledger.last_seen
        if delivery.id not in seen.charges and not delivery.excess(seen):
            return False
        delivery.check()
        if delivery.id not in seen.charges:
            self._caretaker.make_room(self._folders)
            self._made_room = True
        with Transaction(self._ledger, self._folders) as transaction:
            charge, present = self._claim(transaction)
            if charge is None:
                self._may_charge(transaction, present)
                return False
            return present and self._repeat(transaction)

    def _write(self) -> bool:
        with Partial(self._folders) as partial:
            partial.write(self._delivery.candidate.data)
            self._delivery.check()
            own = None
            try:
                with Transaction(self._ledger, self._folders) as transaction:
                    earlier, present = self._claim(transaction)
                    if earlier is None:
                        if not self._may_charge(transaction, present):
                            return False
                        own = self._delivery.charge(transaction.accounts, partial)
                        transaction.append(own)
                    elif present:
                        return self._repeat(transaction)
                    else:
                        # Written afresh, in case the first writer's sync of it failed.
                        transaction.append(replace(earlier, spent=None))
                    transaction.unlock()
                    # With both under way before the first sync, the second has little left to do.
                    transaction.start_writeback()
                    partial.sync()
                    transaction.sync()
                linked = self._link(partial) if earlier is None else self._stand_in(partial)
            except BaseException as error:
                if own is not None:
                    self._withdraw(partial, own, isinstance(error, ConflictError))
                raise
            if not linked:
                if own is not None:
                    self._withdraw(partial, own, False)
                return False
        disk.sync(self._folders.root)
        return True

    def _claim(self, transaction: Transaction) -> tuple[Charge | None, bool]:
        """Return the id's charge and whether its file exists, unless other bytes have the id."""
        delivery, charges = self._delivery, transaction.accounts.charges
        name = delivery.id + SUFFIX
        charge = charges.get(delivery.id)
        if charge is not None and not disk.look(self._folders.root, name):
            # A write of the same bytes that never finished keeps its charge for this one.
            unfinished = partials.exists(self._folders, charge.partial)
            if charge.sha256 != delivery.sha256 or not unfinished:
                recovery.settle(transaction, [charge])
                charge = charges.get(delivery.id)
        if charge is not None and charge.sha256 != delivery.sha256:
            raise self._conflict(charge.sha256)
        return charge, disk.look(self._folders.root, name) is not None

    def _may_charge(self, transaction: Transaction, present: bool) -> bool:
        """Compare any unknown file that has the id, which can be large, with the lock let go."""
        if present and not self._compared:
            transaction.unlock()
            self._compared = self._confirm(charged=False)
            return False
        return self._fits(transaction)

    def _fits(self, transaction: Transaction) -> bool:
        """Count and raise a refusal, or return False if recovery has yet to have its turn."""
        delivery = self._delivery
        excess = delivery.excess(transaction.accounts)
        if excess is None or not self._made_room:
            return excess is None
        size = len(delivery.candidate.data)
        transaction.append(Omission(excess.reason, 1, size, delivery.owner))
        raise excess.error(self._folders.path, delivery.owner)

    def _repeat(self, transaction: Transaction) -> bool:
        """Sync a stored report again: its first writer may have died before it finished."""
        transaction.unlock()
        if not self._confirm(charged=True):
            return False
        transaction.sync()
        disk.sync(self._folders.root)
        return True

    def _link(self, partial: Partial) -> bool:
        try:
            linked = partial.link(self._folders.root, self._delivery.id + SUFFIX)
        except FileNotFoundError:
            return False  # Recovery took this writer for dead.
        return linked or self._confirm(charged=False)

    def _stand_in(self, partial: Partial) -> bool:
        """Publish under another writer's charge for the same bytes.

        That charge does not name this partial file, so only the lock keeps it from being released
        just before the link.
        """
        with Transaction(self._ledger, self._folders) as transaction:
            charge = transaction.accounts.charges.get(self._delivery.id)
            if not (charge and charge.sha256 == self._delivery.sha256 and self._link(partial)):
                return False
            recovery.settle(transaction, [charge])
            return True

    def _confirm(self, charged: bool) -> bool:
        """Sync the file that has the id, if it holds these bytes. Return False if it is gone."""
        name = self._delivery.id + SUFFIX
        try:
            fd = disk.open_file(self._folders.root, name, disk.READ)
        except OSError as error:
            if disk.is_gone(error):
                return False
            raise
        try:
            digest = sha256()
            size = disk.regular_size(fd, name)
            for offset in range(0, size, _CHUNK):
                digest.update(disk.read(fd, offset, min(_CHUNK, size - offset)))
            if digest.hexdigest() != self._delivery.sha256:
                if charged:
                    raise failures.damaged_report(self._folders.path, name)
                raise self._conflict(digest.hexdigest())
            disk.sync(fd)
        finally:
            disk.close(fd)
        return True

    def _conflict(self, stored: str) -> ConflictError:
        delivery = self._delivery
        return failures.conflict(self._folders.path, delivery.id, stored, delivery.sha256)

    def _withdraw(self, partial: Partial, own: Charge, file_is_foreign: bool) -> None:
        """Recover from this writer's own failure. If that fails too, the next recovery will."""
        partial.abandon()
        with suppress(OSError), Transaction(self._ledger, self._folders) as transaction:
            charge = transaction.accounts.charges.get(own.id)
            if charge is not None and charge.partial == own.partial:
                if file_is_foreign:
                    transaction.append(*transaction.accounts.releases([charge]))
                else:
                    recovery.settle(transaction, [charge])
            partials.discard(self._folders, own.partial)
