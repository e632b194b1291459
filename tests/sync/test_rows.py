"""Segments between spools, and through obstore's store in memory."""

import hashlib

import pytest

from canonrep import Budget, Spool
from canonrep.store.journal import writer as journal_writer
from canonrep.store.streams import segments
from canonrep.sync.locations import open_destination, open_source
from canonrep.sync.transfer import PassResult, Sync
from tests.store.streams.support import (
    batches_of,
    line,
    lines,
    plain_rows,
    steps_in,
    streams_of,
    write_segment,
)
from tests.store.support import all_lines, intercepted
from tests.sync.support import reasons, sync

URL = "s3://bucket/prefix"
FOLDER = "streams/run=run/attempt=1/rank=0"


@pytest.fixture
def node(tmp_path):
    return tmp_path / "node"


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"


def steps(spool):
    return [row["step"] for row in plain_rows(spool)]


def row_keys(bucket):
    return sorted(meta["path"] for meta in bucket.list("streams").collect())


def connect(source, destination, jobs=2):
    ends = open_source(str(source), 99, False), open_destination(str(destination), 99)
    return Sync(*ends, jobs=jobs, prune=False)


def test_only_what_is_new_travels_and_the_copy_has_the_same_bytes(node, middle, copy):
    writer = streams_of(node).start("run", 1, 0)
    for start, stop in [(0, 10), (10, 10), (10, 700), (700, 701)]:
        writer.append(lines(start, stop))
        if start == 10:
            writer.sync()
        moved = {"rows": stop - start, "bytes": len(lines(start, stop)), "pruned_segments": 0}
        assert sync(node, middle)["streams"] == sync(middle, copy)["streams"] == moved
    [original], [copied] = streams_of(node).segments(), streams_of(copy).segments()
    assert (copied, copied.path.read_bytes()) == (original, lines(0, 701))
    assert sum(batch["rows"] for batch in batches_of(copied)) == 701
    assert sync(copy, node)["streams"]["rows"] == 0
    writer.close()


def test_prune_removes_a_segment_only_when_it_has_ended_and_was_read_back(node, middle, copy):
    writer = streams_of(node).start("run", 1, 0)
    writer.append(lines(0, 10))
    assert sync(node, middle, "--prune")["streams"]["pruned_segments"] == 0
    writer.append(lines(10, 20))
    writer.close()
    assert sync(node, middle, "--prune")["streams"]["pruned_segments"] == 1
    sync(middle, copy)
    assert (steps(node), steps(copy)) == ([], [*range(20)])


def test_prune_keeps_a_segment_whose_copy_has_other_rows(node, memory_bucket):
    segment = write_segment(node, 3)
    other = lines(0, 3).replace(b"0.25", b"0.75")
    memory_bucket.put(f"{FOLDER}/{segment.name}.00000000.jsonl", other)
    assert reasons(sync(node, URL, "--prune", status=1)) == {FOLDER: "damaged"}
    assert steps(node) == [0, 1, 2]


def test_prune_keeps_a_segment_whose_earlier_copy_has_rotted(node, copy):
    write_segment(node, 1000)
    sync(node, copy)
    with streams_of(copy).segments()[0].path.open("r+b") as file:
        file.write(b"?")
    assert set(reasons(sync(node, copy, "--prune", status=1)).values()) == {"damaged"}
    assert len(steps(node)) == 1000


@pytest.mark.parametrize("prune", [[], ["--prune"]])
def test_a_damaged_batch_is_named_and_holds_up_no_other(node, middle, copy, prune):
    segment = write_segment(node, 1000)
    data = segment.path.read_bytes()
    segment.path.write_bytes(data[:100_000] + data[100_100:])
    sound = steps_in(streams_of(node), segment)
    assert reasons(sync(node, middle, *prune, status=1)) == {segment.id: "damaged"}
    sync(middle, copy)
    assert steps(copy) == sound
    assert streams_of(copy).verify() == []
    assert segment.path.exists()


@pytest.mark.parametrize("mishap", ["torn", "cut short", "deleted"])
def test_a_copy_that_was_left_unfinished_is_finished(node, copy, mishap):
    writer = streams_of(node).start("run", 1, 0)
    writer.append(lines(0, 10))
    sync(node, copy)
    path = streams_of(copy).segments()[0].path
    if mishap == "deleted":
        path.unlink()
    else:
        path.write_bytes(lines(0, 13)[:-20] if mishap == "torn" else lines(0, 5))
    if mishap == "cut short":
        assert streams_of(copy).repair() == []
    writer.append(lines(10, 20))
    writer.close()
    sync(node, copy)
    assert (path.read_bytes(), streams_of(copy).verify()) == (lines(0, 20), [])


def test_what_is_written_is_the_documented_layout(node, memory_bucket, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", len(lines(0, 3)))
    writer = streams_of(node).start("run", 1, 0)
    writer.append(line(0))
    sync(node, URL)
    writer.append(lines(1, 4))
    writer.close()
    sync(node, URL)
    a, b = (segment.name for segment in streams_of(node).segments())
    second = f"{FOLDER}/{a}.{len(line(0)):08d}-{len(lines(0, 3)):08d}_{b}.00000000.jsonl"
    assert row_keys(memory_bucket) == [f"{FOLDER}/{a}.00000000.jsonl", second]
    assert bytes(memory_bucket.get(second).bytes()) == lines(1, 4)
    assert memory_bucket.get(second).attributes["sha256"] == hashlib.sha256(lines(1, 4)).hexdigest()


def test_many_segments_at_once_keep_their_keys_short(node, memory_bucket, copy, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1)
    write_segment(node, 14)
    sync(node, URL)
    assert [len(key.rpartition("/")[2]) <= 255 for key in row_keys(memory_bucket)] == [True] * 3
    sync(URL, copy)
    assert steps(copy) == [*range(14)]


def test_two_syncs_of_one_spool_put_each_row_once(node, memory_bucket):
    writer = streams_of(node).start("run", 1, 0)
    both = connect(node, URL), connect(node, URL)
    for turn in range(6):
        writer.append(lines(turn * 5, turn * 5 + 5))
        both[turn % 2].run(outcome := PassResult())
        assert (outcome.streams.rows, outcome.problems) == (5, [])
    stored = (bytes(memory_bucket.get(key).bytes()) for key in row_keys(memory_bucket))
    assert b"".join(stored) == lines(0, 30)
    writer.close()


def test_a_listing_that_missed_an_earlier_object_leaves_no_hole(memory_bucket, copy):
    memory_bucket.put("canonrep.json", b'{"format":1}\n')
    memory_bucket.put(f"{FOLDER}/b.{len(line(0)):08d}.jsonl", line(1))
    source = open_source(URL, 99, False)
    [segment] = source.list_rows(print, print)
    memory_bucket.put(f"{FOLDER}/a.00000000-{len(line(7)):08d}_b.00000000.jsonl", line(7) + line(0))
    pieces = [piece for some in source.fetch_rows({segment: 0}, print) for piece in some]
    assert b"".join(piece.data for piece in pieces) == lines(0, 2)


@pytest.mark.parametrize(
    ("data", "attributes"),
    [
        (line(1), {"sha256": hashlib.sha256(line(2)).hexdigest()}),
        (line(1).replace(b"0.25", b"0.20"), {}),
        (line(1)[:-1] + b" ", {}),
        (b'"' + b"x" * (len(line(1)) - 3) + b'"\n', {}),
    ],
)
def test_downloaded_rows_get_the_full_check(memory_bucket, copy, data, attributes):
    memory_bucket.put("canonrep.json", b'{"format":1}\n')
    keys = [f"{FOLDER}/a.{len(lines(0, count)):08d}.jsonl" for count in range(3)]
    memory_bucket.put(keys[0], line(0))
    memory_bucket.put(keys[1], data, attributes=attributes)
    memory_bucket.put(keys[2], line(2))
    assert reasons(sync(URL, copy, status=1)) == {keys[1]: "damaged"}
    assert steps(copy) == [0, 2]


def test_keys_outside_the_grammar_are_never_used(memory_bucket, copy):
    memory_bucket.put("canonrep.json", b'{"format":1}\n')
    names = [
        "a.jsonl",
        "a.99999999.jsonl",
        "A.00000000.jsonl",
        "a.00000000-00009999_b.00000000.jsonl",
    ]
    for key in [
        *(f"{FOLDER}/{name}" for name in names),
        "streams/run=.x/attempt=1/rank=0/a.00000000.jsonl",
    ]:
        memory_bucket.put(key, line(0))
    outcome = sync(URL, copy)
    assert (len(outcome["notes"]), streams_of(copy).segments()) == (1, [])


def test_a_pass_reads_what_is_new_and_little_of_the_rest(node, middle, monkeypatch):
    monkeypatch.setattr("canonrep.store.fs.syscalls.sync", lambda _: None)
    writer, watch, sizes = streams_of(node).start("run", 1, 0), connect(node, middle), []

    def measure(call):
        result = call.run()
        if call.name == "pread":
            sizes.append(len(result))
        return result

    for start, stop in ((0, 2000), (2000, 2001), (2001, 2200), (2200, 2201)):
        for seq in range(start, stop):
            writer.append(line(seq))
            writer.sync()
        sizes.clear()
        with intercepted(measure):
            watch.run(result := PassResult())
        assert (result.streams.rows, result.problems) == (stop - start, [])
    writer.close()
    assert 0 < sum(sizes) < 50_000  # The checksums alone have over 150,000 bytes.


@pytest.mark.parametrize("budget", [None, Budget(10**6), Budget(10**6, cumulative=True)])
@pytest.mark.parametrize("is_one_process", [True, False])
def test_the_journals_of_a_copy_do_not_grow_with_the_passes(
    node, copy, monkeypatch, budget, is_one_process
):
    monkeypatch.setattr("canonrep.store.fs.syscalls.sync", lambda _: None)
    monkeypatch.setattr(journal_writer, "FULL_SIZE", 4000)
    Spool(copy, budget=budget)
    writers = [streams_of(node).start("run", 1, rank) for rank in range(2)]
    # Each thread that copies may hold a journal of its own, and the bound below is for one.
    watch = connect(node, copy, jobs=1)
    for seq in range(60):
        for writer in writers:
            writer.append(line(seq))
        (watch if is_one_process else connect(node, copy, jobs=1)).run(PassResult())
    for writer in writers:
        writer.close()
    assert sum(b'"op":"segment"' in text for text in all_lines(copy)) < 40
    usage = Spool(copy).usage()
    assert (usage.reports, usage.bytes, Spool(copy).verify()) == (2, 2 * len(lines(0, 60)), [])
