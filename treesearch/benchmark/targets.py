"""The ratios that treesearch aims for. Each compares medians from one scenario."""

import os
from dataclasses import dataclass
from statistics import median

from treesearch.benchmark.timing import Sample

Samples = dict[str, list[Sample]]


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
