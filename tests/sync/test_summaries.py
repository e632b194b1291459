"""A copy gets its summary from the sync, and a watch does not pay for that in every pass."""

import os
from itertools import pairwise

import pytest

from canonrep.reading import Digest, Reader, read_digest, read_history
from canonrep.store.streams import segments, summaries
from tests.cli.support import run
from tests.store.streams.support import lines, streams_of
from tests.sync.support import sync

ROWS = 4000  # Enough for a summary.


@pytest.fixture
def made(monkeypatch):
    """Has an item for each summary that was worked out from rows."""
    found, summarised = [], summaries.summarised
    monkeypatch.setattr(summaries, "summarised", lambda *a: found.append(1) or summarised(*a))
    return found


def finished_run(spool):
    writer = streams_of(spool).start("run", 1, 0)
    writer.append(lines(0, ROWS))
    writer.close()
    writer.summarise()
    return streams_of(spool).segments()[0]


def have_summaries(spool):
    streams = streams_of(spool)
    return [streams.summary(segment) is not None for segment in streams.segments()]


def test_copy_has_a_summary_that_gives_the_answers_of_its_rows(tmp_path, middle):
    finished_run(tmp_path / "node")
    sync(tmp_path / "node", middle)
    sync(middle, copy := tmp_path / "copy")
    assert have_summaries(copy) == [True]
    assert read_digest(Reader([copy]), "run") == Digest.of(read_history(Reader([copy]), "run"))


def test_summary_of_the_original_is_taken_over_before_it_is_pruned(tmp_path, made):
    finished_run(tmp_path / "node")
    made.clear()
    sync(tmp_path / "node", tmp_path / "copy", "--prune")
    assert (have_summaries(tmp_path / "copy"), have_summaries(tmp_path / "node")) == ([True], [])
    assert not made


def test_summary_of_a_damaged_original_is_not_taken_over(tmp_path):
    segment = finished_run(tmp_path / "node")
    before = segment.path.stat()
    segment.path.write_bytes(segment.path.read_bytes().replace(b'"step":0,', b'"step":7,'))
    os.utime(segment.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    run("sync", tmp_path / "node", copy := tmp_path / "copy")
    [copied] = streams_of(copy).segments()
    assert copied.size == segment.size
    assert b'"step":0,' not in streams_of(copy).summary(copied)


def test_growing_segment_is_summarised_when_it_has_doubled_or_ended(tmp_path, made, monkeypatch):
    node, copy = tmp_path / "node", tmp_path / "copy"
    monkeypatch.setattr(segments, "SEGMENT_BYTES", len(lines(0, ROWS + 20)))
    writer, seen = streams_of(node).start("run", 1, 0), []
    for start, stop in pairwise([0, ROWS, ROWS + 10, ROWS + 20, ROWS + 30, ROWS + 40]):
        writer.append(lines(start, stop))
        sync(node, copy)
        seen.append((len(made), have_summaries(copy)[0]))
    writer.close()
    assert seen == [(1, True), (1, False), (1, False), (2, True), (2, True)]
