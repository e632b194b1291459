"""python -m bench.store_million [REPORTS [PYTHON]]: a million reports against an empty spool.

Filling it through a Reporter would take an hour, so its journals are written here, with the lines
that a Reporter writes, and its reports are hard links to one that a Reporter wrote. PYTHON is
that of an environment with release 0.1, which is then measured instead, on its own format.
"""

import hashlib
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

import canonrep
from canonrep.formats.journal_lines import Header, to_line
from canonrep.store import store_of
from tests.store.first_format import line

RANKS = 8
_LINES_IN_A_JOURNAL = 3000
_WRITER = """
import sys, canonrep
with canonrep.Reporter(sys.argv[1], run="next") as reporter:
    for step in range(200):
        reporter.report("metrics", {"loss": 0.5}, step=step)
assert reporter.stats.stored >= 200
"""
_FIRST_WRITER = """
import sys, canonrep
with canonrep.Reporter(sys.argv[1], run="big") as reporter:
    reporter.report("metrics", {"loss": 0.5}, step=0)
    reporter.failure(RuntimeError("the job fails"))
"""
# What the writers' upkeep would have done as each journal filled.
_SUMMARISER = """
import sys
from canonrep.store import open_existing, store_of
from canonrep.store.journal import summaries
from canonrep.store.journal.reader import Journals
def summarise(folders):
    journals = Journals(folders)
    summaries.renew(folders, journals, journals.names)
store_of(open_existing(sys.argv[1], write=True)).run_writing("summarise", summarise)
"""
_PRUNER = """
import sys, canonrep
from canonrep.store import open_existing, store_of
store = store_of(open_existing(sys.argv[1], write=True))
ids = [charge.id for charge in store.inventory(lambda charge: charge.time_us % 2 == 0).reports]
store.remove_many(ids, lambda done, total: done <= 2000 and print(flush=True))
"""


def fill(folder: Path, count: int, kind: str = "plan") -> None:
    logging.disable()
    reporters = [
        canonrep.Reporter(folder, run="big", rank=r, world_size=RANKS) for r in range(RANKS)
    ]
    paths = [reporter.report(kind, {"loss": 0.5}, step=0) for reporter in reporters]
    reporters[3].failure(RuntimeError("the job fails"), step=count // RANKS)
    for reporter in reporters:
        reporter.close()
    models = [store_of(canonrep.Spool(folder)).find(path.stem) for path in paths]
    root = os.open(folder, os.O_RDONLY)
    for start in range(0, count, _LINES_IN_A_JOURNAL):
        model, key = models[start // _LINES_IN_A_JOURNAL % RANKS], os.urandom(10).hex()
        lines = [to_line(Header())]
        for number in range(start, min(start + _LINES_IN_A_JOURNAL, count)):
            id = hashlib.md5(b"%d" % number).hexdigest()
            os.link(f"{model.id}.json", f"{id}.json", src_dir_fd=root, dst_dir_fd=root)
            labels = model.labels | {"step": number // RANKS}
            changes = {"partial": f"{key}{number:x}", "time_us": model.time_us - number}
            lines.append(to_line(replace(model, id=id, labels=labels, **changes)))
        (folder / ".canonrep" / f"journal.{key}").write_bytes(b"".join(lines))
    os.close(root)


def fill_format_1(folder: Path, count: int, python: str) -> None:
    subprocess.run([python, "-P", "-c", _FIRST_WRITER, folder], check=True)
    ledger = folder / ".canonrep" / "ledger.1"
    model = json.loads(ledger.read_bytes().splitlines()[-3][9:])
    reports, size = json.loads(ledger.read_bytes().splitlines()[-1][9:])["spent"]
    with ledger.open("ab") as lines:
        for number in range(1, count + 1):
            id = hashlib.md5(b"%d" % number).hexdigest()
            os.link(folder / f"{model['id']}.json", folder / f"{id}.json")
            spent = [reports + number, size + number * model["size"]]
            lines.write(line(model | {"id": id, "partial": f"{number:016x}", "spent": spent}))


def cost(*arguments: object, python: str = sys.executable) -> str:
    # With -P, another Python does not import this checkout.
    process = subprocess.Popen([python, "-P", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    seconds = usage.ru_utime + usage.ru_stime
    return f"{seconds:.2f} s of CPU, {usage.ru_maxrss / 1000:.0f} MB (exit {process.returncode})"


def measure_first_release(count: int, python: str) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as home:
        big = Path(home, "big")
        fill_format_1(big, count, python)
        for command in ("status", "triage"):
            print(f"0.1, {command}: {cost('-m', 'canonrep', command, big, python=python)}")
        for name, folder in {"empty": Path(home, "empty"), f"{count:,} reports": big}.items():
            print(f"0.1, open and write, {name}: {cost('-c', _WRITER, folder, python=python)}")


def main(count: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as home:
        big, empty = Path(home, "big"), Path(home, "empty")
        # Triage must read these to judge the loss. Of other reports it reads only the last.
        fill(big, count, "metrics")
        subprocess.run([sys.executable, "-c", _SUMMARISER, big], check=True)
        print(f"triage, all are metrics: {cost('-m', 'canonrep', 'triage', big)}", flush=True)
        subprocess.run(["rm", "-r", big], check=True)  # `rmtree` would raise our peak memory.
        fill(big, count)
        print(f"status, no summaries: {cost('-m', 'canonrep', 'status', big)}", flush=True)
        print(f"making the summaries: {cost('-c', _SUMMARISER, big)}", flush=True)
        for command in ("status", "triage"):
            print(f"{command}: {cost('-m', 'canonrep', command, big)}", flush=True)
        for label, budget in {"no budget": None, "a budget": canonrep.Budget(2**40)}.items():
            for name, folder in {"empty": empty, f"{count:,} reports": big}.items():
                subprocess.run(
                    [sys.executable, "-c", _SET_BUDGET.format(budget), folder], check=True
                )
                print(f"open and write, {label}, {name}: {cost('-c', _WRITER, folder)}", flush=True)
        with subprocess.Popen(
            [sys.executable, "-c", _PRUNER, big], stdout=subprocess.PIPE
        ) as prune:
            prune.stdout.readline()
            print(f"open and write during a prune: {cost('-c', _WRITER, big)}", flush=True)
            assert prune.poll() is None, "the prune ended too soon; use more reports"
            prune.kill()
        print(f"status after a prune was killed: {cost('-m', 'canonrep', 'status', big)}")


# In another process, or this one's peak memory would be billed to each that it starts.
_SET_BUDGET = "import sys; from canonrep import *; Spool(sys.argv[1]).set_budget({!r})"

if __name__ == "__main__":
    if sys.argv[2:]:
        measure_first_release(int(sys.argv[1]), sys.argv[2])
    else:
        main(*map(int, sys.argv[1:]))
