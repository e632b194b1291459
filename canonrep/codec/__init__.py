"""Values to canonical bytes and back. Nothing in this package touches a file."""

from canonrep.codec.checking import admit, check, validate
from canonrep.codec.encoding import encode
from canonrep.codec.engines import engine
from canonrep.codec.profiles import DEFAULT_LIMIT

__all__ = ["DEFAULT_LIMIT", "admit", "check", "encode", "engine", "validate"]
