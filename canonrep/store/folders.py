"""A spool's two folders, open for one operation, and the file that says which format they hold."""

import errno
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import msgspec

from canonrep.errors import SpoolError
from canonrep.store import disk

META = ".canonrep"
FORMAT_FILE = "format"
FORMAT = 1
LOCK_TIMEOUT = 5.0


class Folders:
    """An operation works through these descriptors alone, so it never spans two spools."""

    __slots__ = ("file_mode", "let_go", "meta", "path", "root", "timeout")

    def __init__(self, path: str, shared: bool = False, timeout: float = LOCK_TIMEOUT) -> None:
        self.path = path
        self.timeout = timeout
        # KeyboardInterrupt can land just outside a `with`, and would leave its lock held for good.
        # So whatever takes a lock first says here how to let it go.
        self.let_go: list[Callable[[], None]] = []
        self.file_mode = 0o666 if shared else 0o600
        self.root = disk.open_path(path)
        try:
            self.meta = disk.open_folder(self.root, META)
        except BaseException:
            disk.close(self.root)
            raise

    def __enter__(self) -> "Folders":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None:
            for let_go in self.let_go:
                with suppress(OSError):
                    let_go()
        self.let_go.clear()
        try:
            disk.close(self.meta)
        finally:
            disk.close(self.root)


def folder_mode(shared: bool) -> int:
    return 0o777 if shared else 0o700


class _Version(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


class _Format(_Version):
    identity: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


def format_file(identity: str) -> bytes:
    return msgspec.json.encode(_Format(FORMAT, identity)) + b"\n"


def read_identity(folders: Folders) -> str:
    """Return the spool's identity, unless its format is not ours."""
    data = disk.read_file(folders.meta, FORMAT_FILE, 2**16)
    try:
        version = msgspec.json.decode(data, type=_Version).format
        if version == FORMAT:
            return msgspec.json.decode(data, type=_Format).identity
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise SpoolError(
            f"{folders.path}/{META}/{FORMAT_FILE} is damaged ({error}); restore it from a copy, "
            "or delete that one file, and canonrep.Spool(path) will make it again",
            errno=errno.EBADMSG,
        ) from None
    raise SpoolError(
        f"{folders.path} is a spool of format {version}, and this canonrep knows format {FORMAT}; "
        "upgrade canonrep to use it",
        errno=errno.ENOTSUP,
    )
