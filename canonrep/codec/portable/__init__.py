"""The encoder and the scanner in plain Python: the definition that the native engine follows."""

from canonrep.codec.portable.encoder import encode
from canonrep.codec.portable.scanner import scan

__all__ = ["encode", "scan"]
