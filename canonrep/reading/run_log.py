"""Reads as much of a run's rows and reports as a history needs, rank by rank."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

from canonrep.formats.envelope import RawReport
from canonrep.formats.metric_columns import REPORT_KINDS, RankLog, Wanted, read_rank
from canonrep.reading.attempts import id_of
from canonrep.reading.filters import Filter
from canonrep.reading.history import History, Stage, history_from, judge_stages
from canonrep.reading.metric_names import is_the_loss, is_training_loss
from canonrep.reading.reader import Reader, by_ids
from canonrep.reading.report_index import ListedReport
from canonrep.store import Segment, Streams

_Writer = tuple[int, int]  # The merged number of an attempt, and a rank.
# Each writer's reports, with a list for each spool.
_Listing = defaultdict[tuple[int | None, int], list[list[ListedReport]]]


def read_history(
    reader: Reader,
    run: str,
    names: Collection[str] = (),
    *,
    rank: int | None = None,
    attempt: int | None = None,
    times: bool = True,
) -> History:
    """Return the history of the run with this key: of `names` at least, or else of every metric.

    Without `rank`, each metric comes from the lowest rank that logs it in an attempt. With
    `attempt`, the history is that attempt's own, and nothing later abandons any of it. Without
    `times`, curves have none, which saves most of the memory.
    """
    return RunLog(reader, run, Wanted(names, times=times), attempt).history(rank)


class RunLog:
    """Reads a run's ranks as they are needed, and makes histories of them.

    With `summaries`, a segment that has one is not read, and the curves have gaps.
    """

    def __init__(
        self,
        reader: Reader,
        run: str,
        wanted: Wanted,
        attempt: int | None = None,
        *,
        summaries: bool = False,
    ) -> None:
        self._reader = reader
        self._run = run
        self._wanted = wanted
        self._summaries = summaries
        self._reports = _Reports(reader, run)
        self._segments = reader.segments_by_writer(run)
        self._ranks: defaultdict[int, list[int]] = defaultdict(list)  # By attempt.
        for number, rank in sorted({*self._reports.writers, *self._segments}):
            if attempt in (None, number):
                self._ranks[number].append(rank)
        self._kept: dict[tuple[int, int], list[RankLog]] = {}

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for ranks in self._ranks.values() for rank in ranks})

    def history(self, rank: int | None = None, *, until_the_loss: bool = False) -> History:
        """`until_the_loss` passes over the ranks above the first that logs the loss itself."""
        stages = self._stages
        logs = [log for n in self._ranks for log in self._logs_of(n, rank, until_the_loss)]
        return history_from(logs, stages, self._wanted)

    def segments_of(self, log: RankLog) -> list[tuple[Streams, Segment]]:
        return self._segments[log.attempt, log.rank]

    @cached_property
    def _stages(self) -> dict[tuple[int, int], Stage]:
        """Judge the stages by the lowest ranks, up to the first that logs a training loss."""
        if len(self._ranks) == 1:
            [(attempt, ranks)] = self._ranks.items()
            for rank in ranks:
                logs = self._kept[attempt, rank] = self._read(attempt, rank, self._wanted)
                if logs:
                    break
            if len(logs) <= 1:  # A lone stage has none before it, so no metric need be counted.
                return judge_stages(logs, is_alone=True)
        logs = []
        for attempt, ranks in self._ranks.items():
            for rank in ranks:
                whole = Wanted(times=self._wanted.times)
                self._kept[attempt, rank] = found = self._read(attempt, rank, whole)
                logs += found
                if any(is_training_loss(name) for log in found for name in log.columns):
                    break
        return judge_stages(logs)

    def _logs_of(self, attempt: int, only: int | None, until_the_loss: bool) -> Iterator[RankLog]:
        """Yield the attempt's logs, lowest rank first, without what a lower rank has logged."""
        names, taken = self._wanted.names, set[str]()
        wanted = self._wanted.without(taken)
        for rank in self._ranks[attempt]:
            if only not in (None, rank) or (names and names <= taken):
                continue
            if (logs := self._kept.get((attempt, rank))) is None:
                logs = self._read(attempt, rank, wanted)
            yield from logs
            taken.update(*(log.columns for log in logs))
            if until_the_loss and any(map(is_the_loss, taken)):
                return

    def _read(self, attempt: int, rank: int, wanted: Wanted) -> list[RankLog]:
        segments = self._segments.get((attempt, rank), [])
        batches = self._reader.lines_in_order(segments, or_summaries=self._summaries)
        return read_rank(attempt, rank, self._reports.of((attempt, rank)), batches, wanted)


class _Reports:
    """A run's reports that hold metrics, listed and opened when their writer's turn comes."""

    def __init__(self, reader: Reader, run: str) -> None:
        self._reader = reader
        self._wanted = Filter(runs=[run], kinds=REPORT_KINDS)
        self._opened: defaultdict[_Writer, list[RawReport]] = defaultdict(list)
        found = {each for of in reader.indexes for each in of.writers(id_of(run), REPORT_KINDS)}
        self._unopened = {(attempt, rank) for attempt, rank in found if attempt is not None}
        if len(self._unopened) < len(found) or reader.is_merged(run):
            self._unopened.clear()  # Only the reports themselves tell whose they are.
            for stored in reader.reports(self._wanted):
                if stored.envelope and (place_of := reader.place_of(stored)):
                    self._opened[place_of[1], stored.envelope.rank].append(stored.envelope)

    @property
    def writers(self) -> list[_Writer]:
        return [*self._opened, *self._unopened]

    def of(self, writer: _Writer) -> list[RawReport]:
        if writer not in self._unopened:
            return self._opened.get(writer, [])
        # Most histories need only rank 0, which has a small share of a large job's reports.
        is_enough = writer[1] == 0 and "_of_all_ranks" not in vars(self)
        listing = self._of_rank_0 if is_enough else self._of_all_ranks
        found = self._reader.open_by_time(listing[writer], self._wanted)
        return [stored.envelope for stored in found if stored.envelope]

    @cached_property
    def _of_rank_0(self) -> _Listing:
        return self._list([range(1)])

    @cached_property
    def _of_all_ranks(self) -> _Listing:
        return self._list([])

    def _list(self, ranks: list[range]) -> _Listing:
        indexes, wanted = self._reader.indexes, replace(by_ids(self._wanted), ranks=ranks)
        listing: _Listing = defaultdict(lambda: [[] for _ in indexes])
        for place, index in enumerate(indexes):
            for listed in index.candidates(wanted):
                listing[listed.attempt, listed.rank][place].append(listed)
        return listing
