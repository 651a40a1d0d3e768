"""The plots in docs/benchmarks.md."""

from pathlib import Path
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


PLOTS = {"rounds": rounds}


def save(name: str, results: dict[str, Any], path: Path) -> None:
    figure = Figure((8, 4.2), layout="constrained")
    axes = figure.subplots()
    PLOTS[name](axes, results)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100, metadata={"Software": None})
