"""Omissions and the state of runs, from spools and from the snapshots that were synced into them.

Each original spool speaks once: by itself if it is at hand, else by its newest snapshots.
"""

import errno
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from canonrep.errors import SpoolError
from canonrep.formats.manifests import Manifest
from canonrep.formats.snapshots import OMISSIONS, Series, Snapshot, load, run_of_part
from canonrep.reading.reports import Damage
from canonrep.runs import (
    CopiedRun,
    EndedRun,
    LiveRun,
    RunState,
    list_kept,
    parse_owner,
    read_kept,
    removals,
    run_trees,
    runs_folder,
)
from canonrep.store import Spool, Tally, Tree, store_of

_Removed = dict[str, removals.Removal]


@dataclass(frozen=True)
class SpoolState:
    """What one original spool knows besides its reports.

    Omissions are by owner and reason. `holders` are the paths of the spools that it was read from.
    """

    identity: str
    is_live: bool
    omissions: Mapping[tuple[str, str], Tally]
    runs: Mapping[str, RunState]
    holders: set[str]

    def read_ahead(self) -> None:
        """Prepare for questions about every run."""
        if isinstance(self.runs, _RunsOfSpool):
            self.runs.read_ahead()


class _RunAtOneLook(LiveRun):
    """Reads a run's attempts, manifests and list of ranks once: a reader asks for them often."""

    def __init__(self, spool: Spool, run: str, on_damage: Callable[[Damage], object]) -> None:
        super().__init__(spool, run)
        self._path = spool.path
        self._on_damage = on_damage
        self._attempts: list[int] = []
        self._manifests: dict[int, Manifest] = {}
        self._names: dict[int, list[str]] = {}

    def attempts(self) -> list[int]:
        if not self._attempts:  # A run that is just opening has a folder and no manifest yet.
            try:
                self._attempts = super().attempts()
            except SpoolError as error:
                self._on_damage(damage_to_run(self.run, self._path, error))
        return self._attempts

    def manifest(self, attempt: int) -> Manifest:
        if attempt not in self._manifests:
            self._manifests[attempt] = super().manifest(attempt)
        return self._manifests[attempt]

    def _names_in(self, attempt: int) -> Iterable[str]:
        if not self._names.get(attempt):
            self._names[attempt] = [*super()._names_in(attempt)]
        return self._names[attempt]


class _RunsOfSpool(Mapping[str, RunState]):
    """Makes a run's state when it is asked for, since a reader of one run needs no other."""

    def __init__(self, spool: Spool, on_damage: Callable[[Damage], object]) -> None:
        self._spool = spool
        self._make = partial(_RunAtOneLook, spool, on_damage=on_damage)
        self._states: dict[str, RunState | None] = dict.fromkeys(runs_folder(spool).names())

    def read_ahead(self) -> None:
        """Read the runs that have ended in one walk. The others are read as they are asked for."""
        with suppress(SpoolError):  # Reading a run by itself names the trouble.
            for run, tree in run_trees(self._spool):
                if self._states.get(run, True) is None and isinstance(tree, Tree):
                    self._states[run] = EndedRun.of(run, tree)

    def __getitem__(self, run: str) -> RunState:
        state = self._states[run] = self._states[run] or self._make(run)
        return state

    def __iter__(self) -> Iterator[str]:
        return iter(self._states)

    def __len__(self) -> int:
        return len(self._states)


def read_spool_states(
    spools: Iterable[Spool], on_damage: Callable[[Damage], object]
) -> list[SpoolState]:
    removed = {spool: _removed_from(spool, on_damage) for spool in spools}
    live = []
    at_hand: dict[str, _Removed] = {}
    for spool in removed:
        identity, omissions = store_of(spool).omissions()
        runs = _RunsOfSpool(spool, on_damage)
        # A copy by hand has its original's identity and omissions, and may have gone on since.
        omissions = {} if identity in at_hand else omissions
        omissions = removals.omissions_since(omissions, removed[spool])
        live.append(SpoolState(identity, True, omissions, runs, {str(spool.path)}))
        at_hand.setdefault(identity, removed[spool])
    newest: dict[str, dict[str, Snapshot]] = {}
    synced_to: defaultdict[str, set[str]] = defaultdict(set)
    for spool in removed:
        for series, number in list_kept(spool).items():
            synced_to[series.spool].add(str(spool.path))
            is_needed = series.spool not in at_hand or _is_removed(series, at_hand[series.spool])
            if is_needed and (read := _read_newest(spool, series, number, on_damage)):
                parts = newest.setdefault(series.spool, {})
                parts[series.part] = max(read, parts.get(series.part, read), key=lambda s: s.number)
    gone = {run for each in removed.values() for run in each}
    states = [*live, *(s for item in sorted(newest.items()) for s in _assembled(*item, gone))]
    for state in states:
        state.holders.update(synced_to[state.identity])
    return states


def _removed_from(spool: Spool, on_damage: Callable[[Damage], object]) -> _Removed:
    try:
        return removals.read(spool)
    except SpoolError as error:
        on_damage(Damage(None, spool.path, str(error)))
        return {}


def _is_removed(series: Series, removed: _Removed) -> bool:
    """Tell whether the snapshots are of a run that their original spool no longer has."""
    run, removals_before = run_of_part(series.part) or ("", 0)
    return run in removed and removals_before < removed[run].count


def damage_to_run(run: str, path: Path, error: SpoolError) -> Damage:
    message = str(error) if run in str(error) else f"run {run}: {error}"
    return Damage(None, path, message, run)


def _read_newest(
    spool: Spool, series: Series, number: int, on_damage: Callable[[Damage], object]
) -> Snapshot | None:
    try:
        return load(read_kept(spool, series, number), series, number)
    except SpoolError as error:
        newer = list_kept(spool).get(series, 0) if error.errno == errno.ENOENT else 0
        if newer > number:
            return _read_newest(spool, series, newer, on_damage)
        name = f"status {series.spool}/{series.part} in {spool.path}"
        on_damage(Damage(None, spool.path, f"{name}: {error}"))
        return None


def _assembled(identity: str, parts: dict[str, Snapshot], gone: set[str]) -> list[SpoolState]:
    """Return the spool's state, and one more for each earlier run of a name that it used again.

    The omissions of a run that is `gone` from the spools at hand are left out.
    """
    of_runs = {found: each for part, each in parts.items() if (found := run_of_part(part))}
    runs: dict[str, RunState] = {}
    earlier = []
    for (run, _), snapshot in sorted(of_runs.items()):
        if run in runs:
            earlier.append(SpoolState(identity, False, {}, {run: runs[run]}, set()))
        runs[run] = CopiedRun(snapshot)
    left_out = gone - runs.keys()
    omissions = {
        (each.owner, each.reason): Tally(each.reports, each.bytes)
        for each in (parts[OMISSIONS].omissions if OMISSIONS in parts else [])
        if (parse_owner(each.owner) or [""])[0] not in left_out
    }
    return [SpoolState(identity, False, omissions, runs, set()), *earlier]
