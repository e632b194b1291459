"""Files being written. Each gets its real name by a hard link, which cannot overwrite.

A writer locks its partial file before it writes the first byte, and holds the lock to the end. So
a partial file that has bytes and no lock has lost its writer.
"""

import os
import time
from collections.abc import Iterable

from canonrep.store.fs import failures, syscalls
from canonrep.store.fs.folders import Folders

PREFIX = "partial."
# An empty file may be one whose writer has yet to lock it.
_EMPTY_GRACE = 60.0
_TRIAL = ".canonrep-trial"
_PIECE = 2**18
# After each system call a thread may have to wait for the GIL, so there are only a few pieces.
_MOST_PIECES = 4


class Partial:
    __slots__ = ("_folders", "_name", "file", "size", "token")

    def __init__(self, folders: Folders, token: str = "") -> None:
        self.token = token or os.urandom(8).hex()
        self._name = PREFIX + self.token
        self._folders = folders
        self.size = 0
        self.file = folders.open(folders.meta, self._name, syscalls.CREATE_NEW)
        try:
            # Only a passing look from `has_writer` can be in the way.
            if not (self.file.lock() or self.file.lock(time.monotonic() + 1)):
                syscalls.check_for_rival_locks(self.file.fd)
                if not self.file.lock():
                    raise failures.timed_out(folders.path, 1)
        except BaseException:
            self.__exit__()
            raise

    def write(self, data: bytes) -> None:
        """Much data goes in pieces, so that the disk works on one while the next is copied."""
        fd = self.file.fd
        step = _PIECE * (len(data) // (_PIECE * _MOST_PIECES) + 1)
        for start in range(0, len(data), step):
            piece = data if len(data) <= step else memoryview(data)[start : start + step]
            syscalls.write(fd, self.size + start, piece)
            syscalls.start_writeback(fd)
        self.size += len(data)

    def sync(self) -> None:
        syscalls.sync(self.file.fd)
        syscalls.check_close(self.file.fd)

    def link(self, folder: int, name: str) -> bool:
        """Give the file its name, or return False if another file has it."""
        try:
            syscalls.link(self._folders.meta, self._name, folder, name)
        except OSError as error:
            if not failures.is_system(error):
                raise
            # NFS can report the failure of a link that it made.
            target = syscalls.look(folder, name)
            if target is not None:
                return os.path.samestat(target, syscalls.status(self.file.fd))
            if isinstance(error, FileExistsError):
                return False
            raise failures.of_link(error, self._folders.path) from None
        return True

    def is_linked_as(self, folder: int, name: str) -> bool:
        target = syscalls.look(folder, name)
        return target is not None and os.path.samestat(target, syscalls.status(self.file.fd))

    def reserve(self, size: int) -> None:
        """Stand for `size` bytes that will be written elsewhere, in the eyes of a recount."""
        syscalls.set_size(self.file.fd, max(size, 1))

    def replace(self, name: str, folder: int | None = None) -> None:
        """Put the file in the place of one of the spool's own."""
        syscalls.replace(self._folders.meta, self._name, name, folder)

    def abandon(self) -> None:
        """Leave the file to recovery, as a writer's death would."""
        with failures.ignored():
            self.file.close()

    def __enter__(self) -> "Partial":
        return self

    def __exit__(self, *_: object) -> None:
        if self.file.fd >= 0:
            try:
                # Closed first, because NFS keeps an open file that is unlinked under another name.
                self.file.close()
                syscalls.unlink(self._folders.meta, self._name)
            except OSError as error:
                if not failures.is_system(error):
                    raise


def create_once(folders: Folders, folder: int, name: str, data: bytes) -> bool:
    """Make a durable file, or return False if the name is taken. The name is durable either way."""
    with Partial(folders) as partial:
        partial.write(data)
        partial.sync()
        created = partial.link(folder, name)
    syscalls.sync(folder)
    return created


def replace_record(folders: Folders, name: str, data: bytes, folder: int | None = None) -> None:
    """Durably put new contents in the place of one of the spool's own files."""
    with Partial(folders) as partial:
        partial.write(data)
        partial.sync()
        partial.replace(name, folder)
    syscalls.sync(folders.meta if folder is None else folder)


def try_links(folders: Folders) -> None:
    """Link a file from `.canonrep` into the folder above, as is done with each report."""
    with Partial(folders) as partial:
        partial.link(folders.root, _TRIAL)
    syscalls.unlink(folders.root, _TRIAL)


def tokens_in(names: Iterable[str]) -> set[str]:
    return {name.removeprefix(PREFIX) for name in names if name.startswith(PREFIX)}


def look(folders: Folders, token: str) -> os.stat_result | None:
    return syscalls.look_regular(folders.meta, PREFIX + token)


def discard(folders: Folders, token: str) -> bool:
    """Unlink a partial file, so that its writer, if it still lives, can no longer publish it."""
    return syscalls.unlink(folders.meta, PREFIX + token)


def has_writer(folders: Folders, token: str) -> bool:
    return folders.is_locked(folders.meta, PREFIX + token)


def wait_for_twins(folders: Folders, tokens: Iterable[str], data: bytes) -> None:
    """Wait until those of these partial files that hold `data` have lost their writers."""
    deadline = time.monotonic() + folders.timeout
    for token in tokens:
        status = look(folders, token)
        if status is not None and status.st_size == len(data):
            with (
                failures.ignored(),
                folders.open(folders.meta, PREFIX + token, syscalls.READ) as file,
            ):
                if syscalls.read(file.fd, 0, len(data)) == data:
                    file.lock(deadline, shared=True)


def abandoned(folders: Folders, tokens: Iterable[str]) -> list[str]:
    """Return those of these partial files that have no writer."""
    found = []
    for token in tokens:
        if status := look(folders, token):
            begun = status.st_size > 0 or time.time() - status.st_mtime > _EMPTY_GRACE
            # A writer that finishes meanwhile takes its file with it.
            if begun and not has_writer(folders, token) and look(folders, token):
                found.append(token)
    return found
