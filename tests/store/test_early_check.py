"""A large report is checked on a second thread while it is written."""

import _thread
import errno
import os
import threading
import time

import msgspec
import pytest

import canonrep
from canonrep import Spool, SpoolError, encode
from canonrep.codec.checking import Candidate
from canonrep.store.fs import syscalls
from tests.store.support import assert_whole, partial_files, reports_in

LARGE = encode([f"{number:099}" for number in range(13_000)])


@pytest.fixture
def spool(folder):
    spool = Spool(folder)
    spool.remove(spool.persist(encode(1)).stem)
    return spool


@pytest.fixture(params=["second thread", "no second thread"])
def events(request, spool, monkeypatch):
    """The check is slow. If there is a second thread, the write waits until it has begun there."""
    events, begun = [], threading.Event()
    write, link, verify = syscalls.write, syscalls.link, Candidate.verify

    def slow_verify(*arguments):
        begun.set()
        time.sleep(0.1)
        verify(*arguments)
        events.append("checked")

    def late_write(*arguments):
        assert begun.wait(60)
        write(*arguments)

    monkeypatch.setattr(Candidate, "verify", slow_verify)
    monkeypatch.setattr(syscalls, "link", lambda *a: events.append("link") or link(*a))
    if request.param == "second thread":
        monkeypatch.setattr(syscalls, "write", late_write)
    else:
        monkeypatch.setattr(_thread, "start_new_thread", lambda *_: None)
    return events


def test_link_waits_for_the_one_check(spool, events):
    assert spool.persist(LARGE).read_bytes() == LARGE
    assert events == ["checked", "link"]


def test_bad_bytes_are_refused_and_leave_nothing(spool, events):
    with pytest.raises(canonrep.NotCanonicalError, match="byte"):
        spool.persist(LARGE[:-2] + b",]\n")
    assert events == []
    assert not reports_in(spool.path) and not partial_files(spool.path)
    assert spool.usage().reports == 0


def test_failed_sync_is_raised_and_not_retried(spool, events, monkeypatch):
    def failing(fd):
        events.append("sync")
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch, pytest.raises(SpoolError) as caught:
        patch.setattr(syscalls, "sync", failing)
        spool.persist(LARGE)
    assert caught.value.errno == errno.EIO
    assert events == ["checked", "sync"]
    assert not reports_in(spool.path) and spool.usage().reports == 0
    assert_whole(spool.path)


def test_code_of_a_schema_runs_once_and_on_the_callers_thread(spool, monkeypatch):
    threads = []

    class Notes(msgspec.Struct):
        text: str

        def __post_init__(self):
            threads.append(threading.get_ident())

    def run_to_its_end(work, arguments):
        thread = threading.Thread(target=work, args=arguments)
        thread.start()
        thread.join()

    monkeypatch.setattr(_thread, "start_new_thread", run_to_its_end)
    spool.persist(encode({"text": "x" * 2**20}), schema=Notes)
    assert threads == [threading.get_ident()]
