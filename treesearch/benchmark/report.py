"""A run's results against the targets: as tables in Markdown, as JSON with every sample, and as plots."""

import json
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from treesearch.benchmark.harness import Harness
from treesearch.benchmark.real_steps import CHAIN, CONTENDERS, WORKLOADS
from treesearch.benchmark.targets import TARGETS, Target
from treesearch.benchmark.timing import Sample, Samples
from treesearch.display import size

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

    def figures(self) -> dict[Target, float]:
        """Of the targets that were measured, and that apply to this host."""
        emulated = self._harness.monitor.compatibility.accelerator == "tcg"
        measured = {target: target.measure(self.samples) for target in TARGETS if emulated or not target.emulated_only}
        return {target: figure for target, figure in measured.items() if figure is not None}

    def regressions(self) -> list[Target]:
        """A quick run has too few samples to judge times by."""
        missed = [target for target, figure in self.figures().items() if target.verdict(figure) == "missed"]
        return [target for target in missed if not (target.timed and self._harness.quick)]

    def markdown(self) -> str:
        host = json.dumps(self.hardware)
        gvisor = f"gVisor is `runsc` {version}." if (version := self._harness.gvisor_version) else ""
        tables = *self._real_steps(), self._forks(), self._targets()
        return "\n\n".join(filter(None, [f"`{host}`", gvisor, *tables, *sorted(self._harness.notes)]))

    def _real_steps(self) -> Iterator[str]:
        def row(title: str, names: Sequence[str], field: str, show: Callable[[float], str]) -> list[str]:
            return [title, *(show(self.percentiles(name, field)[0]) if name in self.samples else "" for name in names)]

        names = {workload.title: [*map(workload.row, CONTENDERS)] for workload in WORKLOADS}
        names = {title: each for title, each in names.items() if self.samples.keys() & each}
        for heading, field, show in (
            ("Whole call, ms", "ms", _ms),
            ("CPU time, ms", "cpu_ms", _ms),
            ("On disk", "bytes", size),
        ):
            rows = [row(title, each, field, show) for title, each in names.items()]
            if field == "ms" and CHAIN.title in names:
                later_steps = len(CHAIN.taken(self._harness.quick)) - 1
                title = f"Forced restores, in its {later_steps} later steps"
                rows.append(row(title, names[CHAIN.title], "restores", "{:g}".format))
            yield _table([heading, *CONTENDERS], rows)

    def _forks(self) -> str:
        real, rows = {workload.row(name) for workload in WORKLOADS for name in CONTENDERS}, []
        for name, taken in self.samples.items():
            if name not in real:
                whole = [*map(_ms, self.percentiles(name))] or [""] * 3
                phases = [self.percentiles(name, f"{phase}_ms") for phase in ("restore", "run", "capture")]
                sizes = [self.percentiles(name, field) for field in ("bytes", "resident")]
                cells = [_ms(each[0]) if each else "" for each in phases]
                cells += [size(each[0]) if each else "" for each in sizes]
                rows.append([name, str(len(taken)), *whole, *cells])
        return _table(["ms", "Samples", "p50", "p95", "p99", "Restore", "Run", "Capture", "Stored", "Memory"], rows)

    def _targets(self) -> str:
        rows, regressions = [], self.regressions()
        for target, figure in self.figures().items():
            verdict: str = target.verdict(figure)
            if verdict == "missed":
                verdict = "**missed**" if target in regressions else "missed, in too few samples to count"
            rows.append([target.title, target.goal, f"{figure:.2f}", verdict])
        return _table(["Target", "Goal", "Measured", ""], rows)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if find_spec("matplotlib"):
            self._plot(folder)
        else:
            self._harness.notes.add("There are no plots: they need the `bench` extra, which is matplotlib.")
        document = {
            "date": time.strftime("%Y-%m-%d"),
            "hardware": self.hardware,
            "gvisor": self._harness.gvisor_version,
            "quick": self._harness.quick,
            "ratios": {target.title: target.measure(self.samples) for target in TARGETS},
            "notes": sorted(self._harness.notes),
            "samples": self.samples,
        }
        (folder / "results.json").write_text(json.dumps(document, indent=1))
        (folder / "results.md").write_text(self.markdown() + "\n")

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


def _ms(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it can be read in a terminal too. With no rows, it is empty."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = header, ["-" * width for width in widths], *rows
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines) if rows else ""
