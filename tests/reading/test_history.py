"""What people really log, and the history that it must read back as."""

import contextlib
import math
import subprocess
import sys

import numpy
import pytest

import canonrep
from canonrep import ConfigError, Reporter
from tests.cli.support import json_lines, run
from tests.reading.random_runs import clock_set_back
from tests.reading.support import write_rows


def attempt(spool, rows, *, crashes=False, name="run", **options):
    """Log rows of (step, values) or (step, values, kind)."""
    with contextlib.suppress(ZeroDivisionError), Reporter(spool, run=name, **options) as reporter:
        for step, values, *kind in rows:
            reporter.log(values, step=step, kind=kind[0] if kind else "metrics")
        if crashes:
            raise ZeroDivisionError


def losses(steps, loss=lambda step: 1.0, name="loss"):
    return [(step, {name: loss(step)}) for step in steps]


def curve(found, name, **options):
    return [(row[0], row[-1]) for row in found.metrics(name, **options).fetchall()]


def test_a_live_resume_does_not_show_the_divergence_that_it_left(spool):
    attempt(spool, losses(range(0, 800, 10), lambda s: math.nan if s > 770 else 2.0), crashes=True)
    assert canonrep.read(spool)["run"].diverged
    with Reporter(spool, run="run") as reporter:
        for step in range(505, 600, 10):
            reporter.log({"loss": 1.0}, step=step)
        reporter.flush()
        found = canonrep.read(spool)["run"]
        assert (found.status, found.step, found.diverged) == ("running", 595, False)
        assert [step for step, _ in curve(found, "loss")][50:53] == [500, 505, 515]
        assert len(curve(found, "loss", attempt=1)) == 80
        assert "steps 505 to 790 of attempt 1 are left out" in run("metrics", spool).stderr


def test_a_shorter_run_from_step_zero_has_none_of_the_old_values(spool):
    attempt(spool, [*losses(range(100)), (99, {"val_acc": 0.9})])
    attempt(spool, losses(range(10), lambda _: 2.0))
    found = canonrep.read(spool)["run"]
    assert (found.step, found.summary) == (9, {"loss": 2.0})


def test_a_later_evaluation_replaces_nothing_and_does_not_mend_a_crash(spool):
    attempt(spool, [*losses(range(10)), (9, {"eval_loss": 2.11})], crashes=True)
    attempt(spool, [(9, {"eval_loss": 1.01}), (0, {"test_acc": 0.5})])
    found = canonrep.read(spool)["run"]
    assert found.summary == {"loss": 1, "eval_loss": 2.11, "after/eval_loss": 1.01, "test_acc": 0.5}
    assert (found.step, found.status, found.triage().status) == (9, "failed", "failed")
    assert found.triage().cause.type == "ZeroDivisionError"


def test_one_name_with_three_configs_is_three_runs(tmp_path):
    for number, lr in enumerate([0.1, 0.2, 0.3]):
        rows = losses(range(5), lambda _, lr=lr: lr)
        attempt(tmp_path / str(number), rows, name="resnet", config={"lr": lr}, crashes=number == 1)
        assert run("sync", tmp_path / str(number), tmp_path / "copy").exit_code == 0
    for spools in ([tmp_path / str(number) for number in range(3)], [tmp_path / "copy"]):
        archive = canonrep.read(*spools)
        assert [(r.name, r.status, r.config["lr"], r.summary["loss"]) for r in archive] == [
            ("resnet@1", "finished", 0.1, 0.1),
            ("resnet@2", "failed", 0.2, 0.2),
            ("resnet@3", "finished", 0.3, 0.3),
        ]
        with pytest.raises(ConfigError, match=r"3 runs .* choose from resnet@1"):
            archive["resnet"]
        assert archive["resnet@2"].triage().cause.type == "ZeroDivisionError"


def test_a_resume_on_a_fresh_node_is_the_next_attempt(tmp_path):
    attempt(tmp_path / "old", losses(range(5)), crashes=True)
    attempt(tmp_path / "old", losses(range(5, 20), lambda _: math.nan), crashes=True)
    attempt(tmp_path / "new", losses(range(5, 10), lambda _: 0.5))
    found = canonrep.read(tmp_path / "new", tmp_path / "old")["run"]
    assert (found.attempt, found.status, found.summary) == (3, "finished", {"loss": 0.5})


@pytest.mark.parametrize("late", [[(20, {"acc": 0.1})], losses(range(3), name="val_loss")])
def test_a_late_evaluation_does_not_take_the_step_back(spool, late):
    attempt(spool, [*losses(range(101)), (100, {"acc": 0.9}), *late])
    found = canonrep.read(spool)["run"]
    assert (found.step, found.summary["acc"]) == (100, 0.9)


def test_a_clock_that_is_set_back_hides_no_divergence(spool):
    with Reporter(spool, run="run") as reporter:
        reporter.report("metrics", {"loss": 1.0}, step=1)
        with clock_set_back():
            reporter.report("metrics", {"loss": math.nan}, step=2)
    [line] = json_lines(run("runs", spool, "--json"))
    assert (line["summary"], line["diverged"]) == ({"loss": "NaN"}, True)


def test_an_array_of_one_element_is_a_metric(spool):
    attempt(spool, [(1, {"a": numpy.array([0.5]), "b": numpy.array([[2]]), "c": [math.inf]})])
    assert canonrep.read(spool)["run"].summary == {"a": 0.5, "b": 2, "c": math.inf}


def test_a_loss_that_only_the_last_rank_logs_is_the_runs(spool):
    with Reporter(spool, run="run", rank=0, world_size=2) as first:
        first.log({"lr": 0.1}, step=1)
        attempt(spool, [(1, {"loss": 1, "lr": 7}), (2, {"loss": math.nan})], rank=1, world_size=2)
    found = canonrep.read(spool)["run"]
    assert (len(curve(found, "loss")), found.summary["lr"]) == (2, 0.1)
    assert (found.diverged, found.triage().divergence.rank) == (True, 1)


@pytest.mark.parametrize(
    ("rows", "points"),
    [
        ([(None, {"loss": 5}), (None, {"loss": 6})], [(0, 5), (1, 6)]),
        ([(None, {"loss": 5, "step": 10}), (None, {"loss": 6, "step": 20})], [(10, 5), (20, 6)]),
        ([(30, {"lr": 1}), (None, {"loss": 5}), (40, {"lr": 1})], [(30, 5)]),
        ([(0.25, {"loss": 5}), (0.5, {"loss": 6})], [(0, 5), (1, 6)]),
    ],
)
def test_a_row_without_a_step_is_placed(spool, rows, points):
    attempt(spool, rows)
    assert curve(canonrep.read(spool)["run"], "loss") == points


def test_values_that_share_a_step_are_counted_in_one_warning(spool, caplog):
    attempt(spool, [(step, {"loss": fold + step / 10}) for fold in range(3) for step in range(5)])
    found = canonrep.read(spool)["run"]
    assert (found.summary["loss"], len(curve(found, "loss"))) == (2.4, 5)
    assert caplog.text.count("10 values of loss are hidden") == 1
    assert "10 values of loss are hidden" in run("runs", spool).stderr


def test_a_kind_gives_a_metric_one_name_in_every_run(spool):
    attempt(spool, [(1, {"loss": 2}, "train"), (1, {"loss": 3}, "val")], name="two")
    attempt(spool, [(1, {"loss": 1}, "train")], name="one")
    ranked = json_lines(run("runs", spool, "--sort", "train/loss", "--json"))
    assert [line["run"] for line in ranked] == ["one", "two"]
    assert canonrep.read(spool)["one"].summary["loss"] == 1
    assert "choose from train/loss, val/loss" in run("runs", spool, "--sort", "loss").stderr


@pytest.mark.parametrize("view", ["metrics", "runs"])
def test_sql_gives_the_metric_that_is_spelled(spool, view):
    attempt(spool, [(1, {"Loss": 1})], name="a")
    attempt(spool, [(1, {"loss": 2})], name="b")
    for name, value in (("Loss", 1), ("loss", 2)):
        assert canonrep.query(spool, f"SELECT max({name}) FROM {view}").fetchall() == [(value,)]


@pytest.mark.parametrize(
    ("values", "diverged"),
    [
        (lambda step: {"loss": 2.0 if step < 15 else 1e35}, True),
        (lambda step: {"loss": 2.0 if step < 19 else 20.0}, False),
        (lambda step: {"loss": 2.0, "val_loss": 1.0 if step == 9 else math.nan}, False),
        (lambda step: {"loss": 2.0, "aux_loss": math.nan if step % 2 else 1.0}, False),
        (lambda step: {"loss": 2.0, "gloss_acc": math.nan}, False),
        (lambda step: {"d_loss": 2.0, "g_loss": 1.0 if step < 15 else math.nan}, True),
    ],
)
def test_only_the_training_loss_diverges(spool, values, diverged):
    attempt(spool, [(step, values(step)) for step in range(20)])
    found = canonrep.read(spool)["run"]
    assert (found.diverged, found.triage().divergence is not None) == (diverged, diverged)


PREEMPTED = """
stop = []
signal.signal(signal.{0}, lambda *_: stop.append(True))
with canonrep.Reporter("reports", run="run", signals=True) as reporter:
    reporter.report("checkpoint", {{"path": "old"}}, step=5)
    reporter.progress(11)
    signal.raise_signal(signal.{0})
    reporter.report("checkpoint", {{"path": "saved"}}, step=11)
"""


def script(folder, code):
    subprocess.run([sys.executable, "-c", "import signal, canonrep\n" + code], cwd=folder)
    return folder / "reports"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_run_that_stops_after_a_schedulers_signal_is_preempted(tmp_path, name):
    spool = script(tmp_path, PREEMPTED.format(name))
    found = canonrep.read(spool)["run"]
    assert (found.ending, found.triage().last_checkpoint.path) == ("preempted", "saved")
    assert run("runs", spool, "--status", "preempted").stdout.split()[7] == "preempted"


def test_a_system_exit_outside_with_is_not_shown_as_finished(tmp_path):
    spool = script(tmp_path, 'r = canonrep.Reporter(run="run")\nraise SystemExit("no data")')
    assert canonrep.read(spool)["run"].ending != "clean"
    assert "finished" not in run("runs", spool).stdout


def test_slurms_job_is_shown(spool, monkeypatch):
    job = {"JOB_ID": "91", "ARRAY_JOB_ID": "88", "ARRAY_TASK_ID": "3", "JOB_NODELIST": "gpu07"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("SLURMD_NODENAME", "gpu07")
    attempt(spool, losses([1]))
    assert "gpu07" in json_lines(run("runs", spool, "--json"))[0]["job"].values()
    for command in ("runs", "triage"):
        assert all(word in run(command, spool).stdout for word in ("91 (88_3)", "gpu07"))


@pytest.mark.parametrize("kind", ["canonrep.vitals", "metrics"])
def test_an_evaluation_replaces_nothing_though_rank_0_announced_no_stage(spool, kind):
    write_rows(spool, [(0, {}, kind)])
    training = [(None, {"trains": True}, "canonrep.stage"), *losses(range(3))]
    evaluation = [(None, {"trains": False}, "canonrep.stage"), (2, {"loss": 9.0})]
    write_rows(spool, training + evaluation, rank=1)
    assert canonrep.read(spool)["alpha"].summary == {"loss": 1.0, "after/loss": 9.0}


def test_a_second_training_abandons_the_first_though_rank_0_logged_only_vitals(spool):
    write_rows(spool, [(0, {}, "canonrep.vitals")])
    start = (None, {"trains": True, "first_step": 0}, "canonrep.stage")
    write_rows(spool, [start, *losses(range(5)), start, *losses(range(2), lambda _: 2.0)], rank=1)
    assert curve(canonrep.read(spool)["alpha"], "loss") == [(0, 2.0), (1, 2.0)]
