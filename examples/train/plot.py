"""Plots every result that train.py has left in a folder."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

COLOURS = {"trees": "tab:blue", "chains": "tab:orange"}
TITLES = {"held-out": "Held-out tasks", "train": "Each update's own episodes"}


def draw(folder):
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("*/curves.json"))]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (curve, title) in zip(figure.subplots(1, 2, sharey=True), TITLES.items(), strict=True):
        lines = {}
        for result in results:
            points = [[point[name] for point in result[curve]] for name in ("tokens", "success")]
            [lines[result["method"]]] = axes.plot(*points, ".-", color=COLOURS[result["method"]], alpha=0.8)
        axes.set(title=title, xlabel="Tokens sampled for training", ylabel="Solved", ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(lines.values(), lines, loc="lower right")
        axes.label_outer()
    figure.savefig(path := folder / "success.png", dpi=100)
    return path


if __name__ == "__main__":
    print(draw(Path(sys.argv[1])))
