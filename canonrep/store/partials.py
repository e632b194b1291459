"""Files being written. Each gets its real name by a hard link, which cannot overwrite.

A writer locks its partial file before it writes the first byte, and holds the lock to the end. So
a partial file that has bytes and no lock has lost its writer.
"""

import os
import time
from contextlib import suppress

from canonrep.store import disk, failures
from canonrep.store.folders import Folders
from canonrep.store.locks import Lock

PREFIX = "partial."
# An empty file may be one whose writer has yet to lock it.
_EMPTY_GRACE = 60.0


class Partial:
    __slots__ = ("_file", "_folders", "_name", "_size", "token")

    def __init__(self, folders: Folders) -> None:
        self.token = os.urandom(8).hex()
        self._name = PREFIX + self.token
        self._folders = folders
        self._size = 0
        self._file = Lock(
            folders.path, folders.meta, self._name, disk.CREATE_NEW, folders.file_mode
        )
        folders.let_go.append(self._file.close)
        try:
            # Only a passing look from `has_writer` can be in the way.
            if not self._file.acquire(time.monotonic() + 1):
                raise failures.timed_out(folders.path, 1)
        except BaseException:
            self.__exit__()
            raise

    def write(self, data: bytes) -> None:
        disk.write(self._file.fd, self._size, data)
        self._size += len(data)
        disk.start_writeback(self._file.fd)

    def set_mode(self, mode: int) -> None:
        disk.set_mode(self._file.fd, mode)

    def sync(self) -> None:
        disk.sync(self._file.fd)
        disk.check_close(self._file.fd)

    def link(self, folder: int, name: str) -> bool:
        """Give the file its name, or return False if another file has it."""
        try:
            disk.link(self._folders.meta, self._name, folder, name)
        except OSError as error:
            # NFS can report the failure of a link that it made.
            target = disk.look(folder, name)
            if target is not None:
                return os.path.samestat(target, disk.status(self._file.fd))
            if isinstance(error, FileExistsError):
                return False
            raise failures.of_link(error, self._folders.path) from None
        return True

    def replace(self, name: str) -> None:
        """Put the file in the place of one of the spool's own."""
        disk.replace(self._folders.meta, self._name, name)

    def abandon(self) -> None:
        """Leave the file to recovery, as a writer's death would."""
        with suppress(OSError):
            self._file.close()

    def __enter__(self) -> "Partial":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file.fd >= 0:
            # Closed first, because NFS keeps an open file that is unlinked under another name.
            self.abandon()
            with suppress(OSError):
                disk.unlink(self._folders.meta, self._name)


def create_once(folders: Folders, folder: int, name: str, data: bytes) -> bool:
    """Make a durable file, or return False if the name is taken. The name is durable either way."""
    with Partial(folders) as partial:
        partial.write(data)
        partial.sync()
        created = partial.link(folder, name)
    disk.sync(folder)
    return created


def exists(folders: Folders, token: str) -> bool:
    return disk.look(folders.meta, PREFIX + token) is not None


def discard(folders: Folders, token: str) -> None:
    """Unlink a partial file, so that its writer, if it still lives, can no longer publish it."""
    disk.unlink(folders.meta, PREFIX + token)


def has_writer(folders: Folders, token: str) -> bool:
    try:
        with Lock(folders.path, folders.meta, PREFIX + token, disk.READ) as file:
            return not file.acquire(shared=True)
    except PermissionError:
        return True  # Another user's: we cannot tell, so we leave it.
    except OSError as error:
        if disk.is_gone(error):
            return False
        raise


def abandoned(folders: Folders) -> set[str]:
    """Return the tokens of the partial files that have no writer."""
    found = set()
    for name in disk.names(folders.meta):
        if name.startswith(PREFIX) and (status := disk.look_regular(folders.meta, name)):
            token = name.removeprefix(PREFIX)
            begun = status.st_size > 0 or time.time() - status.st_mtime > _EMPTY_GRACE
            # A writer that finishes meanwhile takes its file with it.
            if begun and not has_writer(folders, token) and exists(folders, token):
                found.add(token)
    return found
