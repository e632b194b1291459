"""A Reporter in another process: unpickled there, or built again as a worker imports its module.

A descendant of the rank's process writes into the rank's run, as a forked child does. Anywhere
else, as in a program that loads a checkpoint, the Reporter is closed, so it adds to no old run.
"""

import functools
import inspect
import json
import os
import sys
from typing import Any

import psutil

from canonrep.codec import DEFAULT_LIMIT
from canonrep.redaction import Secrets
from canonrep.reporting import process_exit, watcher
from canonrep.reporting.payload import Author, host_name
from canonrep.reporting.session import Session, Setup
from canonrep.store import Budget, Store
from canonrep.support import interrupts

# Holds a `State` for each line of the program that has opened a Reporter at a module's level.
_VARIABLE = "CANONREP_OPENED"

# Only plain values, and later releases may only add to them: checkpoints keep these for years.
State = dict[str, Any]

_NO_RUN: State = {
    "key": "",
    "process": None,
    "spool": os.devnull,
    "author": ["none", 1, 0, 1],
    "limit": DEFAULT_LIMIT,
    "secrets": [],
    "quota": [1, 1, 0.0],
    "queue_bytes": DEFAULT_LIMIT,
}
_offered: dict[str, State] = {}


def state_of(session: Session) -> State:
    key, store, author, limit, secrets, quota, queue_bytes, _ = session.setup
    return {
        "key": key,
        "process": None if session.outbox.is_closed else _identity(int(key.partition("-")[0])),
        "spool": str(store.path),
        "author": list(author[:4]),
        "limit": limit,
        "secrets": list(secrets.patterns),
        "quota": [quota.max_bytes, quota.max_reports, quota.reserve],
        "queue_bytes": queue_bytes,
    }


def new_key() -> str:
    return f"{os.getpid()}-{os.urandom(8).hex()}"


def session_of(state: State) -> Session:
    """Return the session that a pickle stands for. This does no I/O in the spool."""
    if isinstance(session := watcher.sessions.get(state["key"]), Session):
        return session
    is_live = state["process"] is not None and state["process"] in _ancestors()
    max_bytes, max_reports, reserve = state["quota"]
    setup = Setup(
        state["key"],
        Store(state["spool"], writable=is_live, creates=False),
        Author._make([*state["author"], host_name()]),
        state["limit"],
        Secrets(state["secrets"]),
        Budget(max_bytes=max_bytes, max_reports=max_reports, reserve=reserve),
        state["queue_bytes"],
    )
    session = Session(setup, None)
    if is_live:
        process_exit.add(setup.key, session, watches_sys_exit=False)
    else:
        session.turn_all_away()
    return session


def offer(session: Session) -> None:
    """Let workers that run the caller's line again find the `Session` that it opened."""
    if (line := _line_of_module()) is not None:
        _offered[line] = state_of(session)
        # Spawned workers inherit this, though it does not show in `os.environ`.
        os.putenv(_VARIABLE, json.dumps(_offered))


def offered_session() -> Session:
    """In a worker that imports its parent's modules, return what this line opened there."""
    offered = json.loads(os.environ.get(_VARIABLE, "{}"))
    return session_of(offered.get(_line_of_module(), _NO_RUN))


def _line_of_module() -> str | None:
    """Name the line of a module that is opening a Reporter, itself or through one function."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    for one in (frame, frame.f_back) if frame else ():
        if one is not None and one.f_code.co_name == "<module>" and not hasattr(sys, "ps1"):
            return f"{os.path.basename(one.f_code.co_filename)}:{one.f_lineno}"
    return None


def _ancestors() -> list[list[float] | None]:
    with interrupts.suppress(psutil.Error):
        return [_identity(parent.pid) for parent in psutil.Process().parents()]
    return []


@functools.cache
def _identity(pid: int) -> list[float] | None:
    """A process's id comes round again, and in a container at every start. Its age does not."""
    with interrupts.suppress(psutil.Error):
        return [pid, round(psutil.Process(pid).create_time() - psutil.boot_time(), 1)]
    return None
