"""Where a rank stood when it had stopped moving."""

import re
import socket
from typing import NamedTuple

from canonrep.analysis.triage.attempts import Sighting
from canonrep.analysis.triage.traces import Failed, Trace
from canonrep.formats.envelope import seconds_between
from canonrep.formats.payloads import Failure, Frame
from canonrep.formats.progress import HEARTBEAT_SECONDS
from canonrep.formats.stalls import PATIENT_SECONDS, Call, Stall, longest_silence
from canonrep.support.trainer_names import COLLECTIVE_NAME, is_collective, is_long_phase

_CALL = re.compile(r"([\w.]+)\(")
_SHORTEST_PAUSE_SECONDS = 1.0


class Pause(NamedTuple):
    seconds: float
    limit: float
    frames: list[Frame]
    patient: bool = False
    working: bool = False
    frozen: str | None = None  # Why its heartbeat has stopped too, as the end of a sentence.
    calls: list[Call] | None = None
    handling: Failure | None = None
    ended: bool = False
    is_exiting: bool = False  # Its Reporter has closed.

    @property
    def is_past_limit(self) -> bool:
        return not self.working and self.seconds >= self.limit

    @property
    def is_overdue(self) -> bool:
        return self.is_past_limit and (not self.patient or self.seconds >= PATIENT_SECONDS)


def is_in_collective(frames: list[Frame]) -> bool:
    if not frames:
        return False
    last = frames[-1]
    return (
        is_collective(last.file, last.function)
        or any(map(COLLECTIVE_NAME.search, _CALL.findall(last.code)))
        # The barriers of threading and multiprocessing have this method, and nothing else there.
        or any(each.function == "_wait" and each.file.endswith("/threading.py") for each in frames)
    )


def pause_from(stall: Stall, limit: float) -> Pause:
    return Pause(
        stall.seconds,
        limit,
        stall.frames,
        stall.patient,
        stall.working,
        calls=stall.calls,
        handling=stall.handling,
        ended=stall.ended,
    )


def timed_out_pause(trace: Trace, pause: Pause | None, first_stop: str) -> Pause | None:
    """Return the wait that a rank gave up on. It may have woken, and even stepped, before it died.

    A wait that ended counts if some rank has not moved since, or if it was as long as a timeout.
    `first_stop` is the earliest time at which any rank last moved.
    """
    record = trace.sighting.progress if trace.sighting else None
    if record is None or record.stall_after is None:
        return pause
    ended = [
        pause_from(stall, record.stall_after)
        for stall in (record.earlier_stall, record.stall)
        if stall and stall.ended
        if first_stop < stall.time or stall.seconds >= PATIENT_SECONDS / 2
    ]
    return max(filter(None, [pause, *ended]), key=lambda pause: pause.seconds, default=None)


def pause_of(trace: Trace, failed: Failed | None, now: str, newest: str) -> Pause | None:
    """Return the pause that a rank is in, or was in at its end.

    `newest` is the time of the newest record of any rank.
    """
    sighting = trace.sighting
    if sighting is None or (limit := sighting.progress.stall_after) is None:
        return None  # The first release recorded no pauses.
    record = sighting.progress
    if failed is None and (frozen := _frozen(trace, sighting, limit, now, newest)):
        return frozen
    stall = record.stall
    if stall is not None and failed is not None:
        # One that began in the clean-up, or ended well before the failure, is another story.
        gap = seconds_between(stall.time, failed.time)
        stall = stall if -stall.seconds < gap < HEARTBEAT_SECONDS else None
    elif stall is not None and stall.ended:
        stall = None
    if stall is not None:
        late = seconds_between(stall.time, failed.time) if failed and not stall.ended else 0.0
        frames = stall.frames or (failed.failure.frames if failed else [])
        return pause_from(stall, limit)._replace(seconds=stall.seconds + late, frames=frames)
    if failed is not None and record.active_time is not None:
        seconds = seconds_between(record.active_time, failed.time)
        if seconds >= _SHORTEST_PAUSE_SECONDS:  # It ended before its heartbeat took a stack.
            return Pause(seconds, limit, failed.failure.frames, patient=True)
    return None


def _frozen(trace: Trace, sighting: Sighting, limit: float, now: str, newest: str) -> Pause | None:
    record = sighting.progress
    seen = trace.frozen if trace.frozen and trace.frozen.record_time == record.time else None
    seconds = seen.seconds if seen else 0.0
    if sighting.alive or seen:
        # Another host's clock may differ from ours by more than the limit.
        is_here = sighting.alive and not sighting.copied and record.host == socket.gethostname()
        seconds = max(seconds, seconds_between(record.time, now if is_here else newest))
    has_stall = record.stall is not None and not record.stall.ended
    if not seen and seconds < longest_silence(limit, has_stall):
        return None
    if seen and seen.stopped:
        reason = "it was stopped, by SIGSTOP or a debugger"
    elif seen and seen.frames:
        reason = "native code holds the GIL"
    else:
        reason = "native code holds the GIL, the process is stopped, or its disk hangs"
    patient = record.step is None or is_long_phase(record.phase)
    frames = seen.frames if seen else []
    return Pause(seconds, limit, frames, patient, frozen=reason)
