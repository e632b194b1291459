"""`encode`: the engine's bytes with their token, or its refusal as a public error."""

from collections.abc import Callable
from typing import Any

from canonrep.codec import engines
from canonrep.codec.messages import refusal_error
from canonrep.codec.policy import Policy
from canonrep.codec.profiles import DEFAULT_LIMIT, MAX_DEPTH, PYTHON, checked_limit, profile_named
from canonrep.codec.seam import Refusal

_USUAL_POLICY = Policy(PYTHON)
_USUAL_TERMS = _USUAL_POLICY.terms()


def encode(
    value: object,
    *,
    limit: int = DEFAULT_LIMIT,
    profile: str = "python",
    coerce: bool = False,
    default: Callable[[Any], object] | None = None,
) -> bytes:
    """Return `value` as canonical JSON, tagged so that `persist` need not encode it again.

    `limit` counts output bytes. `coerce=True` writes what JSON cannot hold (NaN, keys that are
    not strings, surrogates) as strings. `default` is given each value of an unknown type, and
    returns what to write for it.

    Raises `EncodeError` or `TooLargeError`, with the path of the value.
    """
    if limit is not DEFAULT_LIMIT:
        limit = checked_limit(limit)
    if profile != "python" or coerce or default is not None:
        return encode_with(value, limit, Policy(profile_named(profile), coerce, default))
    # `encode_with`, written out: for a small report the extra call is a tenth of the time.
    try:
        return engines.active.encode(value, limit, _USUAL_POLICY, _USUAL_TERMS)
    except Refusal as refusal:
        raise refusal_error(refusal, limit, MAX_DEPTH) from refusal.__cause__


def encode_with(value: object, limit: int, policy: Policy) -> bytes:
    """`encode`, under any policy."""
    try:
        return engines.active.encode(value, limit, policy, policy.terms())
    except Refusal as refusal:
        raise refusal_error(refusal, limit, policy.max_depth) from refusal.__cause__
