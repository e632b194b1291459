"""Bytes to disk and back. Nothing in this package knows of trainers."""

from canonrep.store.budget import Budget
from canonrep.store.spool import Spool, persist

__all__ = ["Budget", "Spool", "persist"]
