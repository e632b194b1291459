import json
import subprocess

import pytest

from canonrep import Reporter, Spool, encode, persist
from tests.cli.support import COMMAND, damage, json_lines, on_a_terminal, run, run_process, store
from tests.support import state_of


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ("", [1, 2, 3, 4, None]),
        ("--run beta", [3, 4]),
        ("--rank 0", [1, 3]),
        ("--kind failure --kind eval", [2, 4]),
        ("--step 2..3", [2, 3]),
        ("--step ..1 --step 4..", [1, 4]),
        ("--since 2026-01-01T00:00:02 --until 2026-01-01T01:00:04+01:00", [2, 3]),
        ("--since 1h", [None]),
        ("--run beta --rank 1", [4]),
        ("--run gamma", []),
    ],
)
def test_ls_filters_and_orders_by_time(spool, options, steps):
    store(spool, 4, run="beta", rank=1, kind="failure")
    persist(encode({"format": 2, "step": 9}), spool)
    store(spool, 1)
    store(spool, 2, rank=1, kind="eval")
    store(spool, 3, run="beta")
    result = run("ls", spool, "--json", *options.split())
    assert (result.exit_code, [row["step"] for row in json_lines(result)]) == (0, steps)


def test_every_id_that_ls_prints_is_enough_for_show(spool):
    for id in ("a" * 32, "a" * 31 + "b", "b" * 32, "step", "step-1"):
        persist(encode([id]), spool, id=id)
    shown = [line.split()[0] for line in run("ls", spool).stdout.splitlines()[1:]]
    assert shown == ["a" * 32, "a" * 31 + "b", "b" * 10, "step", "step-1"]
    assert [json.loads(run("show", spool, id, "--json").stdout)[0] for id in shown] == [
        entry.id for entry in Spool(spool)
    ]
    for prefix, message in (("aa", "2 ids start with"), ("c", "no id"), ("", "no id")):
        result = run("show", spool, prefix)
        assert (result.exit_code, message in result.stderr) == (1, True)


def test_one_damaged_report_is_named_and_hides_no_other(spool):
    ids = [store(spool, number) for number in range(3)]
    damage(spool / f"{ids[1]}.json")
    result = run("ls", spool, "--json")
    assert (result.exit_code, [row["id"] for row in json_lines(result)]) == (1, ids[::2])
    assert ids[1] in result.stderr
    for reference in ([spool, ids[1]], [spool / f"{ids[1]}.json"]):
        assert run("show", *reference).exit_code == 1
    assert run("show", spool, ids[2]).exit_code == 0


def test_ls_into_head_ends_quietly(spool):
    for number in range(60):
        store(spool, number, kind="k" * 5000)  # Far more than a pipe holds.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "ls", spool], **pipes) as process:
        assert process.stdout.readline().startswith(b"ID ")
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_escapes_and_markup_print_as_text(spool, monkeypatch):
    nasty = "\x1b]0;title\x07\x1b[31m\x9b2J\u202e[bold]é"
    change = {"path": nasty, "reason": nasty}
    id = store(spool, 1, kind=nasty, host=nasty, payload={nasty: nasty}, changes=[change])
    other = store(spool, 2)
    persist(encode(nasty, profile="rfc8785"), spool, id="raw")
    for args in (["ls"], ["show", id], ["diff", id, other], ["show", "raw", "--json"]):
        _, shown = on_a_terminal(*COMMAND, args[0], spool, *args[1:])
        assert "[bold]" in shown
        for own in ("\x1b[1m", "\x1b[0m", "\r\n", "\x1b[31m-", "\x1b[32m+"):
            shown = shown.replace(own, "")
        assert shown.isprintable()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert b"[bold]\\xe9" in run_process("show", spool, id).stdout


def test_reading_changes_nothing_and_works_on_a_read_only_spool(spool, tmp_path):
    with Reporter(spool, run="alpha") as reporter:
        reporter.report("batch", {"loss": 1})
    one, two = store(spool, 1), store(spool, 2)
    for path in [spool, *spool.rglob("*")]:
        path.chmod(0o500 if path.is_dir() else 0o400)
    before = state_of(spool)
    try:
        for command, *rest in [
            ["ls"],
            ["show", one],
            ["diff", two, two],
            ["status"],
            ["verify"],
            ["budget"],
            ["prune", "--run", "alpha", "--dry-run"],
            ["sync", tmp_path / "copy"],
        ]:
            assert run(command, spool, *rest).exit_code == 0
        assert state_of(spool) == before
    finally:
        for path in before:
            path.chmod(0o700)


def test_show_shortens_long_values_unless_asked(spool):
    payload = {"tokens": [list(range(1000))] * 20, "text": "x" * 1000, "empty": {}, "n": 2**70}
    id = store(spool, 7, payload=payload, complete=False)
    short = run("show", spool, id[:4])
    assert "[0, 1, 2, 3, 4, 5, 6, 7, ... 990 more, 998, 999]" in short.stdout
    assert "600 more characters" in short.stdout
    assert "incomplete" in short.stdout
    assert "--full" in short.stderr
    full = run("show", spool, id, "--full")
    assert json.loads(full.stdout.partition("\n\n")[2]) == payload
    assert full.stderr == ""
    assert run("show", spool, id, "--json").stdout_bytes == Spool(spool).read(id)


def test_show_and_diff_reach_the_deepest_value(spool):
    for id in "12":
        persist(b"[" * 256 + id.encode() + b"]" * 256 + b"\n", spool, id=id)
    assert run("show", spool, "1").stdout.count("[") == 256
    assert run("diff", spool, "1", "2").stdout == f"~ ${'[0]' * 256}: 1 -> 2\n"


def test_diff_compares_payloads_by_path(spool):
    old = store(spool, 1, payload={"lr": 0.1, "a/b": [1, 2], "gone": None, "same": 1})
    new = store(spool, 2, payload={"lr": 0.2, "a/b": [1, 2, {"x": 3}], "same": 1})
    result = run("diff", spool, old[:6], new[:6])
    assert result.exit_code == 1
    assert result.stdout == '+ $["a/b"][2]: {"x": 3}\n- $.gone: null\n~ $.lr: 0.1 -> 0.2\n'
    assert json_lines(run("diff", spool, old, new, "--json"))[1] == {
        "path": "$.gone",
        "change": "removed",
        "old": None,
    }
    assert "~ $.step: 1 -> 2" in run("diff", spool, old, new, "--envelope").stdout


def test_diff_tells_apart_what_python_calls_equal(tmp_path):
    (tmp_path / "a").write_text("[1, 1, 0.0, 5]")
    (tmp_path / "b").write_text("[1.0, true, -0.0, 5]", encoding="utf-16")
    result = run("diff", tmp_path / "a", tmp_path / "b", "--json")
    assert [found["path"] for found in json_lines(result)] == ["$[0]", "$[1]", "$[2]"]
    assert run("diff", tmp_path / "a", tmp_path / "a").exit_code == 0
    assert run("diff", tmp_path, "a").exit_code == 2


def test_diff_says_how_many_differences_it_left_out(spool):
    old, new = store(spool, 1, payload=[0] * 130), store(spool, 2, payload=[1] * 130)
    assert "30 more differences" in run("diff", spool, old, new).stderr
    assert len(run("diff", spool, old, new, "--full").stdout.splitlines()) == 130


ESTIMATOR = """
import os

def peak(tokens):
    print("estimating")
    return tokens * 100 // int(os.environ.get("DIVISOR", 1))
"""


def test_replay_says_whether_the_prediction_repeats(spool, tmp_path, monkeypatch):
    source = tmp_path / "planner.py"
    source.write_text(ESTIMATOR)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    import planner

    with Reporter(spool) as reporter:
        path = reporter.estimate(
            "memory", 800, 2000, threshold_pct=10, inputs={"tokens": 8}, estimator=planner.peak
        )
        other = reporter.report("batch", {})

    def replay(*args, estimator="planner.py:peak"):
        result = run_process("replay", *args, "--estimator", estimator, text=True)
        assert "Traceback" not in result.stderr
        return result

    done = replay(spool, path.stem[:8], "--json", estimator="planner:peak")
    assert (done.returncode, json.loads(done.stdout)["replayed"]) == (0, 800)
    assert "batch" in replay(other).stderr
    assert "cannot load" in replay(path, estimator="planner:absent").stderr
    monkeypatch.setenv("DIVISOR", "0")
    assert "ZeroDivisionError" in replay(path).stderr
    monkeypatch.delenv("DIVISOR")
    source.write_text(ESTIMATOR.replace("100", "2500"))
    assert "--allow-source-drift" in replay(path).stderr
    done = replay(path, "--allow-source-drift")
    assert (done.returncode, "does not repeat" in done.stdout) == (1, True)
