"""Decides how each rank ended, or how it fares, from its own evidence alone."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from canonrep.analysis.triage.attempts import Sighting
from canonrep.analysis.triage.error_patterns import classify, is_timeout, is_way_out, lost_a_worker
from canonrep.analysis.triage.pauses import (
    Pause,
    is_in_collective,
    pause_from,
    pause_of,
    timed_out_pause,
)
from canonrep.analysis.triage.printed_stacks import read_dump
from canonrep.analysis.triage.traces import Failed, Trace
from canonrep.analysis.triage.verdict import Rank
from canonrep.formats.envelope import seconds_between
from canonrep.formats.exits import Exit
from canonrep.formats.manifests import expected_ranks
from canonrep.formats.payloads import Failure, Frame
from canonrep.formats.progress import ProgressRecord
from canonrep.formats.stalls import PATIENT_SECONDS, Call
from canonrep.runs import STALE_COPY_SECONDS, may_still_live

# The most telling first.
STATES = (
    "failed",
    "crashed",
    "hung",
    "interrupted",
    "silent",
    "never_started",
    "stalled",
    "terminated",
    "aborted",
    "lost_peer",
    "waiting",
    "running",
    "finished",
)
CONSEQUENCES = ("lost_peer", "terminated", "aborted", "waiting")

_ONE_ENDING_SECONDS = 120
_STATE_OF_STATUS = {"failed": "failed", "interrupted": "interrupted", "signalled": "terminated"}


class Crash(NamedTuple):
    signal: str
    frames: list[Frame]
    out_of_memory: bool = False
    is_from_aside: bool = False  # The signal came in another thread than the main one.


class Fate(NamedTuple):
    rank: Rank
    failed: Failed | None = None
    known_gone: bool = True  # False when all that ended is the news from it.
    pause: Pause | None = None
    crash: Crash | None = None
    is_status_unknown: bool = False  # The interpreter ended, and nothing tells how.
    signal: str | None = None  # From a scheduler, and not outlived.
    calls: Sequence[Call] = ()  # The last that it had entered, at its recent stalls.
    last_calls: Sequence[Call] = ()  # The same, at its end.
    is_limit_given: bool = False
    errors: Sequence[Failed] = ()  # Its own errors that did not end it, the earliest first.

    @property
    def frames(self) -> list[Frame]:
        """Where it stood last."""
        if self.pause:
            return self.pause.frames
        return (
            self.crash.frames if self.crash else self.failed.failure.frames if self.failed else []
        )

    @property
    def was_aborted(self) -> bool:
        return self.crash is not None and self.crash.signal == "SIGABRT"

    @property
    def gave_up(self) -> bool:
        """Tell whether it stopped waiting: its collective timed out, or a watchdog aborted it."""
        if self.rank.state == "lost_peer" and self.failed:
            return is_timeout(self.failed.failure)
        return self.rank.state == "aborted"

    def as_state(self, state: str) -> "Fate":
        return self._replace(rank=replace(self.rank, state=state))


def judge_ranks(
    world_size: int, traces: dict[int, Trace], exits: list[Exit], now: str
) -> list[Fate]:
    numbers = sorted({*expected_ranks(world_size, traces), *traces})
    newest = max((t.sighting.progress.time for t in traces.values() if t.sighting), default="")
    fates = [_fate(n, traces.get(n), len(numbers) > 1, now, newest) for n in numbers]
    first_stop = min(filter(None, (fate.rank.last_moved for fate in fates)), default="")
    gone = [fate for fate in fates if fate.rank.state == "silent" and fate.known_gone]
    explained = {
        fate.rank.rank: _hard_death(fate, traces[fate.rank.rank], exits, len(gone) == 1)
        for fate in gone
    } | {
        fate.rank.rank: _at_its_exit(fate, traces[fate.rank.rank], exits)
        for fate in in_state(fates, "finished")
    }
    fates = [explained.get(fate.rank.rank, fate) for fate in fates]
    return [
        _with_timeout(fate, traces[fate.rank.rank], first_stop)
        if fate.gave_up or fate.was_aborted
        else fate
        for fate in fates
    ]


def in_state(fates: list[Fate], *states: str) -> list[Fate]:
    return [fate for fate in fates if fate.rank.state in states]


def numbers_of(fates: list[Fate]) -> list[int]:
    return [fate.rank.rank for fate in fates]


def signal_of(fate: Fate) -> str:
    """Name the signal that a rank in the state `terminated` got."""
    return (fate.failed and fate.failed.failure.signal) or fate.signal or "SIGTERM"


def _fate(number: int, trace: Trace | None, has_peers: bool, now: str, newest: str) -> Fate:
    if trace is None:
        return Fate(Rank(rank=number, state="never_started"))
    record = trace.sighting.progress if trace.sighting else None
    failures = _failures(trace, record)
    # A copy can hold reports that are newer than its snapshot of the record.
    is_current = record is not None and record.time >= trace.time
    step = record.step if record and record.step is not None else trace.step
    if record and not is_current and trace.step is not None:
        step = max(trace.step, step or 0)
    if trace.end:
        status = trace.end.status
    elif record and (is_current or record.status != "running"):
        status = record.status
    else:
        status = "failed" if failures and failures[-1].step == step else "running"

    failed = _ending(failures) if status in _STATE_OF_STATUS else None
    pause = pause_of(trace, failed, now, newest) if failed or status == "running" else None
    if failed:
        state = classify(failed.failure)
        state = "failed" if state == "lost_peer" and not has_peers else state
    elif status == "running":
        state = _pulse(trace.sighting, pause, now)
    else:
        state = _STATE_OF_STATUS.get(status, "finished")
    rank = Rank(
        rank=number,
        state=state,
        host=record.host if record else trace.host,
        step=failed.step if failed and failed.step is not None else step,
        phase=failed.failure.phase if failed else record.phase if record else None,
        last_moved=_last_moved(record) if record else None,
        last_seen=max(trace.time, record.time if record else ""),
    )
    last_word = trace.end or record
    stalls = (record.earlier_stall, record.stall) if record else ()
    outlived = [
        each
        for each in failures
        if each is not failed
        and classify(each.failure) == "failed"
        and not is_way_out(each.failure, is_terminated=True)
    ]
    return Fate(
        rank,
        failed,
        known_gone=bool(trace.sighting and not trace.sighting.alive),
        pause=pause,
        is_status_unknown=status == "exited" and bool(last_word and last_word.exit_status is None),
        signal=(last_word and last_word.signal) or _last_sigterm(failures, rank),
        calls=[call for stall in stalls if stall for call in stall.calls or ()],
        is_limit_given=bool(record and record.is_stall_after_given),
        last_calls=(record and record.calls) or (),
        errors=sorted([*outlived, *trace.thread_deaths], key=lambda error: error.time),
    )


def _at_its_exit(fate: Fate, trace: Trace, exits: list[Exit]) -> Fate:
    """Take back the end of a rank whose process then hung."""
    if (note := trace.exiting) is None or trace.sighting is None or note.stall.working:
        return fate
    record, stall = trace.sighting.progress, note.stall
    lives = may_still_live(record.host, record.pid, stall.time)
    if stall.seconds < note.limit and (lives or not any(ending.status for ending in exits)):
        return fate
    pause = pause_from(stall, min(note.limit, stall.seconds))
    fate = fate._replace(pause=pause._replace(patient=False, is_exiting=True))
    return fate.as_state("running" if lives else "silent")


def _last_sigterm(failures: list[Failed], rank: Rank) -> str | None:
    """Release 0.2 kept no signal in its last word, but with `signals=True` it stored a failure."""
    for failed in failures:
        is_recent = seconds_between(failed.time, rank.last_seen or "") < _ONE_ENDING_SECONDS
        # A handler may let the step finish, and a checkpoint be saved.
        is_last_step = failed.step is None or (rank.step or 0) <= failed.step + 1
        if failed.failure.signal == "SIGTERM" and is_recent and is_last_step:
            return "SIGTERM"
    return None


def _failures(trace: Trace, record: ProgressRecord | None) -> list[Failed]:
    failures = sorted(trace.failures, key=lambda failed: failed.time)
    if record is None or (last := record.failure) is None:
        return failures
    if not any((f.failure.type, f.step) == (last.type, last.step) for f in failures):
        # A budget, a full disk or pruning kept the report from us.
        failure = Failure(
            type=last.type,
            message=last.message,
            out_of_memory=last.out_of_memory,
            signal=last.signal,
            phase=record.phase,
        )
        failures.append(Failed(failure, last.step, last.time, None))
    return failures


def _ending(failures: list[Failed]) -> Failed | None:
    """Pick the failure that ended a rank: not one that it outlived, nor one from its clean-up."""
    # A handler of SIGTERM may let the step finish before it exits.
    final = [
        failed
        for failed in failures
        if (failed.step == failures[-1].step or failed.failure.signal)
        and seconds_between(failed.time, failures[-1].time) < _ONE_ENDING_SECONDS
    ]
    # A way out, such as sys.exit in a handler, says less than what it was the way out of.
    is_terminated = any(failed.failure.signal for failed in final)
    final = [failed for failed in final if not is_way_out(failed.failure, is_terminated)] or final
    if final and final[0].failure.signal:  # That signal ended its workers too.
        final = [failed for failed in final if not lost_a_worker(failed.failure)]
    # Of its own errors the last is the one that was not handled; of the others the first came true.
    own = [failed for failed in final if classify(failed.failure) == "failed"]
    return own[-1] if own else final[0] if final else None


def _pulse(sighting: Sighting | None, pause: Pause | None, now: str) -> str:
    if sighting is None or not sighting.alive:
        return "silent"
    record = sighting.progress
    if sighting.copied and seconds_between(record.time, now) > STALE_COPY_SECONDS:
        return "silent"
    if pause and pause.working:
        return "running"
    is_stalled = seconds_between(_last_moved(record) or record.time, now) > PATIENT_SECONDS
    return "stalled" if is_stalled and (not pause or pause.is_past_limit) else "running"


def _last_moved(record: ProgressRecord) -> str | None:
    times = (record.step_time, record.phase_time, record.active_time)
    return max(filter(None, times), default=None)


def _hard_death(fate: Fate, trace: Trace, exits: list[Exit], is_alone: bool) -> Fate:
    """Explain a rank that is gone without a word. `is_alone` if no other rank is."""
    pid = trace.sighting.progress.pid if trace.sighting else None
    exits = [ending for ending in exits if ending.host == fate.rank.host]
    named = [(ending, death) for ending in exits for death in ending.deaths if death.pid == pid]
    if not named and is_alone:
        named = [(end, death) for end in exits for death in end.deaths if death.pid is None]
    signal = named[-1][1].signal if named else None
    dump = trace.dump
    if dump is None and named and is_alone:  # The application's own `faulthandler` prints there.
        dump = read_dump(named[-1][0].stderr)
    # A dump of another signal than the fatal one is of a signal that some handler mended.
    if dump is not None and signal in (None, dump.signal):
        crash = Crash(
            dump.signal, dump.crashed or dump.main, is_from_aside=dump.crashed != dump.main
        )
        return fate.as_state("crashed")._replace(crash=crash)
    if signal in ("SIGTERM", "SIGINT"):
        return fate.as_state("terminated" if signal == "SIGTERM" else "interrupted")
    # The cgroup's count does not say which process it was, so the rank must fit.
    fits = signal == "SIGKILL" or (signal is None and is_alone)
    out_of_memory = fits and any(ending.oom_kills for ending in exits)
    if signal is None and not out_of_memory:
        return fate
    frames = fate.pause.frames if fate.pause else []
    crash = Crash(signal or "SIGKILL", frames, out_of_memory)
    return fate.as_state("crashed")._replace(crash=crash)


def _with_timeout(fate: Fate, trace: Trace, first_stop: str) -> Fate:
    """Give a rank the wait that it died of, if there was one."""
    pause = timed_out_pause(trace, fate.pause, first_stop)
    if fate.crash is None:
        return fate._replace(pause=pause)
    # At a timeout a watchdog aborts from a thread of its own, after the training thread has stood
    # still. With no pause before it, the abort is for a fault of this rank's own.
    if pause and (fate.crash.is_from_aside or (not pause.ended and is_in_collective(pause.frames))):
        return fate.as_state("aborted")._replace(pause=pause)
    return fate
