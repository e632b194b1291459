"""`runs`: one line for each run, or for each group of runs that differ only in a seed."""

import json
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any

import click
import msgspec

from canonrep.analysis import sweep
from canonrep.analysis.run_facts import (
    RunFacts,
    best_of,
    facts_of,
    full_name_of,
    has_ended_well,
    job_of,
    label_of,
    warnings_of,
)
from canonrep.cli import options
from canonrep.cli.output import plural, print_json, print_table, to_the_second, warn
from canonrep.cli.progress import ProgressBar
from canonrep.formats.envelope import parse_timestamp
from canonrep.reading import Reader, chosen_metrics, higher_is_better, json_numbers, no_such_metric
from canonrep.support.units import duration_text, number_text

_MOST_METRICS = 4
_MOST_SETTINGS = 6
_LONGEST_SETTING = 24
_MOST_WARNINGS = 3
# One question is put to this many runs before the next, which keeps its code in the CPU's caches.
_RUNS_AT_ONCE = 20

_Columns = list[tuple[str, list[Any]]]  # Each title, and its cells.


@click.command()
@options.spools_argument
@click.option("--run", "globs", multiple=True, metavar="GLOB", help="Only runs with such a name.")
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice(sweep.STATUSES),
    metavar="STATUS",
    help=f"Only runs that are one of: {', '.join(sweep.STATUSES)}.",
)
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Only runs with this tag.")
@click.option("--since", type=options.TIME, help="Only runs that were heard from since then.")
@click.option("--sort", "metric", metavar="METRIC", help="Lowest last value first.")
@click.option("--best", is_flag=True, help="With --sort, go by each run's best value.")
@click.option(
    "--descending/--ascending",
    default=None,
    help="With --sort, highest or lowest first. With --best, a score's highest is the default.",
)
@click.option(
    "--mean-over",
    multiple=True,
    metavar="SETTING",
    help="Show the mean and spread of the runs that differ only in this, such as seed.",
)
@click.option("--metric", "shown", multiple=True, metavar="GLOB", help="Show these metrics.")
@click.option("--full", is_flag=True, help="Show every metric and differing setting, whole.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, for programs.")
def runs(
    spools: tuple[Path, ...],
    globs: tuple[str, ...],
    statuses: tuple[str, ...],
    tags: tuple[str, ...],
    since: datetime | None,
    metric: str | None,
    best: bool,
    descending: bool | None,
    mean_over: tuple[str, ...],
    shown: tuple[str, ...],
    full: bool,
    as_json: bool,
) -> None:
    """List runs, with their last metrics and the settings that differ.

    The oldest comes first. With --sort, runs that diverged come last. The options that choose
    runs, settings or metrics can be repeated.

    \b
      canonrep runs reports --run 'lora-*' --since 7d
      canonrep runs reports --sort eval_loss --best
      canonrep runs reports --sort accuracy --descending --mean-over seed
    """
    if metric is None and (best or descending is not None):
        flag = "--best" if best else "--descending" if descending else "--ascending"
        raise click.UsageError(f"{flag} needs --sort METRIC")
    reader = Reader(spools, lambda damage: warn(damage.message))
    found = _read(reader, sweep.RunFilter(globs, statuses, tags, since))
    if found:
        listing = _Listing(reader, found, shown, full)
        if metric is not None:
            listing.sort(metric, best, descending)
        if mean_over:
            listing.print_means(mean_over, as_json, counts_all=bool(statuses))
        else:
            listing.print_runs(as_json)
    warnings = [warning for run in found for warning in warnings_of(run)]
    for warning in warnings[:_MOST_WARNINGS]:
        warn(warning)
    if more := len(warnings[_MOST_WARNINGS:]):
        warn(f"and {plural(more, 'more warning')} like these; choose runs with --run to see them")
    if reader.damaged:
        raise SystemExit(1)


def _read(reader: Reader, wanted: sweep.RunFilter) -> list[RunFacts]:
    found = []
    with ProgressBar("Reading runs") as bar:
        every = facts_of(reader)
        for start in range(0, len(every), _RUNS_AT_ONCE):
            some = [*filter(wanted.passes, every[start : start + _RUNS_AT_ONCE])]
            for attribute in ("status", "summary", "step", "config"):
                for run in some:
                    getattr(run, attribute)
            found += some
            bar.update(min(start + _RUNS_AT_ONCE, len(every)), len(every))
    if not every:
        warn(f"there is no run in {reader.where}; only a Reporter's reports belong to a run")
    elif not found:
        warn(f"no run fits, of {plural(len(every), 'run')} in {reader.where}")
    return found


class _Listing:
    """The runs that were chosen, and which of their metrics and settings are shown."""

    def __init__(
        self, reader: Reader, runs: list[RunFacts], globs: tuple[str, ...], full: bool
    ) -> None:
        self._reader = reader
        self._runs = runs
        self._is_chosen = bool(globs)
        self._full = full
        self._settings = sweep.differing_settings(runs)
        counts = Counter(name for run in runs for name in run.summary)
        self._known = chosen_metrics(sorted(counts, key=lambda name: (-counts[name], name)))
        for glob in globs:
            if not chosen_metrics(self._known, [glob]):
                raise no_such_metric(glob, self._known, reader.where)
        self._metrics = chosen_metrics(self._known, globs)
        self._descending = False
        self._sorted_by: dict[RunFacts, float | None] = {}
        self._best_title = ""
        self._best_steps: dict[RunFacts, int] = {}

    def sort(self, metric: str, best: bool, descending: bool | None) -> None:
        names = {*filter(None, (full_name_of(run, metric) for run in self._runs))}
        if not names:
            raise no_such_metric(metric, self._known, self._reader.where)
        title = next(iter(names)) if len(names) == 1 else metric
        self._metrics = [title, *(name for name in self._metrics if name not in {title, *names})]
        if best and descending is None and (descending := higher_is_better(metric)) is None:
            raise click.UsageError(
                f"the name {metric!r} does not say which value is best; add --descending for the "
                "highest, or --ascending for the lowest"
            )
        self._descending = bool(descending)
        self._sorted_by = {run: None if best else run.summary.get(metric) for run in self._runs}
        if best:
            self._best_title = f"{'highest' if self._descending else 'lowest'} {title}"
            for run in self._runs:
                if point := best_of(self._reader, run.id, metric, self._descending):
                    self._best_steps[run], self._sorted_by[run] = point
        self._runs = sweep.ranked(self._sorted_by, descending=self._descending)

    def print_runs(self, as_json: bool) -> None:
        runs = self._runs
        if as_json:
            for run in runs:
                print_json(self._as_object(run))
            return
        names = [("RUN", [run.name for run in runs]), ("STATUS", [*map(label_of, runs)])]
        steps: _Columns = [("STEP", [run.step for run in runs])]
        began = [("BEGAN (UTC)", [to_the_second(run.started) for run in runs])]
        took = [("TOOK", [*map(_took, runs)])]
        jobs = _if_any("JOB", [job.label if job else None for job in map(job_of, runs)])
        jobs += _if_any("NODES", [self._cut(getattr(job_of(run), "nodes", None)) for run in runs])
        numbers: _Columns = [
            (name, [_number(run.summary.get(name)) for run in runs]) for name in self._shown_metrics
        ]
        if self._best_title:
            best = self._best_title, [_number(self._sorted_by[run]) for run in runs]
            numbers[:0] = best, ("AT STEP", [*map(self._best_steps.get, runs)])
        tags = _if_any("TAGS", [",".join(run.tags) or None for run in runs])
        notes = _if_any("NOTE", [self._cut(run.note) for run in runs])
        columns = names + steps + began + took + jobs + numbers
        self._print(columns, runs, tags + notes, right=steps + took + numbers)

    def print_means(self, words: tuple[str, ...], as_json: bool, *, counts_all: bool) -> None:
        """Unless it `counts_all`, only the runs that finished well enter a mean."""
        over = sweep.settings_called(self._runs, words)
        varied = {name: values for name, values in self._settings.items() if name in over}
        self._settings = {
            name: values
            for name, values in self._settings.items()
            if name not in over and not sweep.is_a_place(name)
        }
        groups = [_Group(runs, counts_all) for runs in sweep.alike(self._runs, self._settings)]
        best = {group: sweep.spread_of(map(self._sorted_by.get, group.counted)) for group in groups}
        groups.sort(key=lambda g: sweep.place_of(getattr(best[g], "mean", None), self._descending))
        if as_json:
            for group in groups:
                print_json(
                    {
                        "runs": [run.id for run in group.counted],
                        "left_out": [run.id for run in group.left_out],
                        "summary": {
                            name: _spread_object(spread)
                            for name in self._metrics
                            if (spread := group.spread(name))
                        },
                        **({"best": _spread_object(best[group])} if self._best_title else {}),
                        "settings": self._settings_of(group.first),
                    }
                )
        else:
            counts: _Columns = [("RUNS", [len(group.counted) for group in groups])]
            left_out = _if_any("LEFT OUT", [group.left_out_text for group in groups])
            numbers: _Columns = [("STEP", [group.steps_text for group in groups])]
            if self._best_title:
                numbers += [(self._best_title, [group.text(best[group]) for group in groups])]
            for name in self._shown_metrics:
                numbers += [(name, [group.text(group.spread(name)) for group in groups])]
            firsts = [group.first for group in groups]
            self._print(counts + left_out + numbers, firsts, [], right=counts + numbers)
        for group in groups:
            if len(sweep.alike(group.counted, varied)) < len(group.counted):
                warn(
                    f"some runs in the mean with {group.first.name} have the same "
                    f"{', '.join(words)}, and each of them counts"
                )
        if len(groups) == len(self._runs) > 1:
            others = ", ".join([*self._settings][:_MOST_SETTINGS])
            warn(f"no two runs differ only in {', '.join(words)}; they also differ in {others}")

    @property
    def _shown_metrics(self) -> list[str]:
        return self._metrics if self._full or self._is_chosen else self._metrics[:_MOST_METRICS]

    def _print(
        self, first: _Columns, runs: list[RunFacts], last: _Columns, right: _Columns
    ) -> None:
        """Print a table that has the settings of `runs` between these columns."""
        telling = [name for name in self._settings if not sweep.is_a_place(name)]
        names = [*self._settings] if self._full else telling[:_MOST_SETTINGS]
        titles = _setting_titles(names, [title for title, _ in first], self._full)
        settings = [
            (title, [self._setting_text(name, run) for run in runs])
            for name, title in zip(names, titles, strict=True)
        ]
        header, cells = zip(*first, *settings, *last, strict=True)
        print_table(header, zip(*cells, strict=True), right=[title for title, _ in right])
        hidden = {
            "metric": len(self._metrics) - len(self._shown_metrics),
            "setting": len(self._settings) - len(names),
        }
        if more := [plural(count, f"more {noun}") for noun, count in hidden.items() if count]:
            warn(f"--full shows {' and '.join(more)}")

    def _as_object(self, run: RunFacts) -> dict[str, object]:
        names = [n for n in self._metrics if n in run.summary] if self._is_chosen else run.summary
        step = self._best_steps.get(run)
        best = None if step is None else {"step": step, "value": self._sorted_by[run]}
        return {
            "run": run.id,
            "name": run.name,
            "status": run.status,
            "ending": run.ending,
            "diverged": run.diverged,
            "attempt": run.attempt,
            "step": run.step,
            "started": run.started,
            "last_seen": run.last_seen,
            "job": msgspec.to_builtins(job_of(run)),
            "tags": run.tags,
            "note": run.note,
            "summary": json_numbers({name: run.summary[name] for name in names}),
            **({"best": best} if self._best_title else {}),
            "settings": self._settings_of(run),
        }

    def _settings_of(self, run: RunFacts) -> dict[str, Any]:
        return {name: of[run.id] for name, of in self._settings.items() if run.id in of}

    def _setting_text(self, name: str, run: RunFacts) -> str | None:
        if run.id not in self._settings[name]:
            return None
        value = self._settings[name][run.id]
        if isinstance(value, float) and not self._full:
            return f"{value:.6g}"
        is_word = isinstance(value, str) and value
        text = value if is_word else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return self._cut(text, end=_LONGEST_SETTING // 2)

    def _cut(self, text: str | None, end: int = 0) -> str | None:
        """Shorten a long text, and keep `end` characters of its end."""
        if self._full or text is None or len(text) <= _LONGEST_SETTING:
            return text
        return f"{text[: _LONGEST_SETTING - end - 4]}...{text[len(text) - end :]}"


class _Group:
    """Runs that differ only in the settings that the mean is over."""

    def __init__(self, runs: list[RunFacts], counts_all: bool) -> None:
        self.first = runs[0]
        self.left_out = [run for run in runs if not (counts_all or has_ended_well(run))]
        self.counted = [run for run in runs if counts_all or has_ended_well(run)]

    @property
    def left_out_text(self) -> str | None:
        labels = Counter("diverged" if run.diverged else label_of(run) for run in self.left_out)
        return ", ".join(f"{count} {label}" for label, count in labels.items()) or None

    @property
    def steps_text(self) -> str | None:
        steps = sorted(run.step for run in self.counted if run.step is not None)
        return "..".join(map(str, dict.fromkeys(steps[:1] + steps[-1:]))) or None

    def spread(self, metric: str) -> sweep.Spread | None:
        return sweep.spread_of(run.summary.get(metric) for run in self.counted)

    def text(self, spread: sweep.Spread | None) -> str | None:
        if spread is None:
            return None
        deviation = "" if spread.std is None else f" +- {spread.std:.2g}"
        share = f" (of {spread.runs})" * (spread.runs < len(self.counted))
        return number_text(spread.mean) + deviation + share


def _spread_object(spread: sweep.Spread | None) -> dict[str, object] | None:
    if spread is None:
        return None
    return {**json_numbers({"mean": spread.mean}), "std": spread.std, "runs": spread.runs}


def _if_any(title: str, cells: list[str | None]) -> _Columns:
    return [(title, cells)] if any(cells) else []


def _number(value: float | None) -> str | None:
    return None if value is None else number_text(value)


def _setting_titles(names: list[str], taken: list[str], full: bool) -> list[str]:
    """Call `args.learning_rate` by its last word, unless another column has that too."""
    words = [name if full else name.rpartition(".")[2] for name in names]
    counts = Counter([*words, *taken])
    titles = (word if counts[word] == 1 else name for name, word in zip(names, words, strict=True))
    return [f"config.{title}" if title in taken else title for title in titles]


def _took(run: RunFacts) -> str | None:
    try:
        span_us = parse_timestamp(run.last_seen) - parse_timestamp(run.started)
    except ValueError:  # Only a report written by other code has such a time.
        return None
    has_no_times = run.ending == "imported" and not span_us
    return None if has_no_times else duration_text(max(span_us / 1e6, 0))
