"""Turns the two places that a user names into a `Sync`, or says why they will not do."""

import os
import re

from canonrep.errors import ConfigError
from canonrep.store import Spool
from canonrep.store.sync.ends import End
from canonrep.store.sync.local import SpoolEnd


def is_url(place: str) -> bool:
    # One slash too: "s3:/bucket" is a slip, and must not become a local folder named "s3:".
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", place) is not None


def open_source(place: str, limit: int, prune: bool) -> End:
    """Raise `SpoolError` with ENOENT if there is nothing at `place` yet."""
    if not is_url(place):
        spool = Spool._existing(place, write=prune)
        if prune:
            spool._require_writable()
        return SpoolEnd(spool, place)
    from canonrep.store.sync.remote import RemoteEnd

    remote = RemoteEnd(place, limit)
    remote.open_to_read()
    return remote


def open_destination(place: str, limit: int) -> End:
    if not is_url(place):
        spool = Spool._for_tool(place)
        spool._require_writable()
        return SpoolEnd(spool, place)
    from canonrep.store.sync.remote import RemoteEnd

    remote = RemoteEnd(place, limit)
    remote.open_to_write()
    return remote


def require_apart(source: End, destination: End, prune: bool) -> None:
    if not isinstance(source, SpoolEnd) or not isinstance(destination, SpoolEnd):
        return
    names = f"{source.name} and {destination.name}"
    if os.path.samefile(source.spool.path, destination.spool.path):
        raise ConfigError(f"{names} are one spool; name another destination", setting="destination")
    # Two mounts of one share look like two folders, and a report would confirm itself.
    if prune and source.spool._identity() == destination.spool._identity():
        raise ConfigError(
            f"{names} are one spool, or one is a plain copy of the other, so --prune could remove "
            "the only copy; sync into a new folder",
            setting="destination",
        )
