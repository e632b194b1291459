"""What may continue a run: the `resume` modes, and the comparison of configs and of launches."""

import enum
import glob
import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from canonrep.errors import ConfigError
from canonrep.formats.envelope import seconds_between
from canonrep.formats.manifests import Manifest, differing_fields, field_digest
from canonrep.runs.run_state import StoredLaunch

_MODES = ("auto", "never", "must", "allow")
_MOST_NAMED = 20
_SAME_LAUNCH_SECONDS = 600  # The nodes of one launch open their spools within this time.

# Names that say where to resume, wherever they stand in a config.
_RESUME = (
    r"(auto_?)?resume(_training)?(_from(_\w+)?)?"
    r"|resume_(path|dir|file|checkpoint|ckpt|step|epoch|iter|run|id)(_(path|dir|id))?"
)
# These mean something else in another group: `vae.ckpt_path` picks a model, and `env.max_steps`
# is the length of an episode. `num_steps` and `n_steps` are left out: PPO's rollout has them.
_START = (
    r"(ckpt|checkpoint)_path|(load|from)_(ckpt|checkpoint)|restore_(from|path|file)|continue_from"
    r"|(start|initial)_(epoch|step|iter)"
)
_LENGTH = (
    r"((max|total|num|n)_)?(train(ing)?_)?(epochs|iters|iterations|updates)"
    r"|((max|total)_|((max|total|num|n)_)?train(ing)?_)?steps"
    r"|max_(epoch|iter|step|update|time)|total_timesteps"
)
_TRAINING_GROUPS = r"args|hparams|user|config|cfg|train|training|trainer|fit|run|checkpoint"
_RESUME_OR_LENGTH = re.compile(
    rf"(.*\.)?({_RESUME})|(({_TRAINING_GROUPS})\.)*({_START}|{_LENGTH}|resume\.(path|dir|step))",
    re.IGNORECASE,
)


class ConfigFields(Protocol):
    """A config as a manifest keeps it: a digest for each field, by its dotted name."""

    fields: dict[str, str]
    may_differ: list[str]

    def differences(self, fields: dict[str, str], may_differ: Iterable[str]) -> list[str]:
        """Name the fields that differ from a recorded config, less those that either frees."""


class ResumeRule(NamedTuple):
    """A Reporter's `resume`. The callbacks set the rest, for configs that a framework writes."""

    mode: str
    # The ranks of a launch need not agree. A field on which they did not is free in the next.
    ranks_may_differ: bool = False
    # In these groups, a setting that only one of two configs has is no difference: the framework
    # adds settings as it trains and saves, and from one version to the next.
    open_groups: tuple[str, ...] = ()
    # An evaluation is compared loosely, so it passes on the config of the attempt before it.
    keeps_config: bool = False

    def require_reuse(self, is_reuse: bool, run: str, spool: Path) -> None:
        if self.mode == "never" and is_reuse:
            problem = "already exists, and resume is 'never'; give this run another name"
        elif self.mode == "must" and not is_reuse:
            problem = "has no earlier attempt, and resume is 'must'; check the name and the spool"
        else:
            return
        message = f"run {run} in {spool} {problem}, or pass resume='auto'"
        raise ConfigError(message, setting="resume", values={"argument": self.mode})

    def changes(
        self, config: ConfigFields, manifest: Manifest, excused: Iterable[str] = ()
    ) -> list[str]:
        """Name the fields in which `config` is not the manifest's, apart from the `excused`."""
        free = [*manifest.may_differ, *map(glob.escape, excused)]
        free += _one_sided(config.fields, manifest.config, self.open_groups)
        names = config.differences(manifest.config, free)
        return _without_resuming(names, config.fields, manifest.config)


def resume_rule(resume: object) -> ResumeRule:
    rule = resume if isinstance(resume, ResumeRule) else ResumeRule(resume)  # type: ignore[arg-type]
    if rule.mode not in _MODES:
        raise ConfigError(
            f"resume is {rule.mode!r}; use 'auto', 'never', 'must' or 'allow'",
            setting="resume",
            values={"argument": rule.mode},
        )
    return rule


def field_list(names: list[str]) -> str:
    shown = ", ".join(ascii(name)[1:-1] for name in names[:_MOST_NAMED])
    return shown + (f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else "")


def another_config(
    names: list[str], config: ConfigFields, manifest: Manifest, rank: int, spool: Path
) -> ConfigError:
    return ConfigError(
        f"run {manifest.name or manifest.run} in {spool} has another config: attempt "
        f"{manifest.attempt} and this process (rank {rank}) differ in {field_list(names)}; "
        "give this job another name with run=, list those fields in may_differ=, "
        "or pass resume='allow' to go on as a new attempt",
        setting="config",
        values={
            "manifest": {name: manifest.config.get(name) for name in names},
            "argument": {name: config.fields.get(name) for name in names},
        },
    )


def says_where_or_how_long(name: str) -> bool:
    """Tell whether a field only says where to resume, or how long to train."""
    return bool(_RESUME_OR_LENGTH.fullmatch(name.replace("-", "_")))


def _without_resuming(names: list[str], ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [
        name
        for name in names
        if not says_where_or_how_long(name)
        # nanoGPT's `init_from` is free as "resume", but not between "gpt2" and "gpt2-xl".
        and field_digest(name.split("."), "resume") not in (ours.get(name), theirs.get(name))
    ]


def _one_sided(ours: Iterable[str], theirs: Iterable[str], groups: Collection[str]) -> list[str]:
    """Return a pattern for each setting of these groups that only one of two configs has."""

    def settings(fields: Iterable[str]) -> set[str]:
        paths = (name.split(".", 2)[:2] for name in fields)  # "args.fsdp" of "args.fsdp.version"
        return {".".join(path) for path in paths if len(path) == 2 and path[0] in groups}

    return [*map(glob.escape, settings(ours) ^ settings(theirs))]


class Relation(enum.Enum):
    SAME_LAUNCH = "two nodes of one launch, or two copies of one"
    NEXT_ATTEMPT = "the later one continues the earlier"
    OTHER_RUN = "they share only their name"


def relation(one: StoredLaunch, other: StoredLaunch) -> Relation:
    """Compare two launches that have one run's name in different spools."""
    earlier, later = sorted((one, other), key=lambda launch: launch.began)
    first, second = earlier.manifest, later.manifest
    free = [*first.may_differ, *second.may_differ, *map(glob.escape, one.unshared + other.unshared)]
    free += _one_sided(first.config, second.config, first.open_groups + second.open_groups)
    names = differing_fields(first.config, second.config, free)
    is_same_config = not _without_resuming(names, first.config, second.config)
    if first == second or _are_nodes_of_one_launch(earlier, later, is_same_config):
        return Relation.SAME_LAUNCH
    if is_same_config and earlier.last_seen <= later.began:
        return Relation.NEXT_ATTEMPT
    return Relation.OTHER_RUN


def _are_nodes_of_one_launch(one: StoredLaunch, other: StoredLaunch, is_same_config: bool) -> bool:
    first, second = one.manifest, other.manifest
    if (first.world_size, first.requeues) != (second.world_size, second.requeues):
        return False
    if first.world_size == 1 or one.ranks & other.ranks:
        return False
    # No sign is sure alone. Launches at one address have one key, a node with a new spool counts
    # attempts from 1, and a node's clock can be wrong.
    has_same_key = first.launch == second.launch
    is_near = abs(seconds_between(one.began, other.began, math.inf)) < _SAME_LAUNCH_SECONDS
    signs = has_same_key + (first.attempt == second.attempt) + is_near
    return signs >= 2 and (has_same_key or is_same_config)
