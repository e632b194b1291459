import functools
import json
import math
import sys

import pytest

from canonrep import ConfigError, Report, Reporter, encode, replay, validate

OVERHEAD = {"bytes": 5}


def peak(batch, length=1):
    return batch * length + OVERHEAD["bytes"]


def rewritten(batch, length=1):
    return OVERHEAD["bytes"] + length * batch


@pytest.fixture
def reporter(tmp_path):
    with Reporter(tmp_path, rank=0, world_size=1, limit=4096) as reporter:
        yield reporter


def miss(reporter, inputs, estimator=peak, predicted=25, observed=100, **more):
    return reporter.estimate(
        "peak", predicted, observed, threshold_pct=10, inputs=inputs, estimator=estimator, **more
    )


def test_a_prediction_repeats_from_any_form_of_its_report(reporter):
    path = miss(reporter, {"batch": 2, "length": 10})
    data = path.read_bytes()
    resaved = json.dumps(json.loads(data), indent=2).encode("utf-16")
    values = validate(data), validate(data, schema=Report)
    for report in (path, str(path), data, data.decode(), resaved, *values):
        result = replay(report, peak)
        assert result and result.repeats
        assert (result.predicted, result.replayed, result.observed) == (25, 25, 100)
        assert (result.partial, result.source_changed) == (False, False)


def test_a_prediction_that_rested_on_more_than_its_inputs_does_not_repeat(reporter, monkeypatch):
    path = miss(reporter, {"batch": 20})
    monkeypatch.setitem(OVERHEAD, "bytes", 6)
    result = replay(path, peak)
    assert not result
    assert (result.predicted, result.replayed) == (25, 26)


def test_an_estimator_may_take_the_inputs_as_one_argument(reporter):
    def whole(inputs):
        return inputs.pop("batch") + 5

    report = validate(miss(reporter, {"batch": 20}, whole).read_bytes(), schema=Report)
    assert replay(report, whole) and replay(report, whole)
    assert replay(miss(reporter, 20), functools.partial(peak, length=1))


def test_a_partial_or_non_finite_observation_can_be_replayed(reporter):
    result = replay(miss(reporter, {"batch": 20}, observed=math.inf, partial=True), peak)
    assert (result.repeats, result.observed, result.partial) == (True, math.inf, True)


def test_a_changed_source_is_refused_unless_allowed(reporter):
    path = miss(reporter, {"batch": 20})
    with pytest.raises(ConfigError, match="allow_source_drift"):
        replay(path, rewritten)
    result = replay(path, rewritten, allow_source_drift=True)
    assert (result.repeats, result.source_changed) == (True, True)
    assert replay(miss(reporter, {"batch": 20}, None), peak).source_changed is None


def test_a_lambda_or_an_estimator_without_source_is_known_by_its_bytecode(reporter):
    def typed(body):
        exec(f"def estimator(n): return {body}", scope := {})
        return scope["estimator"]

    for made, same, other in [
        (typed("n + 5"), typed("n + 5"), typed("n + 6")),
        (lambda n: n + 5, lambda n: n + 5, lambda n: n + 6),
    ]:
        path = miss(reporter, 20, made)
        assert replay(path, same)
        with pytest.raises(ConfigError, match="allow_source_drift"):
            replay(path, other)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"batch": math.nan}, r"\$.inputs.batch \(non_finite\)"),
        ({"batch": {1, 2}}, "converted"),
        ({"batch": {1: 2}}, "key_type"),
        ({"batch": 1, "token": "t"}, "redacted"),
        ({"batch": 1, "text": "x" * 5000}, r"\$.inputs.text \(too_large\)"),
        (lambda: 1 / 0, "payload_error"),
        (None, "holds no inputs"),
    ],
)
def test_inputs_that_were_changed_or_left_out_are_refused(reporter, inputs, words):
    with pytest.raises(ConfigError, match=words):
        replay(miss(reporter, inputs), peak)


def test_changes_that_were_not_listed_are_refused(reporter):
    report = validate(miss(reporter, {"batch": 20}).read_bytes()) | {"changes_total": 1}
    with pytest.raises(ConfigError, match="no room to list"):
        replay(report, peak)


def test_other_kinds_are_refused_by_name_with_what_to_use(reporter):
    with pytest.raises(ConfigError, match=r"'failure'.*'estimate_miss'.*canonrep triage"):
        replay(reporter.failure(ValueError()), peak)
    with pytest.raises(ConfigError, match=r"Reporter\.estimate"):
        replay(encode({"loss": 1}), peak)


def test_code_that_a_report_names_is_never_imported(reporter, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("def peak(batch): return 25")
    monkeypatch.syspath_prepend(tmp_path)
    report = json.loads(miss(reporter, {"batch": 20}).read_bytes())
    report["payload"]["estimator"] = "planted.peak"
    assert replay(report, peak)
    with pytest.raises(ConfigError, match="pass the function itself"):
        replay(report, "planted.peak")
    assert "planted" not in sys.modules


def test_an_estimator_that_does_not_suit_the_inputs_is_told_so(reporter):
    path = miss(reporter, {"batch": 20}, None)
    with pytest.raises(ConfigError, match=r"\['batch'\]"):
        replay(path, lambda rows, columns: 0)
    with pytest.raises(ConfigError, match="one number"):
        replay(path, lambda batch: {"peak": 1})


def test_an_estimate_that_held_has_nothing_to_replay(reporter):
    with pytest.raises(ConfigError, match="within its threshold"):
        replay(miss(reporter, {"batch": 2}, observed=25), peak)
