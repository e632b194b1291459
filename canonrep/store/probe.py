"""Finds out what a folder's filesystem can promise, by trying each thing that a spool needs."""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from canonrep.errors import SpoolError
from canonrep.store import disk, failures
from canonrep.store.locks import Lock

_FILE, _LINK = "file", "link"


class Finding(NamedTuple):
    name: str
    ok: bool
    detail: str


def probe(folder: str | os.PathLike[str]) -> list[Finding]:
    """Try a scratch folder in `folder`, or in its nearest parent that exists, and remove it."""
    path = os.path.realpath(os.path.expanduser(folder))
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    findings = []
    try:
        with ExitStack() as stack:
            scratch = _make_scratch(stack, path)
            findings.append(Finding("writable", True, f"files can be made in {path}"))
            findings += [_attempt(name, trial, path, scratch) for name, trial in _TRIALS.items()]
    except OSError as error:
        findings[:1] = [Finding("writable", False, str(failures.explain(error, "write in", path)))]
    return findings


def _make_scratch(stack: ExitStack, path: str) -> int:
    parent = disk.open_path(path)
    stack.callback(disk.close, parent)
    name = f".canonrep-probe-{os.urandom(8).hex()}"
    disk.make_folder(parent, name, 0o700)
    stack.callback(disk.remove_folder, parent, name)
    scratch = disk.open_folder(parent, name)
    stack.callback(disk.close, scratch)
    stack.callback(disk.unlink, scratch, _FILE)
    stack.callback(disk.unlink, scratch, _LINK)
    disk.close(disk.open_file(scratch, _FILE, disk.CREATE_NEW))
    return scratch


def _attempt(name: str, trial: Callable[[str, int], str], path: str, scratch: int) -> Finding:
    try:
        return Finding(name, True, trial(path, scratch))
    except OSError as error:
        return Finding(name, False, str(failures.explain(error, "keep a spool in", path)))


def _sync(path: str, scratch: int) -> str:
    with Lock(path, scratch, _FILE, disk.UPDATE) as file:
        disk.write(file.fd, 0, b"{}\n")
        disk.sync(file.fd)
    disk.sync(scratch)
    return "files and folders accept a sync"


def _hard_links(path: str, scratch: int) -> str:
    try:
        disk.link(scratch, _FILE, scratch, _LINK)
    except OSError as error:
        if disk.look(scratch, _LINK) is None:
            raise failures.of_link(error, path) from None
    return "a report can be published without overwriting another"


def _locks(path: str, scratch: int) -> str:
    with (
        Lock(path, scratch, _FILE, disk.UPDATE) as first,
        Lock(path, scratch, _FILE, disk.UPDATE) as second,
    ):
        if not first.acquire() or second.acquire():
            message = f"locks in {path} do not exclude each other; keep the spool on a local disk"
            raise SpoolError(message, errno=errno.ENOLCK)
    return (
        "locks hold on this host; across hosts they need a mount without `nolock`, "
        "`local_lock` or `localflock`"
    )


def _space(path: str, scratch: int) -> str:
    size, files = disk.free_space(scratch)
    if size == 0 or files == 0:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return f"{size:,} bytes free" + ("" if files is None else f", and room for {files:,} files")


_TRIALS = {"sync": _sync, "hard_links": _hard_links, "locks": _locks, "space": _space}
