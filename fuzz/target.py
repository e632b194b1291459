"""The atheris target. The first byte of an input says how to read the rest."""

import json
import struct
import sys

import atheris
import numpy as np

import canonrep
from fuzz import oracle

DTYPES = [order + code for order in "<>" for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()]


class Text(str):
    pass


def draw_text(source):
    size = source.ConsumeIntInRange(0, 40)
    kind = source.ConsumeIntInRange(0, 3)
    if kind == 0:
        return source.ConsumeBytes(size).decode("latin-1")
    text = source.ConsumeUnicode(size)
    return Text(text) if kind == 1 else text * (150 if kind == 2 and size == 40 else 1)


def draw_array(source):
    dtype = np.dtype(source.PickValueInList(DTYPES))
    shape = [source.ConsumeIntInRange(0, 3) for _ in range(source.ConsumeIntInRange(1, 3))]
    size = int(np.prod(shape)) * dtype.itemsize
    raw = source.ConsumeBytes(size + 1).ljust(size + 1, b"\0")
    array = np.frombuffer(raw, dtype, offset=1).reshape(shape)
    return source.PickValueInList([array, array.T, array[::-1]])


def draw(source, depth=0):
    def several(make):
        return [make() for _ in range(source.ConsumeIntInRange(0, 5))]

    def inner():
        return draw(source, depth + 1)

    def records():
        keys = several(lambda: draw_text(source))
        return several(lambda: {key: inner() for key in keys})

    def nest():
        value = inner()
        wrap = source.PickValueInList([lambda x: [x], lambda x: (x,), lambda x: {"": x}])
        for _ in range(source.ConsumeIntInRange(0, 260) if depth < 2 else 1):
            value = wrap(value)
        return value

    makers = [
        lambda: source.PickValueInList([None, True, False, (), b""]),
        lambda: source.ConsumeInt(source.ConsumeIntInRange(1, 9)),
        lambda: struct.unpack("d", source.ConsumeBytes(8).ljust(8, b"\0"))[0],
        lambda: draw_text(source),
        lambda: draw_array(source),
        lambda: several(inner),
        lambda: tuple(several(inner)),
        lambda: dict(several(lambda: (source.ConsumeInt(1), inner()))),
        records,
        nest,
        lambda: [source.ConsumeInt(3) for _ in range(source.ConsumeIntInRange(0, 40))],
    ]
    return source.PickValueInList(makers if depth < 5 else makers[:5])()


def run_one(data):
    mode, rest = data[0] % 3 if data else 0, data[1:]
    if mode == 0:
        return oracle.assert_scans_rightly(rest)
    source = atheris.FuzzedDataProvider(rest)
    limit = source.ConsumeIntInRange(0, 400) if data[0] & 64 else 2**20
    try:
        value = draw(source) if mode == 1 else json.loads(rest)
    except (ValueError, RecursionError):
        return None
    profile = oracle.PROFILES[data[0] >> 7]
    oracle.assert_encodes_alike(value, limit, profile, coerce=bool(data[0] & 32))
    encoded = oracle.outcome(oracle.NATIVE, canonrep.encode, value, profile=profile)
    if mode == 2 and isinstance(encoded, bytes):
        assert encoded == oracle.reference(value, profile)
    return None


if __name__ == "__main__":
    atheris.Setup(sys.argv, run_one)
    atheris.Fuzz()
