"""`encode` + `persist` against unchecked rivals, and a large spool against an empty one.

Everything is written under the system's temporary folder: set TMPDIR to measure another disk.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import canonrep
from bench import workloads
from bench.codec import PEERS
from bench.timing import Row, race
from canonrep.store.fs import syscalls

LIMIT = 16 * 2**20
MANY = 100_000
_STANDARD = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False)
_TIME_OPENING = """
import sys, time
started = time.perf_counter()
import canonrep
canonrep.Spool(sys.argv[1]).persist(canonrep.encode(time.time_ns()))
print(time.perf_counter() - started)
"""
_serials = itertools.count()


def synced_write(data: bytes, folder: str) -> None:
    """Write, fsync, link, and fsync the folder: the least that is atomic and durable."""
    name = f"{folder}/{next(_serials)}"
    fd = os.open(f"{name}.tmp", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    assert os.write(fd, data) == len(data)
    syscalls.sync(fd)
    os.close(fd)
    os.link(f"{name}.tmp", f"{name}.json")
    os.unlink(f"{name}.tmp")
    fd = os.open(folder, os.O_RDONLY)
    syscalls.sync(fd)
    os.close(fd)


def standard_method(value: Any) -> bytes:
    """Encode within a limit, then parse once to check the order of keys."""
    parts, size = [], 1
    for part in _STANDARD.iterencode(value):
        size += len(part)
        if size > LIMIT:
            raise ValueError("too large")
        parts.append(part)
    data = ("".join(parts) + "\n").encode("ascii")
    json.loads(data, object_pairs_hook=_in_order)
    return data


def _in_order(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if any(first[0] >= second[0] for first, second in itertools.pairwise(pairs)):
        raise ValueError("keys are out of order")
    return dict(pairs)


def _job(
    value: dict[str, Any], encode: Callable[[Any], bytes], store: Callable[[bytes], object]
) -> Callable[[], object]:
    # Each report is new, or `persist` would find it stored already.
    return lambda: store(encode(value | {"serial": next(_serials)}))


def _main_job(value: dict[str, Any], rivals: dict[str, Any], **pace: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as home:
        jobs = {
            "ours": _job(value, canonrep.encode, partial(canonrep.persist, spool=f"{home}/ours"))
        }
        for name, encode in rivals.items():
            os.mkdir(f"{home}/{name}")
            jobs[name] = _job(value, encode, partial(synced_write, folder=f"{home}/{name}"))
        return race(jobs, **pace)


def _against_peer(name: str, times: dict[str, float], goal: float | None) -> Row:
    peer = min(PEERS, key=times.__getitem__)
    return Row(
        f"encode + persist: {name}", f"{peer} + synced write", times["ours"], times[peer], goal
    )


def main_job() -> list[Row]:
    rows, slow_rows = [], []
    for name, value in workloads.large().items():
        times = _main_job(value, PEERS | {"standard": standard_method}, rounds=61)
        rows.append(_against_peer(name, times, 1.0 if name == "text" else 0.85))
        goal = None if name == "text" else 0.1
        measure, against = f"encode + persist: {name}", "the standard library method"
        slow_rows.append(Row(measure, against, times["ours"], times["standard"], goal))
    times = _main_job(workloads.small(), PEERS, rounds=61, calls=10)
    return [*rows, _against_peer("1 KB", times, None), *slow_rows]


def ten_times_larger() -> Row:
    values = {scale: workloads.records(scale) for scale in (10, 1)}
    with tempfile.TemporaryDirectory() as home:
        store = partial(canonrep.persist, spool=home)
        jobs = {str(scale): _job(value, canonrep.encode, store) for scale, value in values.items()}
        times = race(jobs, rounds=15)
    each_byte = [times[str(scale)] / len(canonrep.encode(v)) for scale, v in values.items()]
    return Row("encode + persist, time a byte at 15 MB: records", "at 1.5 MB", *each_byte, 1.3)


def _refuse(data: bytes, spool: Any) -> None:
    with suppress(canonrep.BudgetError):
        canonrep.persist(data, spool)
        raise AssertionError("the report was stored")


def _full_against_empty(
    measure: str,
    store: Callable[..., object],
    full: canonrep.Spool,
    empty: canonrep.Spool,
    calls: int,
) -> list[Row]:
    ways = {"a Spool": (full, empty), "a path": (str(full.path), str(empty.path))}
    jobs = {
        f"{way} {index}": _job(workloads.small(), canonrep.encode, partial(store, spool=spool))
        for way, spools in ways.items()
        for index, spool in enumerate(spools)
    }
    times = race(jobs, calls=calls)
    return [
        Row(
            f"{measure} at {MANY:,} reports, through {way}",
            "an empty spool",
            times[f"{way} 0"],
            times[f"{way} 1"],
            1.2,
        )
        for way in ways
    ]


def _seconds_to_open(path: Path) -> float:
    return float(subprocess.check_output([sys.executable, "-c", _TIME_OPENING, path]))


def large_spool() -> list[Row]:
    with tempfile.TemporaryDirectory() as home:
        full, empty = canonrep.Spool(f"{home}/full"), canonrep.Spool(f"{home}/empty")
        # Filling it is not measured, and would take minutes with every sync.
        with mock.patch.multiple(syscalls, sync=lambda fd: None, start_writeback=lambda fd: None):
            for number in range(MANY):
                full.persist(canonrep.encode(number))
        os.sync()
        opening = statistics.median(_seconds_to_open(full.path) for _ in range(5))
        rows = _full_against_empty("persist", canonrep.persist, full, empty, calls=5)
        for spool in (full, empty):
            spool.set_budget(canonrep.Budget(max_reports=0))
        rows += _full_against_empty("a refusal", _refuse, full, empty, calls=100)
        measure = f"a new process imports, opens {MANY:,} reports and adds one"
        return [*rows, Row(measure, "one second", opening, 1.0, 1.0)]


def measure() -> list[Row]:
    return [*main_job(), ten_times_larger(), *large_spool()]
