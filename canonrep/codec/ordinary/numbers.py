"""Reads a JSON number, and refuses one that would come out as a different number.

Rounding a decimal to the nearest double is how every reader takes a float, and is no change.
"""

import math
from decimal import Decimal

from canonrep.codec import spelling
from canonrep.codec.profiles import MAX_INT_CHARS, MAX_SAFE_INT, RFC8785


class Unfit(ValueError):
    """A number has no faithful value. The argument is the reason."""


def read_float(token: str) -> float:
    value = float(token)
    if value == 0:
        if token.lower().partition("e")[0].strip("-0."):
            raise Unfit("underflow")
    elif math.isinf(value):
        raise Unfit("overflow")
    return value


def read_int(token: str) -> int:
    if len(token) > MAX_INT_CHARS:
        raise Unfit("digits")
    return spelling.read_int(token)


def read_rfc8785_int(token: str) -> int | float:
    """Return a wide integer as a float if that keeps its digits, as it does for 10**20."""
    value = read_int(token)
    if abs(value) <= MAX_SAFE_INT:
        return value
    near = float(token)
    if math.isfinite(near) and Decimal(spelling.spell_float(near, RFC8785)) == value:
        return near
    return value
