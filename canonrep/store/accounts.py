"""What the ledger's records add up to. No I/O.

`held` is the sum of the live charges, and `kept` that of the charges released without a refund.
`spent` is their sum. Each line that changes it states the result, so that a lost line cannot
lower it.
"""

import os
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from canonrep.store.budget import Budget, Excess, Tally, excess
from canonrep.store.records import (
    BudgetChange,
    Charge,
    Checkpoint,
    Omission,
    Record,
    Release,
    Totals,
)

_NOTHING = Tally()
# Below the length of any charge's line.
_SHORTEST_CHARGE = 128
ANY_NUMBER = 2**40


class Accounts:
    def __init__(self) -> None:
        self.budget: Budget | None = None
        self.charges: dict[str, Charge] = {}
        self.omissions: dict[tuple[str, str], Tally] = {}
        self.spent: Totals = (0, 0)
        self.kept = _NOTHING
        self.damaged = 0
        # How many charges may be lost that `spent` does not include.
        self.doubt = 0
        self.checkpointed = False
        self._held = [0, 0]
        self._owned: dict[str, list[int]] = {}

    @property
    def cumulative(self) -> bool:
        return self.budget is not None and self.budget.cumulative

    @property
    def held(self) -> Tally:
        return Tally(*self._held)

    @property
    def used(self) -> Tally:
        """What counts against the budget."""
        return Tally(*(self.spent if self.cumulative else self._held))

    def owned(self, owner: str) -> Tally:
        return Tally(*self._owned.get(owner, ()))

    def excess(self, priority: str, size: int, owner: str, quota: Budget | None) -> Excess | None:
        budget = self.budget
        if budget is not None and (found := excess("budget", budget, self.used, priority, size)):
            return found
        return None if quota is None else excess("quota", quota, self.owned(owner), priority, size)

    def apply(self, record: Record) -> None:
        if type(record) is Charge:
            if record.id in self.charges:
                self._count(self.charges[record.id], -1)
            self.charges[record.id] = record
            self._count(record, 1)
            if record.spent is not None:
                self.spent, self.doubt = record.spent, 0
        elif type(record) is Omission:
            key = record.owner, record.reason
            before = self.omissions.get(key, _NOTHING)
            self.omissions[key] = before.plus(record.reports, record.bytes)
        elif type(record) is Release:
            if charge := self.charges.pop(record.id, None):
                self._count(charge, -1)
                if not record.refund:
                    self.kept = self.kept.plus(1, charge.size)
            self.spent, self.doubt = record.spent, 0
        elif type(record) is BudgetChange:
            self.budget = record.budget
        elif type(record) is Checkpoint:
            self.spent, self.kept, self.doubt = record.spent, Tally(*record.kept), record.doubt
            if not self.checkpointed:
                self.damaged += record.damaged
            self.checkpointed = True

    def note_damage(self, length: int) -> None:
        self.damaged += 1
        self.doubt += length // _SHORTEST_CHARGE + 1

    def note_loss(self) -> None:
        self.damaged += 1
        self.doubt = ANY_NUMBER

    def _count(self, charge: Charge, sign: int) -> None:
        owned = self._owned.get(charge.owner)
        if owned is None:
            owned = self._owned[charge.owner] = [0, 0]
        size = sign * charge.size
        owned[0] += sign
        owned[1] += size
        self._held[0] += sign
        self._held[1] += size

    def spent_after(self, size: int) -> Totals:
        return self.spent[0] + 1, self.spent[1] + size

    def releases(self, charges: Iterable[Charge]) -> list[Release]:
        """Return the records that free these ids and, unless it is cumulative, their budget."""
        refund = not self.cumulative
        reports, size = self.spent
        records = []
        for charge in charges:
            if refund:
                reports, size = reports - 1, size - charge.size
            records.append(Release(charge.id, refund, (reports, size)))
        return records

    def restated(self) -> Iterator[Record]:
        """Yield the fewest records that add up to these accounts, to start a generation with."""
        kept = self.kept.reports, self.kept.bytes
        checkpoint = Checkpoint(os.urandom(8).hex(), self.spent, kept, self.damaged, self.doubt)
        yield checkpoint
        if self.budget is not None:
            yield BudgetChange(self.budget)
        for (owner, reason), tally in self.omissions.items():
            yield Omission(reason, tally.reports, tally.bytes, owner)
        for charge in self.charges.values():
            yield replace(charge, spent=None)
        yield checkpoint
