"""Format 1 of a report: the envelope, and the payloads of the library's own kinds.

These are stored formats. A later release may add a field with a default, and nothing else.
Payload fields that a small `limit` can crowd out have defaults, so a payload always decodes.
"""

import time
from typing import Any, ClassVar

from msgspec import Struct

FORMAT = 1


class Change(Struct, frozen=True):
    """One place where the stored payload is not what the caller gave. `$` is the payload."""

    path: str
    reason: str


class Report(Struct, frozen=True, kw_only=True):
    """What a `Reporter` stores. Read one with `validate(data, schema=Report)`."""

    format: int
    id: str
    run: str
    attempt: int
    rank: int
    world_size: int
    host: str
    pid: int
    seq: int
    time: str
    kind: str
    step: int | None
    complete: bool
    changes: list[Change]
    changes_total: int
    payload: Any

    def __post_init__(self) -> None:
        require_known_format(self.format, "report")


class Stats(Struct, frozen=True):
    """What became of a process's reports. Each is in one of `stored`, `omitted` and `failed`."""

    stored: int = 0
    degraded: int = 0  # Those of `stored` that are not complete.
    omitted: int = 0
    failed: int = 0
    undelivered: int = 0  # Those of `stored` for which the sink raised.


class Frame(Struct, frozen=True):
    file: str
    line: int
    function: str
    code: str = ""


class Cause(Struct, frozen=True):
    type: str
    message: str


class Memory(Struct, frozen=True):
    """`host_memory()`, in bytes."""

    total: int | None = None
    available: int | None = None
    reclaimable: int | None = None


class Payload(Struct, frozen=True, kw_only=True):
    """The payload of one of the library's kinds. The field `SLOT` holds the caller's value."""

    KIND: ClassVar[str]
    SLOT: ClassVar[str | None] = None
    PRIORITY: ClassVar[str] = "routine"


class Start(Payload, frozen=True, kw_only=True):
    KIND = "start"
    SLOT = "config"

    config: Any = None
    versions: dict[str, str] = {}


class End(Payload, frozen=True, kw_only=True):
    KIND = "end"

    status: str
    seconds: float = 0.0
    failures: int = 0
    stats: Stats = Stats()
    phase: str | None = None
    phases: dict[str, float] = {}


class Failure(Payload, frozen=True, kw_only=True):
    KIND = "failure"
    SLOT = "details"
    PRIORITY = "failure"

    type: str
    out_of_memory: bool = False
    signal: str | None = None
    message: str = ""
    phase: str | None = None
    seconds: float = 0.0
    memory: Memory | None = None
    frames_total: int = 0
    frames: list[Frame] = []
    causes: list[Cause] = []
    phases: dict[str, float] = {}
    details: Any = None


class EstimateMiss(Payload, frozen=True, kw_only=True):
    """A number that is not finite is stored as its name, which `float()` reads."""

    KIND = "estimate_miss"
    SLOT = "inputs"

    name: str
    predicted: int | float | str
    observed: int | float | str
    partial: bool
    threshold_pct: float = 0.0
    error_pct: float | None = None
    estimator_sha256: str | None = None
    estimator: str | None = None
    inputs: Any = None


class Log(Payload, frozen=True, kw_only=True):
    KIND = "canonrep.log"
    SLOT = "values"

    values: Any = None


class Checkpoint(Payload, frozen=True, kw_only=True):
    KIND = "canonrep.checkpoint"
    SLOT = "path"

    path: str | None = None


class NonFinite(Payload, frozen=True, kw_only=True):
    KIND = "canonrep.non_finite"
    SLOT = "values"
    PRIORITY = "failure"

    values: Any = None


PAYLOADS: dict[str, type[Payload]] = {
    payload.KIND: payload
    for payload in (Start, End, Failure, EstimateMiss, Log, Checkpoint, NonFinite)
}


def require_known_format(number: int, what: str) -> None:
    """Raise what msgspec turns into a validation error, unless this release reads `number`."""
    if number != FORMAT:
        raise ValueError(
            f"this is a {what} of format {number}, and this release of canonrep reads format "
            f"{FORMAT}; upgrade canonrep"
        )


def timestamp(time_us: int) -> str:
    """Spell microseconds since the epoch as `YYYY-MM-DDTHH:MM:SS.ffffffZ`."""
    seconds, fraction = divmod(time_us, 10**6)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:06d}Z"


def now_us() -> int:
    return time.time_ns() // 1000
