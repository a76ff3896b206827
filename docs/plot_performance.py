"""Draws performance.svg from the output of `chatui bench --against LLAMA_BENCH --json`. Needs matplotlib.

Usage: python -P docs/plot_performance.py RESULT.json...
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

COLOURS = {"chatui": "#3b6fd4", "llama-bench": "#b4b9c2"}
LABELS = {"chatui": "chatui", "llama-bench": "ik_llama.cpp"}


def best_of(engine, speed):
    rates = [rate for name, rate in speed["tokens_per_s"].items() if name.startswith(engine)]
    return max(rates, key=lambda rate: rate["median"])


def draw(axes, speeds):
    """Each row is scaled to the peer's median, as the models' speeds lie far apart."""
    for row, speed in enumerate(speeds):
        unit = best_of("llama-bench", speed)["median"]
        for shift, (engine, colour) in zip((-0.19, 0.19), COLOURS.items(), strict=True):
            low, median, high = (best_of(engine, speed)[key] / unit for key in ("low", "median", "high"))
            axes.barh(row + shift, median, 0.36, color=colour, label=None if row else LABELS[engine])
            axes.plot([low, high], [row + shift] * 2, color="#222", linewidth=0.8)
            axes.annotate(f" {median * unit:,.0f}", (high, row + shift), va="center", fontsize=8)
    first = speeds[0]
    axes.set_title(first["test"].capitalize() + (f" at depth {first['depth']:,}" if first["depth"] else ""))
    axes.set_xlabel("times ik_llama.cpp's speed")
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)


def main(paths):
    reports = [json.loads(Path(path).read_text()) for path in paths]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chatui"})
    figure, panels = pyplot.subplots(1, len(reports[0]["speeds"]), figsize=(11, 4), sharey=True, layout="constrained")
    for index, axes in enumerate(panels):
        draw(axes, [report["speeds"][index] for report in reports])
    names = [Path(report["model"]).stem for report in reports]
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    title = "Labels are median tokens per second; lines span the slowest and fastest round"
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False, title=title
    )
    figure.savefig(Path(__file__).with_name("performance.svg"), metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1:])
