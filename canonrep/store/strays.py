"""Judges `<id>.json` files that the ledger does not know."""

from contextlib import suppress

from canonrep.codec import check
from canonrep.codec.profiles import PROFILES
from canonrep.errors import Error
from canonrep.store import disk
from canonrep.store.accounts import Accounts
from canonrep.store.folders import Folders
from canonrep.store.names import SUFFIX, is_id

_LARGEST_WITNESS = 2**26
# A report is written before it is charged, and hosts' clocks differ.
_MARGIN_US = 60 * 10**6


def profile_of(data: bytes) -> str:
    """Return the profile whose full check `data` passes, or raise the first one's error."""
    errors = []
    for name in PROFILES:
        try:
            check(data, limit=len(data), profile=name)
        except Error as error:
            errors.append(error)
        else:
            return name
    raise errors[0]


def show_lost_charges(folders: Folders, accounts: Accounts) -> bool:
    """Is there a whole report, no older than the ledger's last, that has no charge?

    This tells a ledger that lost its end from one that a writer left torn: a charge that was
    really torn was never followed by its link.
    """
    last = next(reversed(accounts.charges.values()), None)
    since_ns = 0 if last is None else (last.time_us - _MARGIN_US) * 1000
    for name in disk.names(folders.root):
        id = name.removesuffix(SUFFIX)
        if id == name or id in accounts.charges or not is_id(id):
            continue
        status = disk.look_regular(folders.root, name)
        if status is not None and status.st_mtime_ns >= since_ns:
            with suppress(Error, OSError):
                profile_of(disk.read_file(folders.root, name, _LARGEST_WITNESS))
                return True
    return False
