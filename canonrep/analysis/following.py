"""Follows spools while they are written, by looking at them again and again.

Looking works on every filesystem. A notification does not come for what another host writes.
"""

import heapq
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import groupby, islice
from operator import attrgetter

from canonrep.analysis.run_facts import RunFacts
from canonrep.formats.envelope import Report
from canonrep.formats.rows import Row
from canonrep.reading import Filter, ListedReport, Reader, RowBatch, by_ids, charge_test
from canonrep.runs import run_id
from canonrep.store import Charge, Cursor, Segment, Streams, store_of

_PAUSE_SECONDS = 0.2
# After a look that took long, as in a large spool, the pause is this many times as long.
_PAUSE_FACTOR = 4
_BATCHES_AT_ONCE = 4
# Reading backwards, each look reaches this many times as far.
_REACH_FACTOR = 16
_by_time = attrgetter("time")

_Segments = list[tuple[Streams, Segment]]


class Follower:
    """Remembers what it has given, so that each report and row comes once."""

    def __init__(
        self,
        reader: Reader,
        wanted: Filter,
        is_shown: Callable[[Report | Row], bool] = lambda _: True,
    ) -> None:
        self._reader = reader
        self._wanted = wanted
        self._of_any_run = replace(wanted, runs=())  # For rows, whose segments are chosen by run.
        self._is_shown = is_shown
        may_pass = charge_test(by_ids(wanted))
        self._tails = [store_of(spool).follow(may_pass) for spool in reader.spools]
        self._seen: set[tuple[str, str]] = set()
        self._cursors: defaultdict[Segment, Cursor] = defaultdict(Cursor)

    def skip_to_last(self, count: int) -> list[Report | Row]:
        """Pass over all that is stored now, and return the last `count` that were wanted."""
        last: list[Report | Row] = [*islice(self._new_reports(newest_first=True), count)]
        last.reverse()
        for segments in self._segments_by_writer():
            since = last[0].time if last and len(last) == count else ""
            last = [*heapq.merge(last, self._last_rows(segments, count, since), key=_by_time)]
            del last[: max(len(last) - count, 0)]
        return last

    def follow(self) -> Iterator[Report | Row]:
        """Yield what is new, oldest first. Stop once the runs that are wanted have all ended."""
        while True:
            began = time.monotonic()
            # Asked first, so that the look below has the last words of a run that has ended.
            has_ended = self._has_ended()
            news = self._look()
            pause = max(_PAUSE_SECONDS, _PAUSE_FACTOR * (time.monotonic() - began))
            yield from news
            if has_ended:
                return
            time.sleep(pause)

    def _segments_by_writer(self) -> Iterator[_Segments]:
        segments = self._reader.segments(self._wanted)
        writers = groupby(segments, lambda found: (found[1].run, found[1].attempt, found[1].rank))
        return ([*of_writer] for _, of_writer in writers)

    def _has_ended(self) -> bool:
        reader = self._reader.fresh()
        return bool(self._wanted.runs) and all(
            # A run counts as failed while one rank has failed, or none has joined yet.
            not reader.is_alive(run) and _is_over(RunFacts(reader, run))
            for run in self._wanted.runs
        )

    def _look(self) -> Iterator[Report | Row]:
        # A new attempt can begin at any time, and only a fresh reader knows whose it is.
        reader = self._reader = self._reader.fresh()
        reports = self._new_reports()
        rows = [
            self._rows(self._new_batches(streams, segment))
            for streams, segment in reader.segments(self._wanted)
            if segment.size != self._cursors[segment].offset
        ]
        return heapq.merge(reports, *rows, key=_by_time)

    def _new_reports(self, newest_first: bool = False) -> Iterator[Report]:
        reader = self._reader
        listings = [self._unseen(tail.new_reports()) for tail in self._tails]
        found = reader.open_by_time(listings, self._wanted, newest_first=newest_first)
        reports = (stored.report(reader.on_damage) for stored in found)
        return filter(self._is_shown, filter(None, reports))

    def _unseen(self, charges: list[Charge]) -> list[ListedReport]:
        """A sync may bring a report to another of the spools after it was given."""
        if len(self._tails) > 1:
            charges = [charge for charge in charges if (charge.id, charge.sha256) not in self._seen]
            self._seen.update((charge.id, charge.sha256) for charge in charges)
        return [*map(ListedReport.of, charges)]

    def _new_batches(self, streams: Streams, segment: Segment) -> Iterator[RowBatch]:
        """Hold no file open between batches: a merge of a thousand ranks would run out of them."""
        while True:
            batches = self._reader.read_segment(streams, segment, self._cursors[segment])
            with closing(batches):
                some = [*islice(batches, _BATCHES_AT_ONCE)]
            yield from some
            if len(some) < _BATCHES_AT_ONCE:
                return

    def _rows(self, batches: Iterator[RowBatch]) -> Iterator[Row]:
        for batch in batches:
            yield from filter(self._is_wanted, batch.rows())

    def _is_wanted(self, row: Row) -> bool:
        return self._of_any_run.passes(row) and self._is_shown(row)

    def _last_rows(self, segments: _Segments, count: int, since: str) -> list[Row]:
        """Return one writer's last rows that are wanted, and look no further back than `since`."""
        last: list[Row] = []
        for row in self._backwards(segments) if count else ():
            if len(last) == count or row.time < since:
                break
            if self._is_wanted(row):
                last.append(row)
        for streams, segment in segments:
            if segment not in self._cursors:
                cursor = self._cursors[segment] = streams.cursor_near_end(segment, 0)
                deque(self._reader.read_segment(streams, segment, cursor), maxlen=0)
        return last[::-1]

    def _backwards(self, segments: _Segments) -> Iterator[Row]:
        """Yield rows from the last one on, and leave each segment's cursor where they began."""
        for streams, segment in reversed(segments):
            reach, end = 1, math.inf
            while end:
                cursor = streams.cursor_near_end(segment, reach)
                start, batches = cursor.offset, []
                self._cursors.setdefault(segment, cursor)
                with closing(self._reader.read_segment(streams, segment, cursor)) as reading:
                    while cursor.offset < end and (batch := next(reading, None)):
                        batches += [batch] * (cursor.offset <= end)
                for batch in reversed(batches):
                    yield from reversed(batch.rows())
                reach, end = reach * _REACH_FACTOR, start


def _is_over(run: RunFacts) -> bool:
    return run.status in ("finished", "failed") or run.ending == "imported"


def run_to_follow(reader: Reader, name: str, say: Callable[[str], object]) -> str:
    """Return the key of the run with this name, which need not have begun."""
    if reader.key_of(name) is not None:
        return reader.find_run(name)
    say(f"there is no run {name} in {reader.where} yet; waiting for it")
    return run_id(name)


def wait_for_a_run(reader: Reader) -> Reader:
    """Return a reader that has at least one run, as soon as there is one."""
    while not reader.run_ids():
        time.sleep(_PAUSE_SECONDS)
        reader = reader.fresh()
    return reader
