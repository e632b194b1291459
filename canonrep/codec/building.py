"""Builds Python values from bytes that have passed a scan.

`wide` is the scan's word that an integer may be more than orjson reads rightly.
"""

import mmap
import sys
from typing import Any

import msgspec
import orjson

from canonrep.codec.encoding import encode
from canonrep.codec.mismatches import mismatch
from canonrep.codec.profiles import MAX_INT_CHARS, MAX_SAFE_INT, PYTHON, Profile
from canonrep.codec.spelling import read_int

# The most memory that a byte of input can take: the parser's own buffer, and nested empty lists.
_WORST_GROWTH = 64


def build(data: bytes, profile: Profile, wide: bool) -> Any:
    if _has_room(len(data) * _WORST_GROWTH + 2**21):
        if not wide:
            return orjson.loads(memoryview(data))
        if not profile.rfc8785 and not 0 < sys.get_int_max_str_digits() < MAX_INT_CHARS:
            return msgspec.json.decode(data)
    import json

    return json.loads(data.decode(), parse_int=_as_double if profile.rfc8785 else read_int)


def build_as(schema: Any, data: bytes, profile: Profile, wide: bool) -> Any:
    if wide and profile.rfc8785:
        # The python profile spells those whole numbers as the floats that they are.
        data = encode(build(data, profile, wide), limit=sys.maxsize)
    try:
        return msgspec.json.decode(data, type=schema)
    except msgspec.ValidationError as error:
        raise mismatch(str(error), schema, build(data, PYTHON, wide)) from None


def _as_double(digits: str) -> int | float:
    value = read_int(digits)
    return value if abs(value) <= MAX_SAFE_INT else float(digits)


def _has_room(size: int) -> bool:
    """Ask for `size` bytes and give them back untouched.

    orjson ends the process when an allocation fails, where the standard library raises.
    """
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except (OSError, MemoryError, OverflowError):
        return False
    return True
