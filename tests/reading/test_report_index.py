"""Only the reports that a question needs are opened."""

import contextlib

import pytest

import canonrep
from canonrep import Reporter
from canonrep.reading import report_index
from canonrep.reading.reader import Filter, Reader
from canonrep.store import Store
from canonrep.store.fs import syscalls
from tests.cli.support import json_lines, run, store


@pytest.fixture
def opened(spool, monkeypatch):
    """Fill the spool, and list the id of each report that is opened afterwards."""
    for name in ("alpha", "beta"):
        with Reporter(spool, run=name, config={"name": name}) as reporter:
            for step in range(10):
                reporter.report("metrics" if step == 7 else "batch", {"loss": step}, step=step)
    ids, read_many = [], Store.read_many

    def noting(self, charges):
        for charge, data in read_many(self, charges):
            ids.append(charge.id)
            yield charge, data

    monkeypatch.setattr(Store, "read_many", noting)
    return ids


@pytest.mark.parametrize(
    ("options", "count"),
    [("--kind end", 2), ("--run beta --step 3..4", 2), ("--kind metrics", 2), ("--rank 1", 0)],
)
def test_ls_opens_only_what_it_lists(spool, opened, options, count):
    listed = [line["id"] for line in json_lines(run("ls", spool, *options.split(), "--json"))]
    assert (opened, len(listed)) == (listed, count)


def test_status_opens_no_report_and_runs_only_starts_and_metrics(spool, opened):
    assert (run("status", spool).exit_code, opened) == (0, [])
    assert (run("runs", spool).exit_code, len(opened)) == (0, 4)


def test_a_synced_copy_keeps_the_labels(spool, opened, tmp_path):
    run("sync", spool, tmp_path / "copy")
    opened.clear()
    [report] = canonrep.read(tmp_path / "copy")["beta"].reports(step=7)
    assert opened == [report.id]


def test_every_way_of_listing_gives_the_same_reports(spool, opened, monkeypatch):
    unlabelled = store(spool, 7, run="beta", kind="metrics")
    canonrep.persist(canonrep.encode("no envelope"), spool)
    monkeypatch.setattr(report_index, "_FEW_REPORTS", 0)
    reader, wanted = Reader([spool]), Filter(runs=["beta"], kinds=["metrics"])
    # The first passes are filtered, and the later ones use the listing of all reports.
    first, *later = ([stored.id for stored in reader.reports(wanted)] for _ in range(4))
    assert (len(first), first[1], later) == (2, unlabelled, [first] * 3)


def test_following_a_run_looks_at_no_file_of_another(spool, opened, monkeypatch):
    others = {f"{report.id}.json" for report in canonrep.read(spool)["alpha"].reports()}
    looked_at, look = set(), syscalls.look
    monkeypatch.setattr(syscalls, "look", lambda at, name: looked_at.add(name) or look(at, name))
    assert len(list(canonrep.read(spool).follow("beta"))) == len(others) == 12
    assert looked_at.isdisjoint(others)


def test_triage_lists_and_opens_the_metrics_of_rank_0_alone_if_it_has_the_loss(spool, monkeypatch):
    with contextlib.ExitStack() as stack:
        for rank in range(3):
            reporter = stack.enter_context(Reporter(spool, run="job", rank=rank, world_size=3))
            for step, loss in enumerate([1.0, 0.5, 0.4, 1e9]):
                reporter.report("metrics", {"loss": loss, f"own{rank}": step}, step=step)
    monkeypatch.setattr(report_index, "_FEW_REPORTS", 0)
    ranks, listing = set(), report_index._listing

    def noting(inventory):
        found = listing(inventory)
        ranks.update(each.rank for each in found if each.kind == "metrics")
        return found

    monkeypatch.setattr(report_index, "_listing", noting)
    [verdict] = json_lines(run("triage", spool, "--json"))
    assert (verdict["divergence"]["step"], ranks) == (3, {0})
    assert canonrep.read(spool)["job"].summary == {"loss": 1e9, "own0": 3, "own1": 3, "own2": 3}
