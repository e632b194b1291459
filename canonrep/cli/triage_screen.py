"""A verdict on one screen, the cause first. Every part is bounded; `--json` has the rest."""

import itertools
import os
import shutil
import sys
import textwrap
from typing import Any

from canonrep.analysis.triage import STATES, Culprit, Rank, Verdict, wording
from canonrep.cli.output import plural, safe, say, styled
from canonrep.formats.envelope import seconds_between
from canonrep.formats.payloads import Frame
from canonrep.support.units import duration_text, size_text

# Each state's mark in the grid, and its colour.
_MARKS = {
    "failed": ("F", "red"),
    "crashed": ("X", "red"),
    "hung": ("H", "red"),
    "interrupted": ("I", "red"),
    "silent": ("?", "magenta"),
    "never_started": ("_", "magenta"),
    "stalled": ("S", "yellow"),
    "terminated": ("t", "yellow"),
    "aborted": ("a", "yellow"),
    "lost_peer": ("p", "yellow"),
    "waiting": ("w", "yellow"),
    "running": (">", "cyan"),
    "finished": (".", "green"),
}
_COLOURS = {"failed": "red", "stalled": "yellow", "running": "cyan", "finished": "green"}
_MOST_FRAMES, _MOST_GROUPS = 6, 6
_GRID_COLUMNS, _GRID_ROWS = 64, 8


def print_verdict(verdict: Verdict) -> None:
    screen = _Screen(verdict)
    screen.heading()
    screen.cause()
    if verdict.groups and verdict.status != "finished":
        screen.groups()
    screen.stacks()
    screen.findings()
    if len(verdict.ranks) > 1:
        screen.grid()


class _Screen:
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.width = max(shutil.get_terminal_size((100, 24)).columns, 60)

    def line(self, text: str) -> None:
        say(_cut(safe(text), self.width))

    def paragraph(self, text: str, most: int = 4) -> None:
        indents: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "  "}
        text = safe(" ".join(text.split()))
        for line in textwrap.wrap(text, self.width, max_lines=most, placeholder=" ...", **indents):
            say(line)

    def heading(self) -> None:
        verdict = self.verdict
        attempt = f", attempt {verdict.attempt}," if verdict.attempt > 1 else ""
        title = f"Run {verdict.name or verdict.run}{attempt} {wording.status_text(verdict)}"
        is_doubtful = verdict.ending in ("unknown", "preempted", "imported") or (
            verdict.divergence and not verdict.cause
        )
        say(title, bold=True, fg="yellow" if is_doubtful else _COLOURS[verdict.status])
        if verdict.source is not None:
            return
        hosts = {rank.host for rank in verdict.ranks} - {None}
        lasted = duration_text(seconds_between(verdict.started, verdict.last_seen))
        self.line(
            f"{plural(verdict.world_size, 'rank')} on {plural(len(hosts), 'host')}, "
            f"{plural(verdict.reports, 'report')}; "
            f"began {wording.clock(verdict.started)}, ran {lasted}"
        )
        if verdict.job:
            self.line(str(verdict.job))

    def cause(self) -> None:
        if (headline := wording.cause_line(self.verdict)) is None:
            return
        say()
        say(f"{wording.cause_title(self.verdict)}: {headline}", bold=True)
        if self.verdict.cause:
            self._evidence(self.verdict.cause)
        for note in wording.cause_notes(self.verdict):
            self.paragraph(note, most=6)

    def _evidence(self, cause: Culprit) -> None:
        if error := wording.cause_error(cause):
            # The message of a data loader's worker is a whole traceback, whose end is in `causes`.
            is_traceback = cause.causes and "Traceback (most recent call last)" in error
            self.paragraph(error.partition("\n")[0] if is_traceback else error)
        for earlier in cause.causes[-2:]:
            self.paragraph(f"after {wording.error_text(earlier.type, earlier.message)}", most=2)
        shown = _telling(cause.frames)
        places = {index: _cut(wording.frame_text(cause.frames[index]), 60) for index in shown}
        width = max(map(len, places.values()), default=0)
        for previous, index in itertools.pairwise([-1, *shown]):
            if index - previous > 1 and previous >= 0:
                say(f"    ... {plural(index - previous - 1, 'frame')}")
            self.line(f"    {places[index]:{width}}  {cause.frames[index].code}".rstrip())
        if (memory := cause.memory) and memory.available is not None and memory.total:
            say(
                f"  Host memory then: {size_text(memory.available)} "
                f"of {size_text(memory.total)} available"
            )
        if cause.file:
            say(f"  Full report: {cause.file.removeprefix(os.path.join(os.getcwd(), ''))}")

    def groups(self) -> None:
        groups = self.verdict.groups
        say()
        say("Other ranks" if self.verdict.cause else "Ranks", bold=True)
        for group in groups[:_MOST_GROUPS]:
            self.line(f"  {wording.group_line(self.verdict, group)}")
            if group.type and group.state not in ("terminated", "interrupted", "aborted"):
                self.line(f"    {wording.error_text(group.type, group.message)}")
        if rest := groups[_MOST_GROUPS:]:
            ranks = wording.ranks_text(sorted(rank for group in rest for rank in group.ranks))
            self.line(f"  {ranks}: {plural(len(rest), 'more group')}, in --json")

    def stacks(self) -> None:
        if lines := wording.paused_lines(self.verdict):
            say()
            say("Paused ranks", bold=True)
        for line in lines:
            self.line(f"  {line}")

    def findings(self) -> None:
        if rows := wording.findings(self.verdict):
            say()
        for number, (label, text) in enumerate(rows):
            label = "" if number and rows[number - 1][0] == label else label
            text = safe(text)
            if label != "Checkpoint":  # A path is kept whole, to be copied.
                lines = textwrap.wrap(text, self.width - 12, max_lines=2, placeholder=" ...")
                text = f"\n{'':12}".join(lines)
            sys.stdout.write(f"{styled(f'{label:10}', bold=True)}  {text}\n")

    def grid(self) -> None:
        """One mark a rank. In a large job a mark stands for several, and shows the most telling."""
        ranks = self.verdict.ranks
        each = 1
        while len(ranks) > each * _GRID_COLUMNS * _GRID_ROWS:
            each *= 2
        marks = [_mark(ranks[start : start + each]) for start in range(0, len(ranks), each)]
        say()
        for row in range(0, len(marks), _GRID_COLUMNS):
            cells = marks[row : row + _GRID_COLUMNS]
            eights = ("".join(cells[start : start + 8]) for start in range(0, len(cells), 8))
            sys.stdout.write(f"{f'Rank {ranks[row * each].rank}':10}  {' '.join(eights)}\n")
        present = {rank.state for rank in ranks}
        legend = [f"{_MARKS[s][0]} {wording.STATE_NAMES[s]}" for s in STATES if s in present]
        say(" " * 12 + "   ".join(legend + [f"({each} ranks a mark)"] * (each > 1)))


def _telling(frames: list[Frame]) -> list[int]:
    """Choose the innermost two frames, then the user's own, since libraries' frames are many."""
    inward = list(range(len(frames)))[::-1]
    own = [index for index in inward if not wording.is_library(frames[index])]
    chosen = list(dict.fromkeys([*inward[:2], *(own or inward)]))
    return sorted(chosen[:_MOST_FRAMES])


def _mark(ranks: list[Rank]) -> str:
    mark, colour = _MARKS[min((rank.state for rank in ranks), key=STATES.index)]
    return styled(mark, fg=colour)


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
