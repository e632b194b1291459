"""Finds the last word of each rank in an attempt, from manifests and progress records alone."""

from typing import NamedTuple

from canonrep.errors import SpoolError
from canonrep.formats.manifests import Manifest
from canonrep.formats.progress import ProgressRecord
from canonrep.reading import Reader
from canonrep.runs import RunState


class Sighting(NamedTuple):
    """A rank's progress record, and whether its process lived when the spool was read."""

    progress: ProgressRecord
    state: RunState
    alive: bool

    @property
    def copied(self) -> bool:
        """Tell whether this is from a snapshot, so that `alive` is as old as that."""
        return self.state.taken_us is not None


class Part(NamedTuple):
    """One spool's share of an attempt."""

    state: RunState
    manifest: Manifest
    is_last: bool


class Attempts:
    """The attempts of one run that have a manifest in any of the spools."""

    def __init__(self, reader: Reader, run: str) -> None:
        self._reader = reader
        self._shares = reader.attempts_of(run).shares
        self.run = run
        self.numbers = [*self._shares]

    def parts(self, attempt: int) -> list[Part]:
        parts = []
        for share in self._shares.get(attempt, ()):
            try:
                manifest, damage = share.state.manifest_or_stand_in(share.number)
                parts.append(
                    Part(share.state, manifest, share.number == share.state.attempts()[-1])
                )
            except SpoolError as error:
                damage = error
            if damage:
                self.damaged(damage)
        return parts

    def sightings(self, parts: list[Part]) -> dict[int, Sighting]:
        found = []
        for state, manifest, is_last in parts:
            try:
                for rank in state.ranks(manifest.attempt):
                    # The lock first: a rank that ends meanwhile has its last word in its record.
                    alive = is_last and state.is_alive(rank)
                    if record := state.progress_of(manifest.attempt, rank):
                        found.append(Sighting(record, state, alive))
            except SpoolError as error:
                self.damaged(error)
        found.sort(key=lambda sighting: (sighting.progress.time, sighting.alive))
        return {sighting.progress.rank: sighting for sighting in found}

    def damaged(self, error: SpoolError) -> None:
        self._reader.damaged_run(self.run, error)
