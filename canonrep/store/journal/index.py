"""Finds charges by id, and follows the journals as they grow."""

from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from typing import TypeVar

from canonrep.formats.journal_lines import Charge
from canonrep.store.fs import syscalls
from canonrep.store.fs.folders import Folders
from canonrep.store.journal.accounts import Accounts
from canonrep.store.journal.matching import Match, distinct, match
from canonrep.store.journal.reader import Journals, until_steady
from canonrep.support.interrupts import suppress

T = TypeVar("T")

# Searching the journals' bytes for one id takes about a tenth of the time of indexing them.
_SEARCHES_BEFORE_INDEXING = 8


class _Bookmark:
    """How far the journals have been replayed, so that the next look reads only what is new."""

    def __init__(self) -> None:
        self.accounts = Accounts()
        self.met_damage = False
        self._state: object = None

    def holds_for(self, folders: Folders, journals: Journals) -> bool:
        """False for another spool, and for a ledger of format 1 that grew: that is read whole."""
        return self._state == _state_of(folders, journals)

    def new_charges(
        self, folders: Folders, journals: Journals, needle: bytes = b""
    ) -> Iterator[Charge]:
        names = None if self._state is None else journals.names
        # If the reading is cut short, the bookmark holds for nothing.
        state, self._state = self._state or _state_of(folders, journals), None
        for _, chunk, charges in self.accounts.read_on(journals, names, needle):
            self.met_damage |= chunk.damaged > 0
            yield from charges
        self._state = state


def _state_of(folders: Folders, journals: Journals) -> object:
    name = journals.ledger_name
    ledger = None if name is None else syscalls.look(folders.meta, name)
    return journals.format.identity, name, ledger and ledger.st_size


class Index:
    """The charges of every id, or of the one id that is given."""

    def __init__(self, only: str = "") -> None:
        self._only = only
        self._needle = b'"id":"%b"' % only.encode() if only else b""
        self._bookmark = _Bookmark()
        self._charges: dict[str, list[Charge]] = {}

    def refresh(self, folders: Folders) -> None:
        until_steady(folders, lambda: self._read_on(folders))

    def _read_on(self, folders: Folders) -> None:
        journals, bookmark = Journals(folders), self._bookmark
        # What looked like damage may have been a write that had yet to reach this host.
        if (
            bookmark.met_damage
            or not bookmark.holds_for(folders, journals)
            or not bookmark.accounts.offsets.keys() <= set(journals.sources)
        ):
            self._bookmark, self._charges = _Bookmark(), {}
        for charge in self._bookmark.new_charges(folders, journals, self._needle):
            if self._only in ("", charge.id):
                self._charges.setdefault(charge.id, []).append(charge)

    def charges_of(self, id: str) -> list[Charge]:
        """Return those that are not released, as of the last `refresh`."""
        return [*filterfalse(self._bookmark.accounts.is_released, self._charges.get(id, ()))]

    def count_lines(self) -> tuple[int, int]:
        """Return about how many lines the reports take, and how many a fold would leave."""
        released = len(self._bookmark.accounts.releases)
        return len(self._charges) + released, len(self._charges) - released

    def match_all(self, folders: Folders, ids: Iterable[str]) -> dict[str, Match]:
        """Match ids with the folder. Those without a charge are left out."""
        self.refresh(folders)
        found = {id: self._match(folders, id) for id in ids if self.charges_of(id)}
        while True:
            # The file that we saw may be a newer writer's. And one that gave up has released its
            # charge before it unlinked its partial file.
            self.refresh(folders)
            changed = [id for id, old in found.items() if self._is_outdated(id, old)]
            if not changed:
                return found
            for id in changed:
                del found[id]
                if self.charges_of(id):
                    found[id] = self._match(folders, id)

    def _match(self, folders: Folders, id: str) -> Match:
        return match(folders, distinct(self.charges_of(id)))

    def _is_outdated(self, id: str, old: Match) -> bool:
        live = self.charges_of(id)
        known = [charge for charge in (old.stored, *old.stale) if charge]
        return any(charge not in live for charge in known) or any(
            not (charge.repeat or charge in known or charge in old.pending) for charge in live
        )


def _taken_from(idle: list[Index]) -> Index | None:
    with suppress(IndexError):
        return idle.pop()
    return None


class Lookups:
    """Answers by searching at first, and from an index once that has paid for itself."""

    def __init__(self) -> None:
        self._searches = 0
        # A thread takes the index out while it uses it, so none waits for another.
        self._idle: list[Index] = []

    def with_index(self, ids: list[str], work: Callable[[Index], T]) -> T:
        """Give `work` an index that covers `ids`."""
        self._searches += 1
        index = _taken_from(self._idle)
        if index is None and len(ids) == 1 and self._searches <= _SEARCHES_BEFORE_INDEXING:
            return work(Index(ids[0]))
        index = index or Index()
        result = work(index)
        self._idle[:] = [index]
        return result

    def match(self, folders: Folders, id: str) -> Match:
        found = self.with_index([id], lambda index: index.match_all(folders, [id]))
        return found.get(id, Match(None, [], []))

    def remembered(self, id: str) -> list[Charge]:
        """Return the id's charges as of the last lookup, with no I/O."""
        return [charge for index in self._idle[:1] for charge in index.charges_of(id)]

    def forget(self) -> None:
        self._idle.clear()
        self._searches = 0


class NewReports:
    """Gives once each stored report that passes `where`, however often the journals are folded."""

    def __init__(self, where: Callable[[Charge], bool] | None) -> None:
        self._where = where
        self._bookmark = _Bookmark()
        self._seen: set[int] = set()
        self._waiting: dict[str, Charge] = {}

    def read(self, folders: Folders) -> list[Charge]:
        until_steady(folders, lambda: self._read_on(folders))
        by_id: dict[str, list[Charge]] = {}
        for charge in self._waiting.values():
            by_id.setdefault(charge.id, []).append(charge)
        tokens = until_steady(folders, lambda: Journals(folders)).partials if by_id else set()
        matches = [match(folders, charges, tokens) for charges in by_id.values()]
        self._waiting = {c.partial: c for found in matches for c in found.pending}
        stored = []
        for charge in filter(None, (found.stored for found in matches)):
            report = hash((charge.id, charge.sha256))
            if report not in self._seen:
                self._seen.add(report)
                stored.append(charge)
        return sorted(stored, key=lambda charge: charge.time_us)

    def _read_on(self, folders: Folders) -> None:
        journals = Journals(folders)
        if not self._bookmark.holds_for(folders, journals):
            self._bookmark = _Bookmark()
        for charge in filter(self._where, self._bookmark.new_charges(folders, journals)):
            if hash((charge.id, charge.sha256)) not in self._seen:
                self._waiting[charge.partial] = charge
        # A follower lives long, and each release is of use to it only once.
        releases = self._bookmark.accounts.releases
        while releases:
            self._waiting.pop(releases.popitem()[0], None)
