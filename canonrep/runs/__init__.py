"""Who is running: launchers, claims on a rank, and each run's last known state."""

from canonrep.runs import removals, snapshots
from canonrep.runs.claims import RUN_VARIABLE, Claim, Claimant, named_run
from canonrep.runs.imported_runs import ImportedRun, imported_sources
from canonrep.runs.launchers import Launch, find_launch
from canonrep.runs.names import checked_name, owner_of, parse_owner, run_id
from canonrep.runs.processes import is_importing_main
from canonrep.runs.repair import DamagedManifest, damaged_manifests, restore_manifest
from canonrep.runs.requeues import forget_in_jobs
from canonrep.runs.resuming import Relation, ResumeRule, relation
from canonrep.runs.run_files import attempt_folder, run_trees, runs_folder
from canonrep.runs.run_state import (
    STALE_COPY_SECONDS,
    CopiedRun,
    EndedRun,
    LiveRun,
    RunState,
    StoredLaunch,
    live_run,
    live_runs,
    may_still_live,
)
from canonrep.runs.snapshots import list_kept, read_kept
from canonrep.runs.tags import (
    TagsAndNote,
    add_launch_tags,
    change_tags,
    checked_tags,
    tags_and_note,
)

__all__ = [
    "RUN_VARIABLE",
    "STALE_COPY_SECONDS",
    "Claim",
    "Claimant",
    "CopiedRun",
    "DamagedManifest",
    "EndedRun",
    "ImportedRun",
    "Launch",
    "LiveRun",
    "Relation",
    "ResumeRule",
    "RunState",
    "StoredLaunch",
    "TagsAndNote",
    "add_launch_tags",
    "attempt_folder",
    "change_tags",
    "checked_name",
    "checked_tags",
    "damaged_manifests",
    "find_launch",
    "forget_in_jobs",
    "imported_sources",
    "is_importing_main",
    "list_kept",
    "live_run",
    "live_runs",
    "may_still_live",
    "named_run",
    "owner_of",
    "parse_owner",
    "read_kept",
    "relation",
    "removals",
    "restore_manifest",
    "run_id",
    "run_trees",
    "runs_folder",
    "snapshots",
    "tags_and_note",
]
