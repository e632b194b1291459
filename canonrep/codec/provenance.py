"""The mark that lets `persist` trust the spelling of bytes that our encoder wrote.

Bytes are trusted only with the exact type and one of this module's own tokens. Anything made
from them (a copy, a slice, a pickle) is plain `bytes`.
"""

from typing import Any

from canonrep.codec.profiles import PROFILES, Profile

# Raise this when the encoder's guarantees change, so that no older mark can claim the new ones.
_SEMANTICS = 1


class Token:
    __slots__ = ("profile", "semantics")

    def __init__(self, profile: Profile, semantics: int) -> None:
        self.profile = profile
        self.semantics = semantics


TOKENS = {profile: Token(profile, _SEMANTICS) for profile in PROFILES.values()}

# All bytes of a profile share one instance dict: making one each would slow a small encode.
MARKS = {profile: {"_token": token} for profile, token in TOKENS.items()}


class Encoded(bytes):
    """Canonical JSON, as `canonrep.encode` returned it."""

    _token: Token | None = None

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"bytes have no attribute {name!r} to change")

    __delattr__ = __setattr__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


def tag(data: bytes, profile: Profile) -> Encoded:
    """Vouch for bytes that were put together from the encoder's own output."""
    tagged = Encoded(data)
    object.__setattr__(tagged, "__dict__", MARKS[profile])
    return tagged


def profile_of(data: object) -> Profile | None:
    """Return the profile that `data` was encoded under, or None unless it is tagged."""
    if type(data) is Encoded:
        for profile, token in TOKENS.items():
            if data._token is token:
                return profile
    return None
