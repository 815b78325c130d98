"""A run's results as tables, as JSON with every sample, and as plots."""

import json
import os
import platform
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from treesearch.benchmark.harness import Harness
from treesearch.benchmark.targets import TARGETS, Samples
from treesearch.benchmark.timing import Sample
from treesearch.display import plain, size

_PLOTS = {
    "depth": ("depth of the parent", ["depth"], ["ms", "restore_ms", "capture_ms"]),
    "fan-out": ("forks in one call", ["fan-out"], ["ms"]),
    "dirty-size": ("MiB dirtied", ["memory MiB", "disk MiB", "plain write MiB"], ["capture_ms"]),
}


class BenchmarkReport:
    def __init__(self, harness: Harness) -> None:
        self.samples: Samples = {}
        self._harness = harness
        cpuinfo = Path("/proc/cpuinfo").read_text()
        self.hardware = {
            "cpu": cpuinfo.partition("model name")[2].split("\n")[0].strip("\t :"),
            "cores": len(os.sched_getaffinity(0)),
            "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1),
            "kernel": platform.release(),
            "python": platform.python_version(),
            "monitor": asdict(harness.monitor.compatibility),
        }

    def add(self, round: dict[str, Sample]) -> None:
        for name, sample in round.items():
            self.samples.setdefault(name, []).append(sample)

    def percentiles(self, name: str, field: str = "ms") -> list[float]:
        """The 50th, 95th and 99th, or none if the contender has no such field."""
        values = [sample[field] for sample in self.samples[name] if field in sample]
        return np.percentile(values, [50, 95, 99]).tolist() if values else []

    def show(self, console: Console) -> None:
        times = Table("ms", "n", "p50", "p95", "p99", "restore", "run", "capture", "stored", "memory", box=None)
        for name, taken in self.samples.items():
            whole = [f"{value:.1f}" for value in self.percentiles(name)] or [""] * 3
            phases = [self.percentiles(name, f"{phase}_ms") for phase in ("restore", "run", "capture")]
            sizes = [self.percentiles(name, field) for field in ("bytes", "resident")]
            cells = [f"{each[0]:.1f}" if each else "" for each in phases]
            cells += [size(each[0]) if each else "" for each in sizes]
            times.add_row(name, str(len(taken)), *whole, *cells)
        targets = Table("target", "goal", "measured", "", box=None)
        for target in TARGETS:
            if (ratio := target.ratio(self.samples)) is not None:
                verdict = "met" if target.met(ratio) else "[red]missed"
                targets.add_row(target.title, target.goal, f"{ratio:.2f}", verdict)
        for part in (plain(json.dumps(self.hardware)), times, "", targets, *map(plain, sorted(self._harness.notes))):
            console.print(part)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if find_spec("matplotlib"):
            self._plot(folder)
        else:
            self._harness.notes.add("There are no plots: they need the `bench` extra, which is matplotlib.")
        document = {
            "date": time.strftime("%Y-%m-%d"),
            "hardware": self.hardware,
            "quick": self._harness.quick,
            "ratios": {target.title: target.ratio(self.samples) for target in TARGETS},
            "notes": sorted(self._harness.notes),
            "samples": self.samples,
        }
        (folder / "results.json").write_text(json.dumps(document, indent=1))

    def _plot(self, folder: Path) -> None:
        from matplotlib.figure import Figure

        for title, (label, families, fields) in _PLOTS.items():
            axes = (figure := Figure(figsize=(6, 3.6), layout="constrained")).subplots()
            for family in families:
                names = [name for name in self.samples if name.removeprefix(family).strip().isdigit()]
                for field in fields if names else []:
                    middle, high, _ = np.array([self.percentiles(name, field) for name in names]).T
                    legend = field.removesuffix("ms").rstrip("_") or "whole call"
                    legend = legend if len(families) == 1 else family.removesuffix(" MiB")
                    steps = [int(name.split()[-1]) for name in names]
                    axes.errorbar(steps, middle, yerr=[0 * high, high - middle], marker="o", capsize=3, label=legend)
            if axes.has_data():
                axes.set(xscale="log", yscale="log", xlabel=label, ylabel="ms (p50, whisker to p95)")
                axes.legend()
                figure.savefig(folder / f"{title}.png")
