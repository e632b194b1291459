"""Where a run keeps its own files, below `.canonrep/side/` of a spool.

runs/<run>/attempt-<n>.json        the manifest of an attempt, created once
runs/<run>/attempt-<n>/rank-<r>    a rank's progress record, written over in place
runs/<run>/rank-<r>.lock           locked while a process is that rank
runs/<run>/tags-<hash>.json        one change to the run's tags or note

These serve only the ranks that claim a place in the run:

runs/<run>/opening.lock            locked while a rank creates the next attempt
runs/<run>/latest-attempt          a record of that attempt's number
runs/<run>/attempt-<n>/live.lock   every live rank of the attempt holds a shared lock on it
runs/<run>/attempt-<n>/agent-<id>  the restart count at which a torchrun agent's workers joined
runs/<run>/attempt-<n>/unshared    the config's fields on which the ranks did not agree

`requeues.py` has the files under jobs/.
"""

from collections.abc import Iterator

from canonrep.errors import SpoolError
from canonrep.store import SideFolder, Spool, Tree, store_of

RUNS = "runs"
OPENING_LOCK = "opening.lock"
LATEST_ATTEMPT = "latest-attempt"
LIVE_LOCK = "live.lock"
UNSHARED_FIELDS = "unshared"


def runs_folder(spool: Spool) -> SideFolder:
    return store_of(spool).side(RUNS)


def run_trees(spool: Spool) -> Iterator[tuple[str, Tree | SpoolError]]:
    """Read every run's files in one walk, but for those that only serve a rank's claim."""
    return runs_folder(spool).trees(left_out=(LATEST_ATTEMPT, LIVE_LOCK, OPENING_LOCK))


def run_folder(spool: Spool, run: str) -> SideFolder:
    return runs_folder(spool).child(run)


def attempt_folder(spool: Spool, run: str, attempt: int) -> SideFolder:
    return runs_folder(spool).child(run, attempt_name(attempt))


def attempt_name(attempt: int) -> str:
    return f"attempt-{attempt}"


def manifest_name(attempt: int) -> str:
    return f"attempt-{attempt}.json"


def manifest_path(run: str, attempt: int) -> str:
    """Say where a manifest is, from the top of its spool."""
    return f".canonrep/side/runs/{run}/{manifest_name(attempt)}"


def progress_name(rank: int) -> str:
    return f"rank-{rank}"


def lock_name(rank: int) -> str:
    return f"rank-{rank}.lock"


def agent_name(agent: str) -> str:
    return f"agent-{agent}"
