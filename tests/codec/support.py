import subprocess
import sys
import textwrap

import pytest

import canonrep


def text_of(value, **options):
    return canonrep.encode(value, **options).decode().removesuffix("\n")


def refusal(value, kind=canonrep.EncodeError, **options):
    with pytest.raises(kind) as caught:
        canonrep.encode(value, **options)
    return caught.value


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def run_python(script, *flags):
    command = [sys.executable, *flags, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result
