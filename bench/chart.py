"""Draws the headline ratios of one run as bars."""

from pathlib import Path

from bench.timing import Row

_WORKLOADS = ("tokens", "records", "floats", "text", "trace", "1 KB")
_PANELS = {
    "encode": "against sorted orjson or msgspec",
    "check": "against orjson: parse, write, compare",
    "encode + persist": "against orjson or msgspec, then fsync",
}


def draw(rows: list[Row], path: Path) -> bool:
    """Return False if the run lacks a panel's rows."""
    ratios = {row.measure: row.ratio for row in rows if "standard library" not in row.against}
    panels = {
        title: {name: ratios[key] for name in _WORKLOADS if (key := f"{title}: {name}") in ratios}
        for title in _PANELS
    }
    if not all(panels.values()):
        return False

    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    widest = max(1, *(ratio for bars in panels.values() for ratio in bars.values()))
    for axes, (title, bars) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        drawn = axes.barh(list(bars), list(bars.values()), color="#2f6f9f", height=0.65)
        axes.axvline(1, color="#b04a3a", linewidth=1, zorder=0)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.bar_label(drawn, fmt="%.2fx", padding=4, bbox=backing)
        axes.set_title(f"{title}\n{_PANELS[title]}", fontsize=10)
        axes.set(xlim=(0, widest * 1.25), xticks=[0, 0.5, 1], ylim=(len(bars) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("canonrep's time over the other's; shorter is faster", fontsize=10)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    return True
