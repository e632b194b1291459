"""Makes a spool, or checks that an existing one can be written.

Any number of processes may do this at once, and any may die halfway. The format file comes last,
so where it exists, everything that leads to it is durable.
"""

import os

from canonrep.store import disk, partials, records
from canonrep.store.accounts import Accounts
from canonrep.store.folders import (
    FORMAT_FILE,
    META,
    Folders,
    folder_mode,
    format_file,
    read_identity,
)
from canonrep.store.journal import generations, name_of
from canonrep.store.partials import Partial


def ensure_spool(path: str, shared: bool) -> str:
    """Return the identity of the spool at `path`, which is made if there is none."""
    try:
        with Folders(path) as folders:
            return read_identity(folders)
    except FileNotFoundError:
        pass
    _make_folders(os.path.join(path, META), folder_mode(shared))
    _sync_ancestors(path)
    with Folders(path, shared) as folders:
        if not generations(folders):
            create_ledger(folders, Accounts())
        partials.create_once(folders, folders.meta, FORMAT_FILE, format_file(os.urandom(16).hex()))
        return read_identity(folders)


def create_ledger(folders: Folders, accounts: Accounts) -> None:
    lines = b"".join(map(records.to_line, accounts.restated()))
    partials.create_once(folders, folders.meta, name_of(1), lines)


def try_writing(folders: Folders) -> None:
    """Create, lock and link a file, so that a filesystem that cannot says so at the start."""
    with Partial(folders) as partial:
        token = os.urandom(8).hex()
        partial.link(folders.meta, partials.PREFIX + token)
    partials.discard(folders, token)


def _make_folders(path: str, mode: int) -> None:
    try:
        disk.make_folder(None, path, mode)
    except FileNotFoundError:
        _make_folders(os.path.dirname(path), mode)
        disk.make_folder(None, path, mode)


def _sync_ancestors(path: str) -> None:
    """Sync every folder above, on this filesystem: a racing process may have made any of them."""
    path = os.path.realpath(path)
    device = None
    while True:
        try:
            fd = disk.open_path(path)
        except PermissionError:
            return  # No folder of our making is closed to us.
        try:
            found = disk.status(fd).st_dev
            if device not in (None, found):
                return
            device = found
            disk.sync(fd)
        finally:
            disk.close(fd)
        if path == os.path.dirname(path):
            return
        path = os.path.dirname(path)
