"""The grammar of what becomes a file's name or a field of the ledger."""

import re

from canonrep.errors import ConfigError

ID_PATTERN = r"\A[a-z0-9][a-z0-9._-]{0,127}\Z"
SUFFIX = ".json"
PRIORITIES = ("routine", "failure")

_match_id = re.compile(ID_PATTERN).match


def is_id(text: object) -> bool:
    return isinstance(text, str) and _match_id(text) is not None


def checked_id(text: str, setting: str = "id") -> str:
    if not is_id(text):
        raise ConfigError(
            f"{setting} is {text!r:.200}; give a string of 1 to 128 lower-case letters, digits, "
            "dots, hyphens and underscores that starts with a letter or a digit",
            setting=setting,
            values={"argument": text},
        )
    return _plain(text)


def checked_priority(priority: str) -> str:
    if priority not in PRIORITIES:
        message = f"priority is {priority!r}; use 'routine' or 'failure'"
        raise ConfigError(message, setting="priority", values={"argument": priority})
    return _plain(priority)


def checked_label(text: str, setting: str) -> str:
    """Check an owner or a reason. Printable ASCII keeps the ledger's lines canonical."""
    if not (isinstance(text, str) and len(text) <= 256 and text.isascii() and text.isprintable()):
        message = f"{setting} is {text!r:.300}; give at most 256 characters of printable ASCII"
        raise ConfigError(message, setting=setting, values={"argument": text})
    return _plain(text)


def _plain(text: str) -> str:
    """Return the base value of a subclass, such as an enum's member or NumPy's string."""
    return str.__str__(text)
