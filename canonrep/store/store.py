"""`Store`: what the rest of the library may ask of a spool. `Spool` is its public part.

Nothing stays open between operations, and what is remembered is checked against the disk before
each use, so a spool that was deleted or replaced is noticed.
"""

import copy
import errno
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from canonrep.codec import Bytes, admit
from canonrep.errors import BudgetError, SpoolError
from canonrep.formats.journal_lines import Charge, Omission
from canonrep.formats.labels import labels_of
from canonrep.store import names, survey
from canonrep.store.budget import totals
from canonrep.store.budget.admission import Admission, Room, Uncounted
from canonrep.store.budget.limits import Budget, Excess
from canonrep.store.fs import failures, syscalls
from canonrep.store.fs.folders import LOCK_TIMEOUT, Folders
from canonrep.store.journal import layout, writer
from canonrep.store.journal.accounts import Tally
from canonrep.store.journal.census import Where
from canonrep.store.journal.index import Index, Lookups, NewReports
from canonrep.store.journal.segments import SegmentUse
from canonrep.store.maintenance import adoption, budget_changes, folding, opening, removal
from canonrep.store.maintenance.repair import adopt_segments, repair
from canonrep.store.maintenance.upkeep import Upkeep
from canonrep.store.maintenance.verify import verify
from canonrep.store.names import SUFFIX, checked_id, checked_text
from canonrep.store.publishing import Offer, Publisher
from canonrep.store.results import (
    EPOCH,
    Entry,
    OnProgress,
    Problem,
)
from canonrep.store.streams import Streams
from canonrep.store.survey import Inventory, Survey
from canonrep.store.unbudgeted_files import SideFolder
from canonrep.support import notices

T = TypeVar("T")

# A spool that fails a trial write in one of these ways can still be read, pruned or repaired.
_STILL_OPENS = (errno.EACCES, errno.EROFS, errno.EBADMSG, *syscalls.FULL)
_TRIES = 5
_REMOVAL_BATCH = 2000
_READ_BATCH_BYTES = 2**22
_READ_BATCH_REPORTS = 256
_LAST_US = (datetime.max.replace(tzinfo=UTC) - EPOCH) // timedelta(microseconds=1)


class Store:
    def __init__(
        self,
        folder: str,
        *,
        budget: Budget | None = None,
        shared: bool = False,
        timeout: float = LOCK_TIMEOUT,
        writable: bool = True,
        creates: bool = True,
        agreed_with: str = "",
    ) -> None:
        self.path = Path(folder)
        self.shared = shared
        self.upkeep = Upkeep()
        self._folder = folder
        self._given_budget = budget
        self._timeout = timeout
        self._writable = writable
        self._creates = creates
        self._lookups = Lookups()
        # The identities of the spool that was last found fit to write to, and that got our budget.
        self._ready = ""
        self._agreed_with = agreed_with

    def settings(self) -> dict[str, Any]:
        """Return what a pickled `Spool` holds. A name is never changed or taken away."""
        return {
            "folder": self._folder,
            "budget": self._given_budget,
            "shared": self.shared,
            "timeout": self._timeout,
            "agreed_with": self._agreed_with,
        }

    def with_lock_timeout(self, seconds: float) -> "Store":
        """Return a twin that waits for another length of time, and knows what this one does."""
        twin = copy.copy(self)
        twin._timeout = seconds
        return twin

    # Opening, and running an operation

    def open(self) -> None:
        """Make the spool if need be, and raise whatever would make it useless."""
        with failures.explained("open the spool", self._folder):
            found = opening.ensure_spool(self._folders())
            try:
                if found.format == layout.FORMAT:
                    self._prepare(found)
                else:  # Only a write upgrades it.
                    self._folders().run(partial(opening.check, given=self._given_budget))
            except OSError as error:
                if error.errno not in _STILL_OPENS or not failures.is_system(error):
                    raise

    def run_reading(self, action: str, work: Callable[[Folders], T]) -> T:
        """Do `work` in the spool's folders. `action` fits between "cannot" and the spool's path."""
        folders = self._folders()
        with failures.explained(action, self._folder):
            try:
                return folders.run(work)
            except FileNotFoundError as error:
                is_absent = folders.meta < 0 or error.filename == layout.FORMAT_FILE
                if not (is_absent and failures.is_system(error)):
                    raise
                exists = syscalls.look(None, self._folder) is not None
                raise failures.not_a_spool(self._folder, exists) from None

    def run_writing(self, action: str, work: Callable[[Folders], T]) -> T:
        """Do `work`, and again from the start if the spool turns out to be deleted or replaced."""
        tries_left, is_uncounted = _TRIES, False
        while True:
            tries_left -= 1
            try:
                if not self._ready:
                    self._reopen(action)
                if is_uncounted:
                    self._folders().run(budget_changes.count_total)
                folders = Folders(self._folder, self.shared, self._timeout, self._ready)
                try:
                    result = folders.run(work)
                except BudgetError:
                    self._keep_up(folders)
                    raise
                self._keep_up(folders)
                return result
            except Uncounted:
                if not tries_left:
                    raise failures.needs_repair(self._folder, "total is damaged") from None
                is_uncounted = True
            except OSError as error:
                if not failures.is_system(error):
                    raise
                if isinstance(error, FileNotFoundError | failures.Replaced):
                    self._ready = ""
                    if tries_left:
                        continue
                if isinstance(error, SpoolError):
                    raise
                raise failures.explain(error, action, self._folder) from error

    def _folders(self, identity: str = "") -> Folders:
        return Folders(self._folder, self.shared, self._timeout, identity or self._ready)

    def _keep_up(self, folders: Folders) -> None:
        if folders.wants_upkeep or time.monotonic() >= self.upkeep.due:
            self.upkeep.after_write(folders)

    def _refuse_if_read_only(self, action: str) -> None:
        if not self._writable:
            message = f"cannot {action} {self._folder}: it was opened for reading only"
            raise SpoolError(message, errno=errno.EROFS)

    def _reopen(self, action: str) -> None:
        self._refuse_if_read_only(action)
        if self._creates:
            self._prepare(opening.ensure_spool(self._folders()))
        else:
            self._prepare(self.run_reading("open the spool", layout.read_format))

    def _prepare(self, found: layout.Format) -> None:
        # A budget is agreed on once. After that, `set_budget` in any process may change it.
        given = None if found.identity == self._agreed_with else self._given_budget
        prepare = partial(opening.prepare, found=found, given=given, upkeep=self.upkeep)
        self._folders(found.identity).run(prepare)
        if self._agreed_with not in ("", found.identity):
            notices.general.warn(
                "a spool was moved or deleted while in use",
                f"the spool {self._folder} was moved, deleted or replaced while in use. What is "
                "written from now on goes to the spool that is at that path now, which may lack "
                "the rest. If it was moved, `canonrep sync` joins the two",
                variant=self._folder,
            )
        self._ready = self._agreed_with = found.identity

    def require_writable(self) -> None:
        def work(folders: Folders) -> None:
            syscalls.check_writable(folders.root, folders.path)
            Admission(folders, "", None, "routine").used()

        self.run_writing("write to the spool", work)

    # Writing

    def put(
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
        labels: Mapping[str, str | int] | None = None,
        counts_failure: bool = False,
    ) -> Path:
        """`persist` for an `owner`, whose reports in this spool must stay within `quota`.

        With `counts_failure`, a write that fails after it was charged counts as an omission. A
        Reporter counts its own losses, and a sync that fails has lost nothing.
        """
        offer = Offer(
            admit(data, limit, profile),
            schema,
            "" if id is None else checked_id(id),
            names.checked_priority(priority),
            owner and checked_text(owner, "owner"),
            quota,
            None if time_us is None else int(time_us),
            None if labels is None else names.checked_labels(labels),
            counts_failure,
        )
        if not self._ready:
            offer.check()  # Bad bytes should not leave even an empty spool behind.
        if quota is not None:
            self.upkeep.in_background = True  # Only a Reporter has one, and it lives on.
        self.run_writing(
            "store a report in",
            lambda folders: Publisher(folders, offer, self.upkeep, self._lookups).publish(),
        )
        return self.path_of(offer.id)

    def omit(self, owner: str, reason: str, size: int | None = None, count: int = 1) -> None:
        """Count reports that were never offered, with their total `size` if it is known."""
        owner, reason = checked_text(owner, "owner"), checked_text(reason, "reason")
        omission = Omission(reason, max(int(count), 0), max(int(size or 0), 0), owner)
        self.run_writing("count an omission in", lambda f: writer.append(f, omission, sync=False))

    def refusal(
        self, priority: str, *, owner: str = "", quota: Budget | None = None, size: int = 1
    ) -> BudgetError | None:
        """Return the error that `size` bytes would meet now. Nothing is counted."""

        def work(folders: Folders) -> Excess | None:
            admission = Admission(folders, owner, quota, priority)
            if (excess := admission.excess(Tally(1, size))) is None:
                return None
            self.upkeep.make_room(folders, excess, owner, priority)
            return admission.excess(Tally(1, size))

        found = self.run_writing("read the budget of", work)
        return None if found is None else found.error(self._folder, owner)

    def room(self, owner: str = "", *, recounts: bool = True) -> Room:
        """Without `recounts`, the totals may still count what was deleted by hand."""

        def work(folders: Folders) -> Room:
            admission = Admission(folders, owner, None, "routine")
            if recounts and admission.budget is not None:
                brief = folders.twin(min(folders.timeout, totals.BRIEF_WAIT))
                brief.run(lambda opened: self.make_room(opened, owner))
            return Room(admission.budget, admission.used(), admission.owned())

        return self.run_writing("read the budget of", work)

    def make_room(self, folders: Folders, owner: str) -> None:
        self.upkeep.make_room(folders, None, owner)

    def set_budget(self, budget: Budget | None) -> None:
        self.run_writing("set the budget of", lambda f: budget_changes.set_budget(f, budget))
        self._given_budget = budget

    def side(self, *parts: str) -> SideFolder:
        return SideFolder(self, ("side", *parts))

    # Removing

    def remove_many(self, ids: Iterable[str], progress: OnProgress | None = None) -> list[Charge]:
        """Remove those of `ids` that are stored, and return their charges."""
        wanted = list(dict.fromkeys(map(checked_id, ids)))
        removed: list[Charge] = []

        def remove(index: Index) -> bool:
            unrecorded = []
            for start in range(0, len(wanted), _REMOVAL_BATCH):
                batch = wanted[start : start + _REMOVAL_BATCH]
                unrecorded += [] if self._remove_batch(index, batch, removed) else [batch]
                if progress is not None:
                    progress(start + len(batch), len(wanted))
            for batch in unrecorded:  # The disk may have room for their releases by now.
                self._remove_batch(index, batch, removed)
            return folding.is_worthwhile(*index.count_lines())

        if len(wanted) > 0 and self._lookups.with_index(wanted, remove):
            self._lookups.forget()
            with failures.ignored():
                self._folders().run(removal.fold_after_removal)
        return list({charge.id: charge for charge in removed}.values())

    def _remove_batch(self, index: Index, ids: list[str], removed: list[Charge]) -> bool:
        """Return False if the disk was too full to record that the reports are gone."""
        action = "remove a report from"
        work = partial(removal.remove_reports, index=index, ids=ids, removed=removed)
        try:
            self.run_writing(action, work)
        except SpoolError as error:
            if error.errno not in syscalls.FULL:
                raise
            removed += self.run_reading(action, lambda f: removal.unlink_only(f, index, ids))
            return False
        return True

    def remove_segments(self, paths: Iterable[str]) -> list[SegmentUse]:
        wanted = set(map(names.checked_segment_path, paths))
        return self.run_writing("remove rows from", lambda f: removal.remove_segments(f, wanted))

    def forget_quotas(self, owners: Iterable[str]) -> None:
        self.run_reading("remove a quota from", lambda f: totals.forget_quotas(f, owners))

    # Reading

    def identity(self) -> str:
        return self.run_reading("open the spool", layout.read_format).identity

    def budget(self) -> Budget | None:
        return self.run_reading("read the spool", budget_changes.recorded_budget)

    def path_of(self, id: str) -> Path:
        return self.path.joinpath(id + SUFFIX)  # `/` would swallow a signal handler's TypeError.

    def entry_of(self, charge: Charge) -> Entry:
        stored_at = EPOCH + timedelta(microseconds=min(max(charge.time_us, 0), _LAST_US))
        fields = charge.size, charge.sha256, charge.profile, charge.priority, stored_at
        return Entry(charge.id, self.path_of(charge.id), *fields, *labels_of(charge))

    def inventory(
        self, where: Where | None = None, group_by: str = "", latest: int = 0
    ) -> Inventory:
        """List the reports that `where` keeps, and total all by owner and the label `group_by`."""
        return self.run_reading(
            "read the spool", lambda f: survey.inventory(f, where, group_by, latest)
        )

    def survey(self, where: Where | None = None) -> Survey:
        return self.run_reading("read the spool", lambda f: survey.survey(f, where))

    def omissions(self) -> tuple[str, dict[tuple[str, str], Tally]]:
        """Return the spool's identity and its omissions, without listing its reports."""
        return self.run_reading("read the spool", survey.omissions)

    def find(self, id: str) -> Charge | None:
        """Return the charge of a stored report, without listing the folder."""
        id = checked_id(id)

        def work(folders: Folders) -> Charge | None:
            if syscalls.look(folders.root, id + SUFFIX) is None:
                return None
            return self._lookups.match(folders, id).stored

        return self.run_reading("read the spool", work)

    def follow(self, where: Where | None = None) -> "JournalTail":
        return JournalTail(self, where)

    def read(self, id: str) -> bytes:
        id = checked_id(id)
        return self.run_reading("read the spool", lambda f: survey.read_by_id(f, self._lookups, id))

    def read_many(self, charges: Iterable[Charge]) -> Iterator[tuple[Charge, bytes | SpoolError]]:
        remaining = iter(charges)

        def read_some(first: Charge, folders: Folders) -> list[tuple[Charge, bytes | SpoolError]]:
            found, size = [], 0
            for charge in chain([first], islice(remaining, most - 1)):
                found.append((charge, survey.read_report(folders, charge)))
                if (size := size + charge.size) >= _READ_BATCH_BYTES:
                    break
            return found

        # Few at first, for a caller that stops early.
        most = 1
        for first in remaining:
            yield from self.run_reading("read the spool", partial(read_some, first))
            most = min(most * 2, _READ_BATCH_REPORTS)

    def read_unknown(self, id: str, limit: int) -> bytes:
        name = checked_id(id) + SUFFIX
        return self.run_reading("read a file in", lambda f: f.read_file(f.root, name, limit))

    # Verifying and repairing

    def lost_reports(self, unknown: Iterable[str]) -> list[str]:
        """Return those of an inventory's `unknown` files that canonrep stored, by their names."""
        found = self.run_reading("read the spool", lambda f: adoption.lost_reports(f, unknown))
        return [charge.id for charge in found]

    def verify(self, progress: OnProgress | None = None) -> list[Problem]:
        problems = self.run_reading("verify", lambda folders: verify(folders, progress))
        return problems + Streams(self).verify(progress)

    def repair(self, adopt: bool = False, progress: OnProgress | None = None) -> list[Problem]:
        self._refuse_if_read_only("repair")
        folders = self._folders(self.identity())
        with failures.explained("repair", self._folder):
            left_out = folders.run(lambda opened: repair(opened, adopt))
        problems = self.run_reading("verify", lambda opened: verify(opened, progress))
        problems += Streams(self).repair()
        self.run_writing("repair", adopt_segments)
        return problems + left_out


class JournalTail:
    def __init__(self, store: Store, where: Where | None) -> None:
        self._store = store
        self._new = NewReports(where)

    def new_reports(self) -> list[Charge]:
        """Return the reports that were stored since the last call, oldest first."""
        return self._store.run_reading("read the spool", self._new.read)
