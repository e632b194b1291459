"""What one spool's journals say of its reports, so that only those that are wanted get opened.

A pass over the journals of a million reports takes seconds, and keeping them all takes hundreds
of MB. So the first pass keeps only the notable reports, and a filter that needs others gets a pass
of its own. Only a reader that asks again and again, as `runs` does, makes the index keep them all.
"""

import errno
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import groupby, starmap
from operator import attrgetter

from msgspec import Struct

from canonrep.errors import SpoolError
from canonrep.formats.envelope import envelope_of
from canonrep.formats.labels import is_labelled_document, labels_of, parse_owner
from canonrep.formats.payloads import PAYLOADS, Log
from canonrep.reading.filters import Filter
from canonrep.reading.reports import UNKNOWN_LIMIT, Damage, Stored, from_bytes, has_labels
from canonrep.store import ByLabels, Charge, Inventory, Spool, store_of

# A run has few reports of these kinds, and they tell its story.
_NOTABLE_KINDS = frozenset({*PAYLOADS, "checkpoint", "config"} - {Log.KIND})
_MOST_FILTERED_PASSES = 2
# So few reports are all kept at the second pass.
_FEW_REPORTS = 50_000


class ListedReport(Struct, gc=False):
    """A report that has not been opened. What the journal does not say is None.

    `charge` is None for a file that the journals lack. `run` is a Reporter's: the label `run` of a
    document from `persist` makes no run.
    """

    id: str
    time_us: int
    charge: Charge | None
    run: str | None = None
    rank: int = 0
    kind: str | None = None
    step: int | None = None

    @classmethod
    def of(cls, charge: Charge) -> "ListedReport":
        run, rank = parse_owner(charge.owner) or (None, 0)
        kind, _, step = labels_of(charge)
        return cls(charge.id, charge.time_us, charge, run, rank, kind, step)

    @property
    def is_labelled_document(self) -> bool:
        return self.charge is not None and is_labelled_document(self.charge)

    @property
    def attempt(self) -> int | None:
        return _whole_or_none(((self.charge and self.charge.labels) or {}).get("attempt"))

    def may_pass(self, wanted: Filter) -> bool:
        if self.run is None:
            return not (self.is_labelled_document and wanted.needs_envelope)
        return wanted.passes_writer(self.run, self.rank) and (
            self.kind is None or wanted.passes_labels(self.kind, self.step)
        )


_ByRun = dict[str, list[ListedReport]]


class ReportIndex:
    def __init__(self, spool: Spool, on_damage: Callable[[Damage], object]) -> None:
        self.spool = spool
        self._store = store_of(spool)
        self._on_damage = on_damage
        self._filtered_passes = 0
        # The owner, attempt and kind of the reports that `notable` passed over.
        self._passed_over: set[tuple[str, str | int | None, str | int]] = set()
        self._count: int | None = None
        self._placed: dict[str, ListedReport] = {}

    @cached_property
    def notable(self) -> Inventory:
        """The reports of a notable kind, with marks or without labels; each attempt's totals."""

        def is_notable(charge: Charge) -> bool:
            if not (found := _is_notable(charge)) and charge.owner and charge.labels:
                labels = charge.labels
                self._passed_over.add((charge.owner, labels.get("attempt"), labels["kind"]))
            return found

        return self._inventory(ByLabels(is_notable), latest=1)

    @cached_property
    def all(self) -> list[ListedReport]:
        if "notable" in vars(self) and len(self.notable.reports) == self.notable.stored.reports:
            return _listing(self.notable)
        return _listing(self._inventory(None))

    def notable_of(self, run: str) -> list[ListedReport]:
        return self._notable_by_run.get(run, [])

    def writers(self, run: str, kinds: Collection[str]) -> set[tuple[int | None, int]]:
        """Return the attempt and rank of a run's reports of these kinds, without listing them all.

        The attempt is None if the journal does not tell it. A writer may have none of them left.
        """
        notable = (each for each in self.notable_of(run) if each.kind in (None, *kinds))
        found = {(each.attempt, each.rank) for each in notable}
        others = self._others_by_run.get(run, ())
        return found | {(attempt, rank) for attempt, rank, kind in others if kind in kinds}

    def count(self) -> int:
        if self._count is None:
            return self.notable.stored.reports + len(self.notable.unknown)
        return self._count

    def run_ids(self) -> Collection[str]:
        return self._run_ids

    def starting_with(self, starts: Collection[str]) -> list[ListedReport]:
        """Return the reports whose ids start with any of these."""
        wanted, lengths = frozenset(starts), {len(start) for start in starts}

        def matches(id: str) -> bool:
            return any(id[:length] in wanted for length in lengths)

        if "all" in vars(self):
            return [listed for listed in self.all if matches(listed.id)]
        found = _listing(self._inventory(lambda charge: matches(charge.id)))
        return [listed for listed in found if matches(listed.id)]

    def candidates(self, wanted: Filter) -> list[ListedReport]:
        """Return the reports that may pass by their envelopes, oldest first."""
        if not wanted.needs_envelope:
            return self.all
        by_run = self._holding(wanted)
        runs = dict.fromkeys(wanted.runs or by_run)
        found = (each for run in runs for each in by_run.get(run, ()) if each.may_pass(wanted))
        return sorted(found, key=attrgetter("time_us"))

    def candidates_or_labelled(self, wanted: Filter) -> list[ListedReport]:
        """Return `candidates`, and also the documents whose labels pass."""
        if not wanted.needs_envelope:
            return self.all
        may_have_the_envelope = charge_test(wanted)

        def may_pass(charge: Charge) -> bool:
            if is_labelled_document(charge):
                return has_labels(wanted, *labels_of(charge))
            return may_have_the_envelope(charge)

        listing = _listing(self._inventory(_where(may_pass, wanted)))
        found = [each for of_run in self._by_run(listing).values() for each in of_run]
        found = [each for each in found if each.may_pass(wanted)]
        found += [each for each in listing if each.is_labelled_document]
        return sorted(found, key=attrgetter("time_us"))

    def read(self, reports: Iterable[ListedReport]) -> Iterator[Stored | None]:
        """Yield one result for each. None is for a report that is damaged or has been pruned."""
        for found in self.read_or_damage(reports):
            if isinstance(found, Damage):
                self._on_damage(found)
                yield None
            else:
                yield found

    def read_or_damage(self, reports: Iterable[ListedReport]) -> Iterator[Stored | Damage | None]:
        for is_known, group in groupby(reports, key=lambda listed: listed.charge is not None):
            if is_known:
                charges = (listed.charge for listed in group if listed.charge)
                yield from starmap(self._checked, self._store.read_many(charges))
            else:
                yield from (self._read_unknown(listed.id) for listed in group)

    def _inventory(self, where: Callable[[Charge], bool] | None, latest: int = 0) -> Inventory:
        inventory = self._store.inventory(where, "attempt", latest)
        self._count = inventory.stored.reports + len(inventory.unknown)
        if inventory.damaged_lines:
            message = f"{self.spool.path} has a damaged journal; run `canonrep verify` on it"
            self._on_damage(Damage(None, self.spool.path, message))
        return inventory

    def _holding(self, wanted: Filter) -> _ByRun:
        """Return the cheapest listing that has every report that may pass."""
        if "all" not in vars(self) and self._wants_only_notable(wanted):
            return self._notable_by_run
        is_small = self._count is not None and self._count <= _FEW_REPORTS
        if "all" in vars(self) or is_small or self._filtered_passes == _MOST_FILTERED_PASSES:
            return self._all_by_run
        self._filtered_passes += 1
        inventory = self._inventory(_where(charge_test(wanted), wanted))
        return self._by_run(_listing(inventory))

    def _wants_only_notable(self, wanted: Filter) -> bool:
        """Tell whether only notable reports can pass, as far as that is known without a pass."""
        if _NOTABLE_KINDS.issuperset(wanted.kinds):
            return bool(wanted.kinds)  # To name no kind is to want them all.
        if "notable" not in vars(self):
            return False
        by_run = self._others_by_run
        others = (other for run in wanted.runs or by_run for other in by_run.get(run, ()))
        return not any(kind in wanted.kinds for _, _, kind in others)

    @cached_property
    def _others_by_run(self) -> dict[str, list[tuple[int | None, int, str | int]]]:
        """The attempts, ranks and kinds of the reports that are not notable."""
        _ = self.notable  # That pass notes them.
        by_run = defaultdict(list)
        for owner, attempt, kind in self._passed_over:
            if writer := parse_owner(owner):
                by_run[writer[0]].append((_whole_or_none(attempt), writer[1], kind))
        return dict(by_run)

    @cached_property
    def _notable_by_run(self) -> _ByRun:
        return self._by_run(_listing(self.notable))

    @cached_property
    def _all_by_run(self) -> _ByRun:
        return self._by_run(self.all)

    @cached_property
    def _run_ids(self) -> set[str]:
        writers = (parse_owner(owner) for owner, _ in self.notable.groups)
        return {writer[0] for writer in writers if writer} | self._notable_by_run.keys()

    def _by_run(self, listing: list[ListedReport]) -> _ByRun:
        listing = [each for each in listing if not each.is_labelled_document]
        # A report that came in through `put` or by hand has no owner, but may have an envelope.
        unread = [each for each in listing if each.run is None and each.id not in self._placed]
        for listed, stored in zip(unread, self.read(unread), strict=True):
            if stored and (report := stored.envelope):
                listed.run, listed.rank, listed.time_us = report.run, report.rank, stored.time_us
                listed.kind, listed.step = report.kind, report.step
            self._placed[listed.id] = listed
        by_run = defaultdict(list)
        for listed in listing:
            placed = self._placed[listed.id] if listed.run is None else listed
            if placed.run is not None:
                by_run[placed.run].append(placed)
        return dict(by_run)

    def _checked(self, charge: Charge, data: bytes | SpoolError) -> Stored | Damage | None:
        if isinstance(data, SpoolError):
            return self._damage(charge.id, data, charge.owner)
        file = charge.id, self.spool.path, charge.sha256, charge.profile, charge.time_us, data
        if is_labelled_document(charge):
            return Stored(*file, None, labels_of(charge))
        try:
            return Stored(*file, envelope_of(data))
        except ValueError as error:
            return self._damage(charge.id, error, charge.owner)

    def _read_unknown(self, id: str) -> Stored | Damage | None:
        try:
            data = self._store.read_unknown(id, UNKNOWN_LIMIT)
            modified_us = self._store.path_of(id).lstat().st_mtime_ns // 1000
            return from_bytes(id, self.spool.path, data, modified_us)
        except (OSError, ValueError) as error:
            return self._damage(id, error)

    def _damage(self, id: str, error: Exception, owner: str = "") -> Damage | None:
        if getattr(error, "errno", None) == errno.ENOENT:
            return None
        path = self._store.path_of(id)
        message = str(error) if str(path) in str(error) else f"{path}: {error}"
        return Damage(id, path, message, writer[0] if (writer := parse_owner(owner)) else None)


def charge_test(wanted: Filter) -> Callable[[Charge], bool]:
    """Return `ListedReport.may_pass` for charges. It is quick to turn down another run's."""

    def may_pass(charge: Charge) -> bool:
        if (writer := parse_owner(charge.owner)) and not wanted.passes_writer(*writer):
            return False
        return ListedReport.of(charge).may_pass(wanted)

    return may_pass


def _whole_or_none(label: object) -> int | None:
    return label if isinstance(label, int) else None


def _where(test: Callable[[Charge], bool], wanted: Filter) -> Callable[[Charge], bool]:
    return test if wanted.steps else ByLabels(test)


def _is_notable(charge: Charge) -> bool:
    labels = charge.labels
    if is_labelled_document(charge):
        return False
    if not labels or "marks" in labels or parse_owner(charge.owner) is None:
        return True
    return "kind" not in labels or labels["kind"] in _NOTABLE_KINDS


def _listing(inventory: Inventory) -> list[ListedReport]:
    unknown = (ListedReport(id, 0, None) for id in inventory.unknown)
    return [*map(ListedReport.of, inventory.reports), *unknown]
