import gzip
import json
import subprocess

import pytest

from canonrep import Budget, Spool
from tests.cli.support import COMMAND, json_lines, run
from tests.codec.ordinary.test_canonicalize import CANONICAL, REFUSED, SAVED
from tests.support import reports_in


@pytest.fixture
def file(tmp_path):
    def write(data, name="input.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


def test_canon_and_put_give_the_same_bytes_however_the_file_was_saved(file, tmp_path):
    for data in SAVED.values():
        assert run("canon", file(data)).stdout_bytes == CANONICAL
        assert run("canon", "-", input=data).stdout_bytes == CANONICAL
        assert run("put", tmp_path / "spool", file(data)).exit_code == 0
    assert list(reports_in(tmp_path / "spool").values()) == [CANONICAL]


@pytest.mark.parametrize("command", ["canon", "check", "put"])
def test_a_bad_file_is_named_with_line_and_column(command, file, tmp_path):
    for data, _, line, column, _ in REFUSED:
        if data != b"{}\n{}\n":
            result = run(command, *[tmp_path / "spool"] * (command == "put"), file(data))
            assert result.exit_code == 1
            assert f"input.json: line {line}, column {column}" in result.stderr


def test_nan_names_the_option_that_takes_it(file):
    path = file(b'{"loss": NaN}')
    assert "--coerce" in run("canon", path).stderr
    assert "canonrep canon --coerce" in run("check", path).stderr
    assert run("canon", "--coerce", path).stdout == '{"loss":"NaN"}\n'


def test_limit_raises_the_bound_on_unzipped_input(file):
    path = file(gzip.compress(b"[" + b" " * 2**21 + b"]"))
    refused = run("canon", "--limit", "64KiB", path)
    assert refused.exit_code == 1
    assert "--limit" in refused.stderr
    assert run("canon", "--limit", "64MiB", path).stdout == "[]\n"


def test_several_rfc8785_reports_get_a_line_each():
    assert run("canon", "--profile", "rfc8785", "-", input="1.0\n").stdout == "1"
    assert run("canon", "--profile", "rfc8785", "-", input="1.0\n2\n3").stdout == "1\n2\n3\n"


def test_canon_answers_each_line_before_the_next_is_written():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*COMMAND, "canon", "-"], **pipes) as process:
        for step in range(3):
            process.stdin.write(b'{"step": %d}\r\n' % step)
            assert process.stdout.readline() == b'{"step":%d}\n' % step
    assert process.returncode == 0


def test_canon_will_not_append_to_its_own_input(file):
    path = file(b"[1, 2]\n")
    with path.open("ab") as output:
        done = subprocess.run([*COMMAND, "canon", path], stdout=output, stderr=subprocess.PIPE)
    assert (done.returncode, path.read_bytes()) == (2, b"[1, 2]\n")


def test_the_public_rfc8785_vectors(shared, tmp_path):
    inputs = sorted((shared / "vectors/rfc8785/input").iterdir())
    outputs = shared / "vectors/rfc8785/output"
    assert len(inputs) >= 6
    for path in inputs:
        expected = (outputs / path.name).read_bytes()
        assert run("canon", "--profile", "rfc8785", path).stdout_bytes == expected
        assert run("check", "--profile", "rfc8785", outputs / path.name).exit_code == 0
        assert run("check", "--profile", "rfc8785", path).exit_code == 1
    assert run("put", tmp_path, "--keep-names", "--profile", "rfc8785", *inputs).exit_code == 0
    assert reports_in(tmp_path) == reports_in(outputs)


def test_check_points_to_canon_only_for_valid_json(file):
    assert run("check", file(CANONICAL)).exit_code == 0
    for way, data in SAVED.items():
        result = run("check", file(data))
        assert (result.exit_code, "`canonrep canon`" in result.stderr) == (
            (0, False) if way == "canonical" else (1, True)
        )
    assert "canonrep canon" not in run("check", file(b'{"a": 1, "a": 2}')).stderr
    assert "JSON Lines" in run("check", file(b"1\n2\n")).stderr
    assert "as it stands with --profile rfc8785" in run("check", file(b"[1]")).stderr


def test_check_judges_every_file_and_says_where(file):
    files = [
        file(b'{"b":1,"a":2}\n', "a"),
        "absent",
        file(b"[]\n", "b"),
        file(b"[1,2,3,4,5,6,7,8]\n", "c"),
    ]
    result = run("check", "--json", "--limit", "15", *files)
    assert result.exit_code == 1
    assert [(v["reason"], v["offset"], v["path"]) for v in json_lines(result)] == [
        ("key_order", 7, "$.a"),
        ("unreadable", None, None),
        (None, None, None),
        ("size", None, None),
    ]


def test_a_folder_of_standard_library_files_comes_in_byte_for_byte(file, tmp_path):
    values = [{"é🙂": 1e-05, "big": 2**70, "z": -0.0}, [1e16, 5e-324], "text", {"10": 1, "2": 2}]
    for number, value in enumerate(values):
        text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False) + "\n"
        file(text.encode(), f"old/step-{number}.v1.json")
    file(b"not a report", "old/README.md")
    for _ in range(2):
        assert run("put", tmp_path / "spool", "--keep-names", tmp_path / "old").exit_code == 0
    assert reports_in(tmp_path / "spool") == reports_in(tmp_path / "old")
    assert len(Spool(tmp_path / "spool")) == len(values)


def test_put_goes_on_past_a_bad_name_a_conflict_and_a_missing_file(file, tmp_path):
    spool = tmp_path / "spool"
    run("put", spool, "--keep-names", file(b"1", "taken.json"))
    files = [
        file(b"2", "taken.json"),
        file(b"3", "Bad Name.json"),
        "absent.json",
        file(b"4", "ok.json"),
    ]
    result = run("put", spool, "--keep-names", *files)
    assert result.exit_code == 1
    assert len(result.stderr.splitlines()) == 3
    assert reports_in(spool) == {"taken": b"1\n", "ok": b"4\n"}


def test_put_says_how_far_it_got_in_json_lines(file, tmp_path):
    result = run("put", tmp_path / "spool", file(b'{"a": 1}\n\n{"a": 2}\n{"a": 3'))
    assert result.exit_code == 1
    assert "line 4" in result.stderr
    assert "2 reports before it" in result.stderr
    assert len(result.stdout.splitlines()) == len(Spool(tmp_path / "spool")) == 2


def test_put_obeys_the_budget(file, tmp_path):
    spool = Spool(tmp_path / "spool", budget=Budget(max_reports=1))
    assert run("put", spool.path, file(b"1\n2\n")).exit_code == 1
    assert len(spool) == 1


def test_put_makes_no_spool_by_mistake(file, tmp_path):
    path = file(b"1")
    assert run("put", path, path).exit_code == 2
    assert run("put", tmp_path / "typo.json", path).exit_code == 2
    assert run("put", tmp_path / "spool", "absent.json").exit_code == 1
    assert list(tmp_path.iterdir()) == [path]
