"""Counts the work in `encode` then `persist`. pytest-benchmark times it; nothing asserts a time."""

from collections import Counter

import pytest

import canonrep
from bench import workloads
from canonrep.codec import engines
from canonrep.codec.portable import encoder


@pytest.fixture
def count_work(engine, monkeypatch, tmp_path):
    """Return a function that stores a new report and says what the engine did to its bytes."""
    work, reports = Counter(), []
    real_encode, real_scan = engines.active.encode, engines.active.scan

    def encode(value, *rest):
        work["encode"] += isinstance(value, dict) and "grad_norms" in value
        return real_encode(value, *rest)

    def scan(data, rfc8785, full):
        work["full check" if full else "trusting parse"] += b"grad_norms" in data
        return real_scan(data, rfc8785, full)

    monkeypatch.setattr(engines.active, "encode", encode)
    monkeypatch.setattr(engines.active, "scan", scan)
    if engine == "portable":
        monkeypatch.setattr(encoder, "encode", encode)  # The name that its own scanner calls.

    def count(hand_over):
        work.clear()
        reports.append(workloads.small() | {"step": len(reports)})
        canonrep.persist(hand_over(canonrep.encode(reports[-1])), tmp_path)
        return dict(+work)

    return count


def test_tagged_bytes_are_encoded_once_and_parsed_once(benchmark, count_work):
    assert benchmark(count_work, lambda data: data) == {"encode": 1, "trusting parse": 1}


def test_plain_bytes_get_the_full_check(benchmark, count_work, engine):
    encodes = 2 if engine == "portable" else 1
    assert benchmark(count_work, bytes) == {"encode": encodes, "full check": 1}
