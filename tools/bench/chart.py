"""The chart in docs/performance.md."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from tools.bench.harness import Race


def draw(races: list[Race], path: Path) -> None:
    """Draw each ratio as a bar, with a mark at its target."""
    figure = Figure(figsize=(10, 1 + 0.3 * len(races)), layout="constrained")
    axes, rows, edge = figure.subplots(), range(len(races)), 1.25
    colours = ["#2b7bba" if race.met else "#d9822b" for race in races]
    axes.barh(rows, [min(race.ratio, edge) for race in races], 0.6, color=colours)
    axes.scatter([race.target for race in races], rows, 160, "black", "|", label="target")
    axes.set_yticks(rows, [race.name for race in races])
    right = axes.secondary_yaxis("right")
    right.set_yticks(rows, [f"{race.ratio:.2f}x {race.rival}" for race in races])
    axes.set(xlim=(0, edge), ylim=(len(races) - 0.5, -0.5))
    axes.set_xlabel("time, over that of the fastest peer")
    figure.legend(loc="outside lower right", frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "streamrt"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
