"""Decides which rank the others followed.

The kind of evidence outranks its time: a rank that only lost a peer or was stopped is never the
cause while another explanation stands, whatever the hosts' clocks say.
"""

import math

from msgspec.structs import replace

from canonrep.analysis.triage.error_patterns import (
    classify,
    hides_own_error,
    likeness,
    lost_a_worker,
)
from canonrep.analysis.triage.fates import Crash, Fate, in_state, numbers_of, signal_of
from canonrep.analysis.triage.hang_wording import describe
from canonrep.analysis.triage.hangs import Hang, is_too_long, waiting_ranks
from canonrep.analysis.triage.pauses import is_in_collective
from canonrep.analysis.triage.printed_stacks import read_dump, read_tracebacks
from canonrep.analysis.triage.traces import Failed
from canonrep.analysis.triage.verdict import Culprit
from canonrep.analysis.triage.waits import Standstill, is_known_to_wait
from canonrep.analysis.triage.wording import own_place
from canonrep.formats.envelope import seconds_between
from canonrep.formats.exits import Exit
from canonrep.formats.payloads import Cause, Failure
from canonrep.formats.progress import HEARTBEAT_SECONDS

# A launcher raises these to say that a worker failed, or that it was stopped itself.
_LAUNCHER_ERRORS = ("ChildFailedError", "SignalException", "CalledProcessError")
_UNCAUGHT_EXCEPTION_STATUS = 1
_LAST_LINES = 3
_MOST_EARLIER_ERRORS = 2
_GLOO_SIZES = "op.preamble.length <= op.nbytes"
_CRASH_NOTES = {
    "SIGSEGV": "Native code used memory that was not its own.",
    "SIGABRT": "Native code gave up, and may have said why on standard error.",
    "SIGBUS": "Think of a full /dev/shm, or of a mapped file that was cut short.",
    "SIGILL": "Think of a library that was built for another processor.",
    "SIGKILL": "No process can record this signal. Think of kill -9, or of a scheduler's limit.",
}


def cause_of_failure(
    fates: list[Fate], standstill: Standstill | None, hang: Hang | None, exits: list[Exit]
) -> Culprit | None:
    failed_exits = [ending for ending in exits if ending.status]
    if unopened := [ending for ending in failed_exits if not ending.opened_run]:
        return _from_exit(fates[0], unopened[0], "The command opened no Reporter.")
    if own := in_state(fates, "failed"):
        first = _first(own)
        alike = numbers_of([fate for fate in own if _error_of(fate) == _error_of(first)])
        return replace(_with_oom_kill(first, exits), suspects=alike if alike[1:] else [])
    # SIGKILL is also how a launcher or a person ends a rank that hangs, and gloo ends a mismatch.
    is_mismatch = hang is not None and hang.standstill.kind == "mismatch"
    by_itself = [
        fate
        for fate in in_state(fates, "crashed")
        if not (hang and _is_plain_kill(fate.crash)) and not (is_mismatch and fate.was_aborted)
    ]
    if by_itself:
        return _with_doubt_of_sizes(_crash(by_itself), fates, exits)
    if hang:
        return _hang(hang, fates)
    if interrupted := in_state(fates, "interrupted"):
        return _blame(_first(interrupted))
    return _suspect(fates, standstill, failed_exits)


def cause_of_stall(fates: list[Fate], hang: Hang | None) -> Culprit | None:
    if hang:
        return _hang(hang, fates) if hang.is_cause else None
    early = in_state(fates, "finished")
    is_missed = early and any(map(is_too_long, waiting_ranks(fates)))
    return _least_far(early, "left_early") if is_missed else None


def with_earlier_errors(cause: Culprit, fates: list[Fate]) -> Culprit:
    """Add the errors that the rank at fault went on after, if it has raised no other."""
    fate = next((fate for fate in fates if fate.rank.rank == cause.rank), None)
    if fate is None or cause.type not in ("hang", "mismatch", "left_early", "unresponsive"):
        return cause
    handling = [fate.pause.handling] if fate.pause and fate.pause.handling else []
    errors = [*(failed.failure for failed in fate.errors), *handling]
    causes = dict.fromkeys(Cause(error.type, error.message) for error in reversed(errors))
    return replace(cause, causes=list(causes)[:_MOST_EARLIER_ERRORS])


def _hang(hang: Hang, fates: list[Fate]) -> Culprit:
    if raised := _raised_into_a_wait(fates):
        return raised
    found = hang.standstill
    fate = found.suspects[0]
    if found.kind == "absent" and found.is_decided and fate.was_aborted:
        return _crash([fate])  # The others were waiting for it, so its abort was no timeout.
    is_sure = found.is_decided and not hang.may_be_slow
    kind = "mismatch" if found.calls and found.kind in ("mismatch", "circle") else "hang"
    cause = _at(fate, kind, [] if is_sure else sorted(numbers_of(found.suspects)))
    time = fate.rank.last_moved or cause.time
    return replace(cause, time=time, frames=fate.frames, note=describe(hang, fates))


def _raised_into_a_wait(fates: list[Fate]) -> Culprit | None:
    """Find an error that never came out, because its `finally` or `except` waits for the others."""
    raised = [
        fate._replace(failed=Failed(error, fate.rank.step, fate.rank.last_moved or "", None))
        for fate in fates
        if fate.pause and (error := fate.pause.handling)
        if is_known_to_wait(fate) and classify(error) == "failed"
        if error.type not in ("StopIteration", "GeneratorExit")
    ]
    if not raised or len(raised) == len(fates):  # What all ranks handle alike is no one's trouble.
        return None
    fate = _first(raised)
    note = f"The error never came out, because the rank then waited at {own_place(fate.frames)}."
    return replace(_blame(fate), note=note, signal=None)


def _with_doubt_of_sizes(cause: Culprit, fates: list[Fate], exits: list[Exit]) -> Culprit:
    """gloo aborts a rank that is sent more than it expects, whichever rank's size was wrong."""
    fate = next(fate for fate in fates if fate.rank.rank == cause.rank)
    others = [other for other in fates if other is not fate]
    is_said = any(_GLOO_SIZES in ending.stderr for ending in exits)
    fits = fate.crash and fate.crash.is_from_aside and is_in_collective(cause.frames)
    uses_gloo = any(call.group.startswith("gloo:") for other in others for call in other.last_calls)
    if not fate.was_aborted or not (is_said or (fits and uses_gloo)):
        return cause
    # The others agree with each other, or triage would have found a mismatch among them.
    is_odd_one = len(others) > 1 and all(other.last_calls for other in others)
    note = "gloo aborts a rank when the tensors of a collective have different sizes."
    return replace(
        cause,
        type="mismatch" if is_said else cause.type,
        suspects=[] if is_odd_one else numbers_of(fates),
        note=note if is_said else f"{cause.note} {note}",
    )


def _suspect(
    fates: list[Fate], standstill: Standstill | None, failed_exits: list[Exit]
) -> Culprit | None:
    """Name the likeliest rank, when none has told what happened."""
    waiting = set(numbers_of(waiting_ranks(fates)))
    if silent := in_state(fates, "silent"):
        silent = [fate for fate in silent if fate.rank.rank not in waiting] or silent
        silent = _first_to_die([fate for fate in silent if fate.known_gone] or silent)
        if len(silent) == len(fates) > 1:
            return None  # The whole job was killed, and no rank stands out.
        cause = _least_far(silent, "silent")
        note = (
            "Others waited for it, so it died, or was stopped or held the GIL until it was killed."
        )
        return replace(cause, note=note if waiting else "")
    lost = in_state(fates, "lost_peer")
    if missing := in_state(fates, "never_started"):
        if named := [
            ending for ending in failed_exits if _printed_error(ending) or _killer(ending)
        ]:
            fate = next((f for f in missing if f.rank.rank == named[0].failed_rank), None)
            cause = _from_exit(fate or missing[0], named[0], "It had opened no Reporter.")
            return (
                cause if fate or not missing[1:] else replace(cause, suspects=numbers_of(missing))
            )
        # Ranks that took steps did so with the others, which then only have no Reporter.
        if all(fate.rank.step is None for fate in fates) or not (
            lost or in_state(fates, "terminated")
        ):
            return _least_far(missing, "never_started")
        if lost:
            return _least_far(missing, "unreported")
    hiding = [fate for fate in lost if fate.failed and hides_own_error(fate.failed.failure.causes)]
    # When several all have one, the inner error is only how their library notices a loss.
    if len(hiding) == 1 or 0 < len(hiding) < len(lost):
        return _blame(_first(hiding), suspects=numbers_of(hiding))
    if (lost or waiting) and (early := in_state(fates, "finished")):
        return _least_far(early, "left_early")
    aborted = in_state(fates, "aborted")
    if (lost or aborted) and (hung := in_state(fates, "stalled") or in_state(fates, "running")):
        return _least_far(hung, "unresponsive")
    if aborted:
        return _crash(aborted)
    # SIGTERM is also what a launcher sends the rest, once one rank has gone.
    signalled = [fate for fate in in_state(fates, "terminated") if signal_of(fate) != "SIGTERM"]
    if signalled:
        return _blame(_first(signalled), suspects=numbers_of(signalled) if signalled[1:] else [])
    if stopped := in_state(fates, "terminated") or lost:
        # The stack worth showing is that of a rank that the others were waiting for.
        awaited = set(numbers_of(standstill.suspects)) if standstill else set()
        shown = [fate for fate in stopped if fate.rank.rank in awaited] or stopped
        return _blame(_first(shown), suspects=numbers_of(stopped))
    ending = failed_exits[0]
    fate = max(fates, key=lambda f: (f.rank.rank == ending.failed_rank, f.rank.host == ending.host))
    cause = _from_exit(fate, ending, "No Reporter had seen an error.")
    is_named = ending.failed_rank is not None or len(fates) == 1
    return cause if is_named else replace(cause, suspects=numbers_of(fates))


def _first_to_die(silent: list[Fate]) -> list[Fate]:
    """Leave out ranks that clearly lived on, as they do when they wait in a collective."""
    first = min(fate.rank.last_seen or "" for fate in silent)
    return [
        fate
        for fate in silent
        if not fate.known_gone
        or seconds_between(first, fate.rank.last_seen or "") < 3 * HEARTBEAT_SECONDS
    ]


def _error_of(fate: Fate) -> tuple[str, str] | None:
    return likeness(fate.failed.failure) if fate.failed else None


def _time(fate: Fate) -> str | None:
    return fate.failed.time if fate.failed else fate.rank.last_seen


def _step(fate: Fate) -> float:
    return math.inf if fate.rank.step is None else fate.rank.step


def _first(fates: list[Fate]) -> Fate:
    """Trust one host's clock, and between hosts the step."""
    firsts = {fate.rank.host: fate for fate in sorted(fates, key=lambda f: _time(f) or "")[::-1]}
    return min(firsts.values(), key=lambda fate: (_step(fate), _time(fate) or ""))


def _least_far(fates: list[Fate], kind: str) -> Culprit:
    fate = min(fates, key=lambda fate: (_step(fate), _time(fate) or ""))
    cause = _at(fate, kind, numbers_of(fates))
    return replace(cause, frames=fate.pause.frames) if fate.pause else cause


def _at(fate: Fate, kind: str, suspects: list[int]) -> Culprit:
    rank = fate.rank
    return Culprit(
        rank=rank.rank,
        host=rank.host,
        step=rank.step,
        phase=rank.phase,
        time=_time(fate),
        type=kind,
        suspects=suspects,
    )


def _blame(fate: Fate, suspects: list[int] | None = None) -> Culprit:
    unrecorded = {"terminated": "SIGTERM", "interrupted": "KeyboardInterrupt"}
    failure = fate.failed.failure if fate.failed else None
    failure = failure or Failure(type=unrecorded.get(fate.rank.state, "unknown"))
    return replace(
        _at(fate, failure.type, suspects or []),
        message=failure.message,
        out_of_memory=failure.out_of_memory,
        memory=failure.memory,
        frames=failure.frames,
        causes=failure.causes,
        file=fate.failed.file if fate.failed else None,
        signal=signal_of(fate) if fate.rank.state == "terminated" else None,
    )


def _with_oom_kill(fate: Fate, exits: list[Exit]) -> Culprit:
    cause = _blame(fate)
    was_a_kill = any(ending.oom_kills and ending.host == fate.rank.host for ending in exits)
    if was_a_kill and fate.failed and lost_a_worker(fate.failed.failure):
        note = "The kernel's OOM killer ended a process of this job, most likely that worker."
        return replace(cause, out_of_memory=True, note=note)
    return cause


def _is_plain_kill(crash: Crash | None) -> bool:
    return crash is not None and crash.signal == "SIGKILL" and not crash.out_of_memory


def _crash(fates: list[Fate]) -> Culprit:
    # Another rank's end can make gloo abort and a launcher kill, but it causes no segfault.
    fates = [fate for fate in fates if not _is_plain_kill(fate.crash)] or fates
    fates = [fate for fate in fates if fate.crash and fate.crash.signal != "SIGABRT"] or fates
    fate = _first(fates)
    crash = fate.crash or Crash("unknown", [])
    return replace(
        _at(fate, crash.signal, numbers_of(fates) if len(fates) > 1 else []),
        signal=crash.signal,
        frames=crash.frames,
        out_of_memory=crash.out_of_memory,
        note=_crash_note(crash.signal, crash.out_of_memory),
    )


def _crash_note(signal: str, out_of_memory: bool) -> str:
    return "The kernel's OOM killer ended it." if out_of_memory else _CRASH_NOTES.get(signal, "")


def _from_exit(fate: Fate, ending: Exit, note: str) -> Culprit:
    """Tell what the command's own end shows, where no rank recorded a failure."""
    cause = replace(_at(fate, "exit", []), host=ending.host, time=ending.time, note=note)
    if not ending.opened_run:
        cause = replace(cause, rank=ending.failed_rank or 0)
    if signal := ending.signal or _killer(ending):
        dump = read_dump(ending.stderr)
        out_of_memory = signal == "SIGKILL" and bool(ending.oom_kills)
        return replace(
            cause,
            type=signal,
            signal=signal,
            frames=dump.crashed or dump.main if dump else [],
            out_of_memory=out_of_memory,
            note=f"{note} {_crash_note(signal, out_of_memory)}".rstrip(),
        )
    if error := _printed_error(ending):
        return replace(
            cause,
            type=error.type,
            message=error.message,
            frames=error.frames,
            out_of_memory=error.out_of_memory,
        )
    if ending.received:
        return replace(cause, type=ending.received[0], signal=ending.received[0])
    last_lines = [line for line in ending.stderr.splitlines() if line.strip()][-_LAST_LINES:]
    return replace(cause, message="\n".join([f"status {ending.status}", *last_lines]))


def _killer(ending: Exit) -> str | None:
    # A launcher ends the other workers with SIGTERM.
    return next((death.signal for death in ending.deaths if death.signal != "SIGTERM"), None)


def _printed_error(ending: Exit) -> Failure | None:
    """Return the last exception on standard error that was a process's own trouble."""
    if ending.status != _UNCAUGHT_EXCEPTION_STATUS:
        return None
    printed = read_tracebacks(ending.stderr)
    workers = [error for error in printed if not error.type.endswith(_LAUNCHER_ERRORS)]
    own = [error for error in workers if classify(error) == "failed"]
    return next(reversed(own or workers), None)
