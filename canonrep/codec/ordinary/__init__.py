"""Ordinary JSON, however it was saved, to canonical bytes. Takes bytes or streams, not paths."""

from canonrep.codec.ordinary.documents import canonicalize, canonicalize_each

__all__ = ["canonicalize", "canonicalize_each"]
