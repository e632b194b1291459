"""python -m bench [AREA...]: prints a table for each area, and draws build/speed.svg."""

import os
import platform
import sys
from importlib import metadata
from pathlib import Path

import canonrep
from bench import chart
from bench.timing import Row, measure_apart

# An area is a module of this package that has a function `measure`.
AREAS = sorted(
    path.stem for path in Path(__file__).parent.glob("*.py") if "\ndef measure(" in path.read_text()
)


def amount(value: float, unit: str) -> str:
    scales = {
        "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
        "B": [(1e6, "MB"), (1e3, "KB"), (1, "B")],
    }.get(unit, [(1, unit)])
    scale, name = next((pair for pair in scales if value >= pair[0]), scales[-1])
    return f"{value / scale:.3g} {name}" if value / scale < 999 else f"{value / scale:,.0f} {name}"


def line(row: Row) -> str:
    aim = "" if row.goal is None else f"{row.goal:.3g}x" + " (missed)" * (row.ratio > row.goal)
    ratio = f"{row.ratio:.3f}x" if row.ratio < 0.1 else f"{row.ratio:.2f}x"
    cells = [row.measure, row.against, amount(row.ours, row.unit), amount(row.theirs, row.unit)]
    return f"| {' | '.join([*cells, ratio, aim])} |"


def main(areas: list[str]) -> None:
    if unknown := set(areas) - set(AREAS):
        sys.exit(f"there is no area {unknown.pop()!r}; choose from {', '.join(AREAS)}")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("orjson", "msgspec"))
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(f"{canonrep.engine()} engine, {versions}")
    rows = []
    for area in areas or AREAS:
        measured = measure_apart(area)
        print(f"\n## {area}\n\n| Measure | Against | Ours | Theirs | Ratio | Aim |")
        print("|---|---|--:|--:|--:|--:|", *map(line, measured), sep="\n", flush=True)
        rows += measured
    if chart.draw(rows, Path("build", "speed.svg")):
        print("\nThe chart is in build/speed.svg")


main(sys.argv[1:])
