import csv
import io
import os
import subprocess

import duckdb
import pytest

from canonrep import Reporter, Spool, encode, persist
from tests.cli.support import COMMAND, json_lines, run


@pytest.fixture
def spool(tmp_path):
    with Reporter(tmp_path / "spool") as reporter:
        reporter.report("batch", {"loss": -0.5, "seed": 2**64 + 1}, step=1)
        reporter.report("batch", {"loss": float("nan")}, step=20)
    return tmp_path / "spool"


LOSSES = "SELECT step, (payload->>'loss')::DOUBLE AS loss FROM reports WHERE kind = 'batch'"


def test_the_one_error_among_2000_mixed_reports_is_found_beside_a_damaged_file(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Only reading is under test.
    shapes = [{"loss": 0.5}, {"loss": [1, 2]}, {"loss": {"a": None}}, [1, "a"], "text", None, 7]
    with Reporter(tmp_path) as reporter:
        for step in range(1997):
            odd = {"error": {"code": "E42"}} if step == 1900 else shapes[step % len(shapes)]
            path = reporter.report("batch", odd, step=step)
    persist(encode({"bare": True}), tmp_path)
    path.chmod(0o600)
    path.write_bytes(path.read_bytes()[:100])
    sql = """SELECT step, payload->>'$.error.code' AS code, (SELECT count(*) FROM reports) AS among
             FROM reports WHERE json_exists(payload, '$.error')"""
    result = run("query", tmp_path, sql, "--json")
    assert json_lines(result) == [{"step": 1900, "code": "E42", "among": 1999}]
    assert path.name in result.stderr
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)


def test_the_default_is_a_table(spool):
    result = run("query", spool, LOSSES)
    assert (result.exit_code, result.stdout) == (0, "step  loss\n   1  -0.5\n  20   nan\n")


def test_json_lines_are_valid_and_exact(spool):
    assert json_lines(run("query", spool, LOSSES, "--format", "jsonl"))[1]["loss"] == "NaN"
    sql = "SELECT payload, NULL AS a, [payload->'loss'] AS a, now() IS NULL AS b FROM reports"
    [row] = json_lines(run("query", spool, f"{sql} WHERE step = 1", "--json"))
    assert row == {
        "payload": {"loss": -0.5, "seed": 2**64 + 1},
        "a": None,
        "a_": [-0.5],
        "b": False,
    }


@pytest.mark.parametrize("form", ["table", "jsonl", "csv"])
def test_every_column_and_type_prints(spool, form):
    sql = "SELECT *, now(), INTERVAL 1 DAY, 'a'::BLOB, sum(step) OVER () FROM reports ORDER BY seq"
    result = run("query", spool, sql, "--format", form)
    assert result.exit_code == 0
    assert result.stdout.count("\n") == (4 if form == "jsonl" else 5)


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+A1", "'+A1"),
        ("-2+3", "'-2+3"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("  =1", "'  =1"),
        ("\t=1", "'\t=1"),
        ("\r=1", "\\r=1"),
        ("\uff1d1", "'\uff1d1"),
        ('a",=1\n=2', 'a",=1\n=2'),
        ("-0.5", "-0.5"),
        ("\x1b[2J", "\\x1b[2J"),
    ],
)
def test_text_in_csv_cannot_become_a_formula(tmp_path, text, cell):
    persist(encode({"text": text}), tmp_path)
    sql = """SELECT payload->>'text' AS "=name", -1 AS n, NULL AS gap FROM reports"""
    output = run("query", tmp_path, sql, "--format", "csv").stdout
    assert list(csv.reader(io.StringIO(output))) == [["'=name", "n", "gap"], [cell, "-1", ""]]


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_a_file_gets_the_format_of_its_suffix(spool, tmp_path, suffix):
    output = tmp_path / f"losses.{suffix}"
    result = run("query", spool, f"{LOSSES} AND step = 1", "-o", output)
    assert (result.exit_code, result.stdout) == (0, "")
    assert duckdb.connect().sql(f"FROM '{output}'").fetchall() == [(1, -0.5)]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_query_that_fails_leaves_the_output_as_it_was(spool, tmp_path, suffix):
    output = tmp_path / f"out.{suffix}"
    output.write_text("earlier")
    result = run("query", spool, "SELECT kind::INT FROM reports", "-o", output)
    assert (result.exit_code, output.read_text()) == (1, "earlier")
    assert "Conversion Error" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == [output.name, "spool"]


def test_a_redirected_standard_output_is_written_and_not_replaced(spool, tmp_path):
    with (tmp_path / "log").open("w+") as log:
        arguments = ["query", spool, "SELECT 1 AS n", "--format", "csv", "-o", "/dev/stdout"]
        subprocess.run([*COMMAND, *arguments], stdout=log, check=True)
        log.seek(0)
        assert log.read() == '"n"\n1\n'


def test_report_text_cannot_drive_the_terminal_even_from_an_error(tmp_path):
    persist(encode({"text": "\x1b[2J\x9b"}), tmp_path)
    for sql in ("payload->>'text'", "(payload->>'text')::INT"):
        for form in ("table", "jsonl", "csv"):
            output = run("query", tmp_path, f"SELECT {sql} FROM reports", "--format", form).output
            assert "[2J" in output
            assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["SELEKT 1"], 1, "syntax error"),
        (["SELECT stepp FROM reports"], 1, "stepp"),
        ([" "], 2, "the SQL is empty"),
        (["SELECT '\udcff'"], 2, "not valid UTF-8"),
        (["."], 2, "the last argument must be SQL"),
        (["SELECT 1", "--format", "parquet"], 2, "needs --output"),
        (["SELECT 1", "--format", "csv", "--json"], 2, "disagree"),
        (["SELECT 1", "-o", "out.xlsx"], 2, "give --format"),
        (["SELECT 1", "-o", "absent/out.csv"], 2, "not a folder"),
    ],
)
def test_mistakes_are_explained(tmp_path, arguments, status, said):
    result = run("query", Spool(tmp_path).path, *arguments)
    assert (result.exit_code, result.stdout) == (status, "")
    assert said in result.stderr


def test_the_sql_can_come_from_standard_input(spool):
    result = run(
        "query", spool, "-", "--json", input="-- all\r\nSELECT count(*) AS n FROM reports;\n"
    )
    assert json_lines(result) == [{"n": 4}]
    assert run("query", spool, "-", input=b"SELECT '\xff'").exit_code == 2
