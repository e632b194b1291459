"""Which runs share a name in several spools, and which attempts each of them has.

Each spool numbers a run's attempts by itself, so a fresh node calls a job's third launch its first.
Here they are merged as one spool would have them. Launches with another config, or that overlap in
time, are other runs. Those get the keys `resnet@1`, `resnet@2` and so on, oldest first; any other
run's key is its id.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from canonrep.errors import SpoolError
from canonrep.formats.envelope import RawReport, seconds_between, timestamp
from canonrep.formats.progress import ProgressRecord
from canonrep.runs import Relation, RunState, StoredLaunch, relation
from canonrep.store import Segment


class Origin(NamedTuple):
    """One original spool's state of a run, and the paths of the spools at hand that have it."""

    identity: str
    state: RunState
    holders: Collection[str]


class Share:
    """One original spool's share of an attempt. `number` is the one that it stored."""

    def __init__(self, origin: Origin, number: int) -> None:
        self.origin = origin
        self.state = origin.state
        self.number = number

    @cached_property
    def launch(self) -> StoredLaunch:
        return self.state.launch(self.number)

    @cached_property
    def records(self) -> dict[int, ProgressRecord]:
        return {record.rank: record for record in self.state.progress(self.number)}


class RunAttempts(NamedTuple):
    """`shares` has the attempts that left a manifest, by their merged numbers, in order."""

    key: str
    shares: dict[int, list[Share]]


_Place = tuple[str, int]  # A run's key, and the merged number of an attempt.
_Launch = list[Share]


def id_of(key: str) -> str:
    id, _, number = key.rpartition("@")
    return id if id and number.isdecimal() else key


class Namesakes:
    """The runs that are stored under one id. There is at least one."""

    def __init__(
        self, id: str, origins: list[Origin], on_error: Callable[[SpoolError], object]
    ) -> None:
        of_each = [[Share(origin, n) for n in origin.state.attempts()] for origin in origins]
        of_each = [shares for shares in of_each if shares]
        self.is_merged = len(of_each) > 1
        if self.is_merged:
            of_each = [[each for each in shares if _reads(each, on_error)] for shares in of_each]
            runs = _runs(_launches([shares for shares in of_each if shares]))
        else:
            runs = [[[share] for share in shares] for shares in of_each]
        keys = [f"{id}@{number}" for number in range(1, len(runs) + 1)] if runs[1:] else [id]
        self.runs = [
            RunAttempts(key, _numbered(run)) for key, run in zip(keys, runs or [[]], strict=True)
        ]
        self._places: defaultdict[int, dict[Share, _Place]] = defaultdict(dict)
        for run in self.runs if self.is_merged else ():
            for number, shares in run.shares.items():
                for share in shares:
                    self._places[share.number][share] = run.key, number

    def place_of_report(self, report: RawReport, spool: str) -> _Place | None:
        """Return None if it fits several attempts."""
        return self._place(
            report.attempt,
            report.rank,
            report.time,
            lambda share: spool in share.origin.holders,
            lambda share: _has(share.records, report.rank, host=report.host),
            lambda share: _has(share.records, report.rank, pid=report.pid),
            lambda share: report.id.endswith(share.origin.identity[:5]),
        )

    def place_of_segment(self, segment: Segment, spools: Collection[str]) -> _Place | None:
        """`spools` are the paths of those that have a copy. Return None if it fits several."""
        return self._place(
            segment.attempt,
            segment.rank,
            timestamp(segment.began_us) if self.is_merged else "",
            lambda share: segment.may_be_from(share.origin.identity),
            lambda share: all(spool in share.origin.holders for spool in spools),
        )

    def _place(
        self, attempt: int, rank: int, time: str, *signs: Callable[[Share], bool]
    ) -> _Place | None:
        """Narrow the shares with this stored number down by each sign that any of them shows."""
        if not (places := self._places.get(attempt)):
            return self.runs[0].key, attempt
        shares = [*places]
        for sign in (
            lambda share: rank in share.launch.ranks,
            *signs,
            lambda share: share.launch.began <= time,
        ):
            if len(shares) == 1:
                break
            shares = [*filter(sign, shares)] or shares
        # A snapshot can be older than what was synced beside it, so none need be known to live.
        living = [share for share in shares if time <= share.launch.last_seen]
        fits = {places[share] for share in living or [max(shares, key=_began)]}
        return fits.pop() if len(fits) == 1 else None


def _reads(share: Share, on_error: Callable[[SpoolError], object]) -> bool:
    try:
        return bool(share.launch)
    except SpoolError as error:
        on_error(error)
        return False


def _launches(of_each: list[list[Share]]) -> list[_Launch]:
    """Join the spools' shares of one launch. The spool that saw the most launches leads."""
    launches: list[_Launch] = []
    for shares in sorted(of_each, key=len, reverse=True):
        pairs = [
            (_distance(share, launch[0]), index, place)
            for index, share in enumerate(shares)
            for place, launch in enumerate(launches)
            if _is_share_of(share, launch)
        ]
        joined: dict[int, int] = {}
        for _, index, place in sorted(pairs):
            if index not in joined and place not in joined.values():
                joined[index] = place
        for index, share in enumerate(shares):
            if index in joined:
                launches[joined[index]].append(share)
            else:
                launches.append([share])
    return launches


def _is_share_of(share: Share, launch: _Launch) -> bool:
    ours = share.launch
    return relation(launch[0].launch, ours) is Relation.SAME_LAUNCH and all(
        ours.ranks.isdisjoint(each.launch.ranks) or ours.manifest == each.launch.manifest
        for each in launch
    )


def _distance(share: Share, other: Share) -> tuple[bool, float]:
    """Spools that saw as many launches number them alike, whatever their hosts' clocks say."""
    numbers = [(each.number, each.state.attempts()[-1]) for each in (share, other)]
    return numbers[0] != numbers[1], abs(seconds_between(_began(share), _began(other), math.inf))


def _runs(launches: list[_Launch]) -> list[list[_Launch]]:
    """Put the launches in order, and part those that cannot be one run."""
    runs: list[list[_Launch]] = []
    for chain in _chains(launches):
        merged = {place: _in_order([*run, *chain]) for place, run in enumerate(runs)}
        fitting = [place for place, run in merged.items() if _is_one_run(run, chain)]
        if len(fitting) == 1:  # With several, nothing tells which of them it continues.
            runs[fitting[0]] = merged[fitting[0]]
        else:
            runs.append(chain)
    return runs


def _chains(launches: list[_Launch]) -> list[list[_Launch]]:
    """Group the launches that have a spool in common, since that spool took them for one run."""
    chains: list[tuple[set[RunState], list[_Launch]]] = []
    for launch in launches:
        states, chain = {share.state for share in launch}, [launch]
        for other in [other for other in chains if not states.isdisjoint(other[0])]:
            chains.remove(other)
            states, chain = states | other[0], other[1] + chain
        chains.append((states, chain))
    return sorted((_in_order(chain) for _, chain in chains), key=lambda chain: _began(chain[0][0]))


def _in_order(launches: list[_Launch]) -> list[_Launch]:
    """Sort by time, but keep each spool's own order, which holds when a clock was set back."""
    times: dict[Share, str] = {}
    latest: dict[RunState, str] = {}
    for share in sorted((each for launch in launches for each in launch), key=lambda s: s.number):
        times[share] = latest[share.state] = max(_began(share), latest.get(share.state, ""))
    return sorted(launches, key=lambda launch: (times[launch[0]], launch[0].number))


def _is_one_run(launches: list[_Launch], added: list[_Launch]) -> bool:
    return all(
        relation(earlier[0].launch, later[0].launch) is Relation.NEXT_ATTEMPT
        for earlier, later in pairwise(launches)
        if (earlier in added) != (later in added)
    )


def _numbered(launches: list[_Launch]) -> dict[int, list[Share]]:
    numbered, number = {}, 0
    for launch in launches:
        number = max(number + 1, *(share.number for share in launch))
        numbered[number] = launch
    return numbered


def _began(share: Share) -> str:
    return share.launch.began


def _has(records: Mapping[int, ProgressRecord], rank: int, **fields: object) -> bool:
    return all(getattr(records.get(rank), name, None) == value for name, value in fields.items())
