"""Draws the targets of a report: `python -m benchmarks.peers.chart REPORT.json CHART.svg`."""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

MET, MISSED, INK = "#1b7f5c", "#c2501b", "#444444"
TICKS = (0.25, 0.5, 1, 2, 4, 8, 16)


def comparisons(report):
    """Yield a label and speed-ups for each pair of Orchestra and a peer, with its first target."""
    for name, result in report["workloads"].items():
        seen = set()
        for verdict in result["targets"]:
            subject, rival = verdict["subject"], verdict["rival"]
            # An overhead that was measured as less than nothing has no ratio to draw.
            if verdict["problem"] or min(verdict["ratios"]) <= 0 or (subject, rival) in seen:
                continue
            seen.add((subject, rival))
            ratios = [verdict["median"], verdict["bound"], *verdict["ratios"]]
            case = "" if subject.partition(",")[2] in rival else subject.removeprefix("Orchestra")
            case = case if subject.startswith("Orchestra") else f", {subject}"
            if result["contenders"][rival]["role"] == "peer":
                speeds = [each if verdict["higher_is_better"] else 1 / each for each in ratios]
                yield f"{name.replace('_', ' ')}{case}: {rival}", verdict["met"], speeds


def draw(report, path):
    labels, verdicts, speeds = zip(*comparisons(report), strict=True)
    figure = Figure((8, 1.2 + 0.3 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for row, (is_met, (median, target, *rounds)) in enumerate(zip(verdicts, speeds, strict=True)):
        colour, name = (MET, "target met") if is_met else (MISSED, "target missed")
        axes.barh(row, median - 1, 0.6, 1, color=colour, label=name)
        axes.plot([min(rounds), max(rounds)], [row, row], color=INK, linewidth=1, label="range")
        axes.plot(target, row, "D", color="white", markeredgecolor=INK, ms=5, label="target")
    axes.axvline(1, color=INK, linewidth=1)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.4, -0.6), xlabel="Orchestra's speed over the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    named = {name: each for each, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(named.values(), named, loc="outside upper right", ncols=4, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "orchestra"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
