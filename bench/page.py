"""The HTML page of a long run, and of a wide one."""

import random
import tempfile
from pathlib import Path

import canonrep
from bench.commands import cost_of
from bench.timing import Row


def measure() -> list[Row]:
    long, wide = "page: 1,000,000 rows of 8 metrics", "page: 100 rows of 5,000 metrics"
    long_seconds, _, size = _page_of(1_000_000, 8)
    wide_seconds, memory, _ = _page_of(100, 5000)
    return [
        Row(long, "4 s", long_seconds, 4, 1),
        Row(f"{long}, size", "10 MB", size, 10e6, 1, "B"),
        Row(wide, "3 s", wide_seconds, 3, 1),
        Row(f"{wide}, memory", "400 MB", memory, 400e6, 1, "B"),
    ]


def _page_of(rows: int, metrics: int) -> tuple[float, int, int]:
    """Return the command's seconds and its peak memory, and the page's size."""
    with tempfile.TemporaryDirectory() as folder:
        spool, page, rng = Path(folder, "reports"), Path(folder, "page.html"), random.Random(0)
        with canonrep.Reporter(spool, run="long") as reporter:
            for step in range(rows):
                values = {f"metric_{number}": rng.random() for number in range(metrics - 1)}
                reporter.log(values | {"loss": 1 + rng.random() / (1 + step / 1e4)}, step=step)
        assert reporter.stats.logged == rows
        return *cost_of("page", spool, "-o", page), page.stat().st_size
