"""A run's results against the ratios that treesearch aims for: as tables, as JSON with every sample, and as plots."""

import json
import os
import platform
import time
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
from rich.console import Console
from rich.table import Table

from treesearch.benchmark.harness import Harness
from treesearch.benchmark.timing import Sample
from treesearch.display import plain, size

Samples = dict[str, list[Sample]]

_PLOTS = {
    "depth": ("depth of the parent", ["depth"], ["ms", "restore_ms", "capture_ms"]),
    "fan-out": ("forks in one call", ["fan-out"], ["ms"]),
    "dirty-size": ("MiB dirtied", ["memory MiB", "disk MiB", "plain write MiB"], ["capture_ms"]),
}


@dataclass(frozen=True)
class Target:
    """Each side names a contender and, after a colon, the fields to add up. With none, it is the whole time."""

    title: str
    numerator: str
    denominator: str
    at_most: float = float("inf")
    at_least: float = 0
    scale: float = 1
    """What the denominator is multiplied by."""

    def ratio(self, samples: Samples) -> float | None:
        """None if either side was not measured."""
        numerator, denominator = _median(samples, self.numerator), _median(samples, self.denominator)
        return numerator / (denominator * self.scale) if numerator and denominator else None

    def met(self, ratio: float) -> bool:
        return self.at_least <= ratio <= self.at_most

    @property
    def goal(self) -> str:
        return f"≥ {self.at_least:g}" if self.at_least else f"≤ {self.at_most:g}"


def _median(samples: Samples, term: str) -> float | None:
    name, _, fields = term.partition(":")
    taken = samples.get(name)
    return median(sum(each[field] for field in (fields or "ms").split("+")) for each in taken) if taken else None


_SNAPSHOTS = ":restore_ms+capture_ms"
_CORES = min(16, len(os.sched_getaffinity(0)))

TARGETS = [
    Target("Cold expand ÷ baseline", "cold", "baseline", at_most=1.15),
    Target("Restore + capture, loaded: gVisor ÷ ours", "gVisor" + _SNAPSHOTS, "loaded:own_ms", at_least=20),
    Target("Restore + capture, loaded: full ÷ ours", "full snapshots" + _SNAPSHOTS, "loaded:own_ms", at_least=10),
    Target("Whole step, loaded: gVisor ÷ ours", "gVisor", "loaded", at_least=2.5),
    Target("Bytes a step, loaded: gVisor ÷ ours", "gVisor:bytes", "loaded:bytes", at_least=500),
    Target("Restore: depth 1,000 ÷ 1", "depth 1000:restore_ms", "depth 1:restore_ms", at_most=1.2),
    Target("Capture: depth 1,000 ÷ 1", "depth 1000:capture_ms", "depth 1:capture_ms", at_most=1.2),
    Target("Metadata: depth 1,000 ÷ 1", "depth 1000:metadata", "depth 1:metadata", at_most=1.2),
    Target("Loaded ÷ empty", "loaded", "empty", at_most=1.3),
    Target("4 GiB guest ÷ 512 MiB", "4 GiB", "empty", at_most=1.3),
    Target("Expand of 16 ÷ (16 baselines ÷ cores)", "fan-out 16", "fan-out baseline", at_most=1.2, scale=16 / _CORES),
    Target("Random jumps ÷ one node", "random node", "same node", at_most=1.3),
    Target("Hot ÷ cold", "hot", "cold", at_most=0.3),
    Target("Capture of 256 MiB of memory ÷ plain write", "memory MiB 256:capture_ms", "plain write MiB 256", at_most=2),
    Target("Capture of 256 MiB of disk ÷ plain write", "disk MiB 256:capture_ms", "plain write MiB 256", at_most=2),
    Target(
        "Idle sibling's memory ÷ bare monitor's", "idle sibling:resident", "idle bare monitor:resident", at_most=1.1
    ),
    Target("Checkpoints 41 to 50 ÷ 1 to 10", "checkpoints 41-50", "checkpoints 1-10", at_most=1.2),
]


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
