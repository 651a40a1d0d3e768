"""The plots in docs/benchmarks.md."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.servers import DEFAULTS, OURS, TUNED

COLORS = {OURS: "#1f5fd1", DEFAULTS: "#c0272d", TUNED: "#e9a23b"}


def rounds(axes: Axes, results: dict[str, Any]) -> None:
    sizes = list(map(int, results))
    for name, color in COLORS.items():
        axes.loglog(sizes, [each[name]["round_ms"] for each in results.values()], "o-", color=color, label=name)
    axes.set_xticks(sizes, list(results))
    axes.minorticks_off()
    axes.set(title="A quorum round (lower is better)", xlabel="Replicas", ylabel="Milliseconds")
    axes.yaxis.set_major_formatter("{x:g}")


def stalls(axes: Axes, results: dict[str, Any]) -> None:
    shared = {event: each for event, each in results.items() if DEFAULTS in each}
    for place, (name, color) in enumerate(COLORS.items()):
        costs = [each[name] for each in shared.values()]
        seconds = [None if None in each else median(cost["stall_s"] for cost in each) for each in costs]
        places = [row + 0.27 * (place - 1) for row in range(len(shared))]
        bars = axes.barh(places, [max(each or 0, 0.001) for each in seconds], 0.25, color=color, label=name, log=True)
        axes.bar_label(
            bars, ["trainers die" if each is None else f"{each:.2f} s" for each in seconds], padding=3, size=8
        )
    axes.set_yticks(range(len(shared)), list(shared))
    axes.invert_yaxis()
    axes.set(title="The survivors' stall (lower is better)", xlabel="Seconds", xlim=(0.001, 1000))
    axes.xaxis.set_major_formatter("{x:g}")


PLOTS = {"rounds": rounds, "stalls": stalls}


def save(name: str, results: dict[str, Any], path: Path) -> None:
    figure = Figure((8, 4.2), layout="constrained")
    axes = figure.subplots()
    PLOTS[name](axes, results)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100, metadata={"Software": None})
