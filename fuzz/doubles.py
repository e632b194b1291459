"""Compares the native engine's floats with `repr`: python -m fuzz.doubles [COUNT]"""

import sys

import numpy as np

import canonrep
from fuzz.oracle import reference


def boundaries():
    """Every power of two and of ten, small multiples of the least double, and their neighbours."""
    powers = [2.0**n for n in range(-1074, 1024)] + [float(f"1e{n}") for n in range(-323, 309)]
    bits = np.array(powers).view(np.int64)[:, None] + np.arange(-3, 4)
    values = np.concatenate([bits[bits >= 0], np.arange(5000)]).view(np.float64)
    return np.concatenate([values, -values, [sys.float_info.max]])


def batch(rng, size):
    """Random bits, and the kinds that come nearer to ties: narrow floats, short decimals, ints."""
    part = size // 8
    decimals = zip(
        (rng.integers(1, 10**17, part) // 10 ** rng.integers(0, 17, part)).tolist(),
        rng.integers(-330, 290, part).tolist(),
        strict=True,
    )
    values = np.concatenate(
        [
            rng.integers(0, 0x7FF << 52, size - 4 * part).view(np.float64),
            rng.integers(0, 0xFF << 23, part, dtype=np.int32).view(np.float32),
            rng.normal(size=part) * 10.0 ** rng.integers(-8, 23, part),
            rng.integers(0, 2**53, part) * 2.0 ** rng.integers(-12, 24, part),
            [float(f"{digits}e{exponent}") for digits, exponent in decimals],
        ]
    )
    return values * rng.choice([-1.0, 1.0], size)


def compare(values):
    data = canonrep.encode(values, limit=2**30)
    if data != reference(values.tolist()):
        wrong = next(x for x in values.tolist() if canonrep.encode(x) != reference(x))
        raise AssertionError(f"{wrong!r} was written as {canonrep.encode(wrong)!r}")
    canonrep.check(data, limit=2**30)
    return len(values)


if __name__ == "__main__":
    wanted = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000_000
    rng = np.random.default_rng()
    edges, done = compare(boundaries()), 0
    while done < wanted:
        done += compare(batch(rng, min(wanted - done, 1_000_000)))
    print(f"{edges:,} boundary and {done:,} random doubles equal repr ({canonrep.engine()} engine)")
