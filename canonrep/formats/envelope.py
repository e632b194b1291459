"""The envelope of report format 1. A later release may add a field with a default, and no more."""

import time
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from canonrep.formats.versions import unknown_format

FORMAT = 1
# After a change of any other reason, part of the payload is missing.
HARMLESS = frozenset({"non_finite", "key_type", "surrogate", "converted", "redacted"})

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]{6}Z$"


class Change(Struct, frozen=True):
    """One place where the stored payload is not what the caller gave. `$` is the payload."""

    path: str
    reason: str


class _Envelope(Struct, frozen=True, kw_only=True):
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


class Report(_Envelope, frozen=True, kw_only=True):
    """What a `Reporter` stores. Read one with `validate(data, schema=Report)`."""

    changes: list[Change]
    changes_total: int
    payload: Any

    def __post_init__(self) -> None:
        if problem := unknown_format("this report", self.format, FORMAT):
            raise ValueError(problem)  # msgspec turns it into a validation error.


class RawReport(_Envelope, frozen=True, gc=False, kw_only=True):
    """A report whose `changes` and `payload` are still JSON text, so it is cheap to read."""

    time: Annotated[str, Meta(pattern=_TIME)]
    changes: Raw
    changes_total: int
    payload: Raw
    reached: int | None = None  # As in a `Row`.


class _LaterReport(Struct):
    """Enough to tell an envelope of a later format from a user's document with a "format" key."""

    format: Annotated[int, Meta(gt=FORMAT)]
    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}$")]
    run: str
    kind: str


_decode_raw = msgspec.json.Decoder(RawReport).decode
_decode_later = msgspec.json.Decoder(_LaterReport).decode


def envelope_of(data: bytes) -> RawReport | None:
    """Return None for a document with no envelope. Raise `ValueError` for a later format."""
    report: RawReport | _LaterReport
    try:
        report = _decode_raw(data)
        if report.format <= FORMAT:
            return report if report.format == FORMAT else None
    except msgspec.ValidationError:
        try:
            report = _decode_later(data)
        except msgspec.ValidationError:
            return None
    raise ValueError(unknown_format("this report", report.format, FORMAT))


def timestamp(time_us: int) -> str:
    """Spell microseconds since the epoch as `YYYY-MM-DDTHH:MM:SS.ffffffZ`."""
    seconds, fraction = divmod(time_us, 10**6)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:06d}Z"


def parse_timestamp(text: str) -> int:
    """Read what `timestamp` spelled. Raise `ValueError` for other text."""
    return (datetime.fromisoformat(text).replace(tzinfo=UTC) - _EPOCH) // timedelta(microseconds=1)


def seconds_between(earlier: str, later: str, unknown: float = 0.0) -> float:
    """Return `unknown` if either is no time, as in a report that other code wrote."""
    try:
        return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()
    except (TypeError, ValueError):
        return unknown


def now_us() -> int:
    return time.time_ns() // 1000
