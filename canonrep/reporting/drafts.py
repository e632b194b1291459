"""From a payload to a report's bytes.

A draft holds the encoded payload, so nothing that the caller does later can reach it. Rendering
puts the envelope around those bytes, and can wait for another thread.
"""

import copy
import functools
import itertools
import os
import socket
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from canonrep.codec import encode
from canonrep.codec.profiles import PYTHON, checked_limit
from canonrep.codec.provenance import tag
from canonrep.codec.spelling import spell_surrogates
from canonrep.errors import ConfigError
from canonrep.reporting.changes import Changes
from canonrep.reporting.envelope import FORMAT, PAYLOADS, Payload, now_us, timestamp
from canonrep.reporting.fitting import Fitter, Members, Piece, nothing
from canonrep.reporting.secrets import Secrets

# Quotes inside strings are escaped, so no value can hold this.
_GAP = b',"payload":null,'
_LONGEST_KIND = 128
_LEAST_ROOM = 64


class Author(NamedTuple):
    """The envelope's fields that are the same in each report of a Reporter."""

    run: str
    attempt: int
    rank: int
    world_size: int
    host: str


class Draft(NamedTuple):
    id: str
    time_us: int
    seq: int
    kind: str
    step: int | None
    priority: str
    payload: bytes
    changes: Changes
    limit: int
    size: int  # Near the size of the report, leaving out its list of changes.


class Drafter:
    def __init__(self, author: Author, limit: int, secrets: Secrets) -> None:
        self.limit = limit
        self._author = author._asdict()
        self.secrets = secrets
        self._fitter = Fitter(secrets)
        self._seq = itertools.count()
        self.overhead = envelope_size(author)

    def for_trial(self) -> "Drafter":
        """Return a drafter whose drafts leave no gap in this one's sequence."""
        trial = copy.copy(self)
        trial._seq = itertools.count()
        return trial

    def report(
        self, kind: str, step: int | None, payload: object, keep: Iterable[object] = ()
    ) -> Draft:
        """Draft a caller's report. `payload` may be the `Piece` that stands in for one."""
        room = self.limit - self.overhead
        kind, size = _user_kind(kind, room - len("null"))
        try:
            piece = (
                payload if type(payload) is Piece else self._fitter.fit(payload, room - size, keep)
            )
        except MemoryError:
            piece = nothing("out_of_memory")
        return self._draft(kind, step, "routine", piece, self.limit)

    def record(self, record: Payload, step: int | None, limit: int | None = None) -> Draft:
        """Draft one of the library's own, within `limit` if that leaves room for its gist."""
        if limit is None or not self.overhead + 2 * _LEAST_ROOM <= limit <= self.limit:
            limit = self.limit
        room = limit - self.overhead - len(record.KIND)
        try:
            piece = self._fit_record(record, room)
        except MemoryError:
            piece = nothing("out_of_memory")
        return self._draft(record.KIND, step, record.PRIORITY, piece, limit)

    def emptied(self, draft: Draft) -> Draft:
        """Return the draft without its payload, for when there is no memory to store that."""
        data, changes, _ = nothing("out_of_memory")
        return draft._replace(id=_new_id(), payload=data, changes=changes, size=self.overhead)

    def render(self, draft: Draft) -> bytes:
        changes = draft.changes
        envelope = {
            **self._author,
            "format": FORMAT,
            "id": draft.id,
            "pid": os.getpid(),
            "seq": draft.seq,
            "time": timestamp(draft.time_us),
            "kind": draft.kind,
            "step": draft.step,
            "complete": changes.complete,
            "changes": [],
            "changes_total": changes.total,
            "payload": None,
        }
        shell = encode(envelope)
        if changes.total:
            room = draft.limit - len(shell) - len(draft.payload) + len("null\n")
            shell = encode(envelope | {"changes": changes.listed(room)})
        head, _, tail = shell.partition(_GAP)
        payload = memoryview(draft.payload)[:-1]
        return tag(b"".join([head, b',"payload":', payload, b",", tail]), PYTHON)

    def _draft(self, kind: str, step: int | None, priority: str, piece: Piece, limit: int) -> Draft:
        data, changes, _ = piece
        seq, size = next(self._seq), self.overhead + len(data)
        return Draft(_new_id(), now_us(), seq, kind, step, priority, data, changes, limit, size)

    def _fit_record(self, record: Payload, room: int) -> Piece:
        """Fit the library's fields first, cut short if need be, and then the caller's value.

        What comes out still matches the record's Struct, or is null.
        """
        changes = Changes()
        members = Members(room, changes)
        for field in _fields(type(record)):
            key, value = field.name, getattr(record, field.name)
            if key == record.SLOT:
                continue
            piece, is_whole = _shortened(key, value, members.room)
            if not is_whole:
                changes.add("too_large", (key,))
            if isinstance(piece, Piece):
                members.add(key, piece)
            elif field.required:
                return nothing("too_large")
        if record.SLOT:
            head = b'{"%s":' % record.SLOT.encode()
            room = members.room - len(head) - len("}")
            if room < len("null"):
                changes.add("too_large", (record.SLOT,))
            else:
                slot = self._fit_slot(record.SLOT, getattr(record, record.SLOT), room)
                data = b"".join([head, memoryview(slot.data)[:-1], b"}\n"])
                members.add(record.SLOT, slot._replace(data=data))
        return members.joined()

    def _fit_slot(self, key: str, value: object, room: int) -> Piece:
        try:
            return value if type(value) is Piece else Fitter(self.secrets, (key,)).fit(value, room)
        except MemoryError:
            return nothing("out_of_memory", (key,))


def host_name() -> str:
    return spell_surrogates(socket.gethostname())


def envelope_size(author: Author) -> int:
    """Return the most bytes that an envelope takes besides its kind, payload and changes."""
    wide = 10**12
    widest = {
        **author._asdict(),
        "format": FORMAT,
        "id": _new_id(),
        "pid": 2**31,
        "seq": wide,
        "time": timestamp(0),
        "kind": "",
        "step": -(2**63),
        "complete": False,
        "changes": [],
        "changes_total": wide,
    }
    return len(encode(widest)) + len(',"payload":')


def checked_report_limit(limit: int, author: Author) -> int:
    limit, least = checked_limit(limit), envelope_size(author) + _LEAST_ROOM
    if limit < least:
        raise ConfigError(
            f"limit is {limit:,} bytes, and a report's envelope alone needs {least}; "
            "give 4096 or more to leave room for a failure's frames",
            setting="limit",
            values={"argument": limit},
        )
    return limit


def _new_id() -> str:
    return os.urandom(16).hex()


_fields = functools.cache(msgspec.structs.fields)


@functools.lru_cache(maxsize=256)
def _user_kind(kind: str, room: int) -> tuple[str, int]:
    """Return the kind that a caller's is stored as, and its size in bytes."""
    if kind in PAYLOADS or kind.startswith("canonrep."):
        kind = f"user.{kind}"
    kind = spell_surrogates(kind)[:_LONGEST_KIND]
    while (size := len(encode(kind)) - len('""\n')) > room:
        kind = kind[:-1]
    return kind, size


def _shortened(key: str, value: Any, room: int) -> tuple[Piece | str, bool]:
    """Encode one of the library's fields. Return the piece or the reason, and if it is whole."""
    plain = Fitter(None)
    if key not in ("type", "name", "message", "frames", "causes"):
        piece = plain.attempt({key: value}, room)
        return piece, isinstance(piece, Piece)
    length, share = len(value), min(room, max(room // 2, _LEAST_ROOM))
    while isinstance(piece := plain.attempt({key: value}, share), str) and value:
        half = len(value) // 2
        # The frames that matter most are the last.
        value = value[len(value) - half :] if key == "frames" else value[:half]
    return piece, isinstance(piece, Piece) and len(value) == length
