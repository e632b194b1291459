"""What the engines and the code around them hand to each other.

An engine writes JSON's own types. For anything else it asks a `Policy`, which both engines share.
"""

from collections.abc import Iterable
from typing import Any

from canonrep.codec.paths import Step

# The open containers, outermost first: each as the caller gave it, and the step taken into it.
Trail = tuple[tuple[object, Step], ...]

# Why a scan stopped, at which byte, and the steps to there: an index, or a key's JSON text.
Fault = tuple[str, int, list[int | bytes]]

# What the native encoder would otherwise look up on every call: whether the profile is rfc8785,
# the greatest depth, whether any key can be a secret, and the mark that tags the result.
Terms = tuple[bool, int, bool, dict[str, Any]]


class Refusal(Exception):
    """The value at the end of `trail` cannot be written. Never leaves the codec."""

    def __init__(self, reason: str, trail: Trail = (), advice: str = "") -> None:
        self.reason = reason
        self.trail = trail
        self.advice = advice


class Elements:
    """A JSON array whose items are made one at a time, so that no copy of it is ever whole."""

    __slots__ = ("items", "length")

    def __init__(self, length: int, items: Iterable[object]) -> None:
        self.length = length
        self.items = items


class Numbers:
    """An exact ndarray of bools, integers or floats, with one axis or more, to read in place."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array


class Digits:
    """The spelling of an integer that is too wide for an engine's own arithmetic."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text
