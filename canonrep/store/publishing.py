"""Stores one report.

The partial file exists before room is taken, and room is taken before the charge is written. The
check has passed, and the file and the charge are synced, before the link; the folder is synced
after it. The link settles a race for the id.
"""

import errno
import os
import time
from hashlib import sha256
from typing import Any

from canonrep.codec import Candidate
from canonrep.errors import ConflictError, SpoolError
from canonrep.formats.journal_lines import Charge, Labels, Omission, Release
from canonrep.store.budget import receipts
from canonrep.store.budget.admission import Admission
from canonrep.store.budget.limits import Budget, Excess
from canonrep.store.fs import failures, partials, syscalls
from canonrep.store.fs.folders import Folders
from canonrep.store.fs.partials import Partial
from canonrep.store.head_start import HeadStart, start_in_turn
from canonrep.store.journal import writer
from canonrep.store.journal.accounts import Tally
from canonrep.store.journal.index import Lookups
from canonrep.store.journal.layout import BUDGET_FILE
from canonrep.store.journal.matching import digest_of
from canonrep.store.journal.writer import OwnJournal
from canonrep.store.maintenance.upkeep import Upkeep
from canonrep.store.names import SUFFIX, labelled_id

_ATTEMPTS = 100
# For a report of fewer bytes, starting a thread costs about as much as it saves.
_WORTH_A_THREAD = 2**19
# Tells a file from a later one of the same name. It is None for no file.
Version = tuple[int, int] | None


def _version(status: os.stat_result | None) -> Version:
    return None if status is None else (status.st_ino, status.st_mtime_ns)


class Offer:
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
        labels: Labels | None,
        counts_failure: bool,
    ) -> None:
        self.candidate = candidate
        self.data = candidate.data
        self.id = id
        self.priority = priority
        self.owner = owner
        self.quota = quota
        self.time_us = time_us
        self.labels = labels
        self.counts_failure = counts_failure
        self.sha256 = ""
        self._scan = HeadStart(lambda: candidate.verify(schema))
        self._hash = HeadStart(lambda: sha256(candidate.data).hexdigest())
        if len(self.data) >= _WORTH_A_THREAD:
            # Another thread scans while this one writes, and the first to be free hashes. A schema
            # can run the caller's code, which stays on the caller's thread.
            start_in_turn([self._scan, self._hash] if schema is None else [self._hash])

    @property
    def amount(self) -> Tally:
        return Tally(1, len(self.data))

    @property
    def own_labels(self) -> Labels | None:
        """The labels, unless they only repeat a Reporter's envelope."""
        return None if self.owner else self.labels

    def check(self) -> None:
        """Scan and hash the bytes, once however often the write starts again."""
        if not self.sha256:
            digest = self._hash.result()
            self._scan.result()
            self.sha256 = digest
            if not self.id:
                labels = self.own_labels
                self.id = labelled_id(self.sha256, labels) if labels else self.sha256

    def charge(self, token: str, *, repeat: bool = False, prepaid: bool = False) -> Charge:
        return Charge(
            self.id,
            len(self.data),
            self.sha256,
            self.candidate.profile.name,
            time.time_ns() // 1000 if self.time_us is None else self.time_us,
            token,
            self.priority,
            self.owner,
            self.labels,
            repeat,
            prepaid,
        )


class Publisher:
    """Its steps return False where another process got in between, and the write starts again."""

    __slots__ = ("_admission", "_budget_file", "_folders", "_lookups", "_offer", "_upkeep")

    def __init__(self, folders: Folders, offer: Offer, upkeep: Upkeep, lookups: Lookups) -> None:
        self._folders = folders
        self._offer = offer
        self._upkeep = upkeep
        self._lookups = lookups
        self._admission: Admission | None = None
        self._budget_file: Version = None

    def publish(self) -> None:
        for _ in range(_ATTEMPTS):
            self._read_limits()
            if self._attempt():
                return
        raise SpoolError(
            f"{self._offer.id!r} was removed from {self._folders.path} each time that it was "
            "being stored; stop whatever is deleting files there",
            errno=errno.EAGAIN,
        )

    def _read_limits(self) -> None:
        """Open the totals if there is a budget or an owner, unless they are open and current."""
        folders, offer = self._folders, self._offer
        status = syscalls.look(folders.meta, BUDGET_FILE)
        budget_file = _version(status)
        if budget_file != self._budget_file or (offer.owner and self._admission is None):
            if self._admission is not None:
                self._admission.close()
            self._admission = Admission(folders, offer.owner, offer.quota, offer.priority)
            self._budget_file = budget_file

    def _attempt(self) -> bool:
        offer, admission = self._offer, self._admission
        # Spare the disk where the totals already suggest a refusal.
        seems_full = admission is not None and admission.excess(offer.amount) is not None
        if seems_full:
            offer.check()
        in_place = self._file_in_place() if offer.id else None
        if in_place:
            offer.check()
            if not self._is_same_file() or self._moves_aside():
                return False
            if self._repeat():
                return True
            if self._file_in_place() != in_place:
                return False  # It had no charge because it was being removed.
        if admission is not None and seems_full and not self._make_room(admission, in_place):
            return False
        return self._write(adopted=in_place)

    def _file_in_place(self) -> Version:
        return _version(syscalls.look(self._folders.root, self._offer.id + SUFFIX))

    def _is_same_file(self) -> bool:
        """Sync the file that has the id, if it holds these bytes. Return False if it is gone."""
        folders, offer = self._folders, self._offer
        found = digest_of(folders, offer.id, sync=True)
        if found in (None, offer.sha256):
            return found is not None
        stored = self._lookups.match(folders, offer.id).stored
        if stored is None or stored.sha256 != offer.sha256:
            raise self._conflict(found if stored is None else stored.sha256)
        if digest_of(folders, offer.id) == found:
            raise failures.damaged_report(folders.path, offer.id + SUFFIX)
        return False

    def _moves_aside(self) -> bool:
        """Take another id if this one holds the same bytes under other labels.

        One file cannot have two sets of labels: release 0.2 keeps one charge for each file.
        """
        offer = self._offer
        if not (labels := offer.own_labels):
            return False
        stored = self._lookups.match(self._folders, offer.id).stored
        if stored is None or stored.labels == labels:
            return False
        offer.id = labelled_id(offer.sha256, labels, offer.id)
        return True

    def _repeat(self) -> bool:
        """Finish with a file that is in place, unless it is unknown and needs room.

        Its first writer synced its charge before the link, but may have died just after that.
        """
        folders, offer = self._folders, self._offer
        if self._admission is None or not self._admission.is_limited:
            # One more charge costs less than finding out whether there is one.
            with OwnJournal(folders) as journal:
                journal.append(offer.charge(journal.new_token(), repeat=True))
                journal.sync()
        elif self._lookups.match(folders, offer.id).stored is None:
            return False
        syscalls.sync(folders.root)
        return True

    def _make_room(self, admission: Admission, in_place: Version) -> bool:
        """Recover what room there is, and count and raise a refusal if that is too little."""
        folders, offer = self._folders, self._offer
        if (excess := self._excess(admission)) is None:
            return True
        in_flight = self._upkeep.make_room(folders, excess, offer.owner, offer.priority)
        if offer.priority != "failure":
            # The last room may have gone to another writer of this very report.
            partials.wait_for_twins(folders, in_flight, offer.data)
        if (excess := self._excess(admission)) is None:
            return True
        if self._file_in_place() != in_place:
            return False
        omission = Omission(excess.reason, 1, len(offer.data), offer.owner)
        writer.append(folders, omission, sync=False)
        raise excess.error(folders.path, offer.owner)

    def _excess(self, admission: Admission) -> Excess | None:
        folders, offer = self._folders, self._offer
        is_prepaid = self._is_remembered(admission) or (
            admission.is_cumulative and receipts.has_one_for_retry(folders, offer.id, offer.sha256)
        )
        return admission.excess(offer.amount, is_prepaid=is_prepaid)

    def _is_remembered(self, admission: Admission) -> bool:
        if admission.budget is None or not admission.budget.remember_ids:
            return False
        digest = receipts.remembered_digest(self._folders, self._offer.id)
        if digest not in (None, self._offer.sha256):
            raise self._conflict(str(digest))
        return digest is not None

    def _write(self, adopted: Version) -> bool:
        """To adopt a file that is in place is to do all but the link."""
        folders, offer = self._folders, self._offer
        with OwnJournal(folders) as journal, Partial(folders, journal.new_token()) as partial:
            partial.write(offer.data)
            was_named = bool(offer.id)
            offer.check()
            if not was_named and self._file_in_place():
                return False
            # Whoever sets a budget after this look will count our partial file.
            self._read_limits()
            if self._admission is not None:
                if not self._write_within(self._admission, journal, partial, adopted):
                    return False
            elif not self._commit(journal, partial, offer.charge(partial.token), adopted):
                return False
        syscalls.sync(folders.root)
        return True

    def _write_within(
        self, admission: Admission, journal: OwnJournal, partial: Partial, adopted: Version
    ) -> bool:
        folders, offer = self._folders, self._offer
        is_remembered = self._is_remembered(admission)
        has_receipt = admission.is_cumulative and not is_remembered
        has_receipt = has_receipt and receipts.use_up(folders, offer.id, offer.sha256)
        charge = offer.charge(partial.token, prepaid=is_remembered or has_receipt)
        has_room = False
        try:
            has_room = not admission.take(offer.amount, partial.token, is_prepaid=charge.prepaid)
        finally:
            if not has_room:
                with failures.ignored():
                    admission.give_back(offer.amount)
                    if has_receipt:
                        receipts.leave_for_retry(folders, charge)
        remembers = bool(admission.budget and admission.budget.remember_ids) and not is_remembered
        return has_room and self._commit(journal, partial, charge, adopted, remembers)

    def _commit(
        self,
        journal: OwnJournal,
        partial: Partial,
        charge: Charge,
        adopted: Version,
        remembers: bool = False,
    ) -> bool:
        folders = self._folders
        is_charged = False
        try:
            journal.append(charge)
            is_charged = True
            # With all of them under way before the first sync, the others have little left to do.
            journal.start_writeback()
            partial.sync()
            journal.sync()
            if self._admission is not None:
                self._admission.sync()
            made_receipt = remembers and receipts.remember(folders, charge.id, charge.sha256)
            if remembers and not made_receipt:
                is_linked = False
            elif adopted:
                is_linked = self._file_in_place() == adopted
            else:
                is_linked = partial.link(folders.root, charge.id + SUFFIX)
        except BaseException as error:
            is_taken_for_dead = isinstance(error, OSError) and syscalls.is_gone(error)
            if is_taken_for_dead and partials.look(folders, partial.token) is None:
                return False  # Recovery has unlinked the partial file, and sees to the charge.
            is_lost = is_charged and self._offer.counts_failure
            self._withdraw(journal, partial, charge, stays_paid=is_charged, is_lost=is_lost)
            raise
        if not is_linked:
            # A receipt that we made lets the next attempt in free, so what we paid must stay paid.
            self._withdraw(journal, partial, charge, stays_paid=made_receipt)
        return is_linked

    def _withdraw(
        self,
        journal: OwnJournal,
        partial: Partial,
        charge: Charge,
        *,
        stays_paid: bool,
        is_lost: bool = False,
    ) -> None:
        """Release the charge of a write that did not link. If that fails too, recovery will.

        If it `stays_paid`, a cumulative budget keeps the charge for a retry to use. A report that
        `is_lost` is counted as an omission.
        """
        folders, admission = self._folders, self._admission
        is_settled = False
        try:
            with failures.ignored():
                if not partial.is_linked_as(folders.root, charge.id + SUFFIX):
                    keeps = stays_paid and admission is not None and admission.is_cumulative
                    journal.close()
                    release = Release(charge.id, charge.partial, not keeps)
                    lost = [Omission("write_failed", 1, charge.size)] if is_lost else []
                    writer.append(folders, release, *lost, sync=False)
                    if admission is not None:
                        admission.give_back(self._offer.amount, to_budget=not keeps)
                    if keeps:
                        receipts.leave_for_retry(folders, charge)
                is_settled = True
        finally:
            if not is_settled:
                partial.abandon()

    def _conflict(self, stored: str) -> ConflictError:
        return failures.conflict(self._folders.path, self._offer.id, stored, self._offer.sha256)
