"""Finds out how a run ended, and which rank the others followed."""

from canonrep.analysis.triage import wording
from canonrep.analysis.triage.diagnosis import glance, glance_at, triage
from canonrep.analysis.triage.fates import STATES
from canonrep.analysis.triage.verdict import Culprit, Glance, Rank, Verdict

__all__ = [
    "STATES",
    "Culprit",
    "Glance",
    "Rank",
    "Verdict",
    "glance",
    "glance_at",
    "triage",
    "wording",
]
