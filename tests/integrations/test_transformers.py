import signal

import pytest

from tests.integrations.support import run_scenarios

pytestmark = pytest.mark.heavy


@pytest.fixture
def outcome(tmp_path_factory):
    return run_scenarios(tmp_path_factory, "with_transformers")


def test_the_example_reports_its_config_logs_and_checkpoints(outcome):
    job = outcome("example")
    assert job.status == 0
    [start] = job.reports("start")
    assert start.payload["config"]["args"]["max_steps"] == 20
    assert start.payload["config"]["model"]["n_embd"] == 32
    assert job.steps("canonrep.log") == [5, 10, 15, 20, 20]
    assert job.reports("canonrep.log")[0].payload["values"]["loss"] > 0
    paths = [report.payload["path"] for report in job.reports("canonrep.checkpoint")]
    assert paths == [str(job.folder / f"checkpoints/checkpoint-{step}") for step in (10, 20)]
    assert not job.reports("canonrep.non_finite")
    assert job.triage()["status"] == "finished"


def test_a_nan_that_the_logged_loss_hides_is_reported_once(outcome):
    job = outcome("nan")
    [report] = job.reports("canonrep.non_finite")
    assert (report.step, report.payload["values"]) == (6, {"grad_norm": "NaN"})
    assert job.triage()["non_finite"][0]["step"] == 6


def test_the_config_has_the_users_part_and_no_token(outcome):
    [start] = outcome("nan").reports("start")
    assert start.payload["config"]["user"] == {"data": "v2"}
    assert "hf_dummy" not in str(start.payload)


def test_an_allocation_failure_is_recorded_even_when_it_is_caught(outcome):
    job = outcome("memory")
    [failure] = job.reports("failure")
    assert (failure.step, failure.payload["out_of_memory"]) == (5, True)
    assert failure.payload["frames"][-1]["function"] == "spoil"
    assert job.reports("end")[0].payload["status"] == "failed"


def test_a_killed_training_leaves_its_last_step_and_checkpoint(outcome):
    job = outcome("kill")
    assert job.status == -signal.SIGKILL
    verdict = job.triage()
    assert (verdict["silent_ranks"], verdict["cause"]["step"]) == ([0], 5)
    assert verdict["last_checkpoint"]["step"] == 4


def test_a_resumed_training_is_the_next_attempt(outcome):
    job = outcome("resumed")
    ends = [(end.run, end.attempt, end.payload["status"]) for end in job.reports("end")]
    assert ends == [("job", 1, "failed"), ("job", 2, "finished")]


def test_a_failure_before_any_hook_is_recorded(outcome):
    job = outcome("before_any_hook")
    assert job.status == 1
    assert "absent" in job.triage()["cause"]["message"]


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("listed", None),
        ("listed_uncaught", "ValueError"),
        ("listed_caught", "canonrep.integrations.transformers.TrainingStoppedError"),
    ],
)
def test_a_callback_that_is_only_listed_still_tells_how_training_ended(outcome, scenario, cause):
    job = outcome(scenario)
    assert [failure.payload["type"] for failure in job.reports("failure")] == [cause][: bool(cause)]
    assert job.triage()["status"] == ("failed" if cause else "finished")


def test_a_reporter_of_the_users_own_is_used_and_left_open(outcome):
    reports = outcome("own_reporter").reports()
    assert [report.kind for report in reports[:3]] == ["start", "config", "canonrep.log"]
    assert "eval_loss" in reports[-2].payload["values"]
