"""The figures that treesearch aims for, and whether a run has met them."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import StatisticsError, median
from typing import Literal

from treesearch.benchmark.timing import Samples

Verdict = Literal["met", "missed", "known miss", "met, though marked as a known miss"]
Median = Callable[[str], float]
"""Takes a contender's name and, after a colon, the fields to add up. With none, it is the whole time."""


@dataclass(frozen=True)
class Target:
    title: str
    figure: Callable[[Median], float]
    at_most: float | None = None
    at_least: float | None = None
    known_miss: float | None = None
    """For a goal that has not been reached: the worst figure that is not a regression."""
    emulated_only: bool = False
    timed: bool = True
    """It compares times, which a few samples cannot settle."""

    def measure(self, samples: Samples) -> float | None:
        """None if a contender was not measured."""

        def middle(term: str) -> float:
            name, _, fields = term.partition(":")
            return median(sum(each[field] for field in (fields or "ms").split("+")) for each in samples.get(name, ()))

        try:
            return self.figure(middle)
        except StatisticsError:
            return None

    def verdict(self, figure: float) -> Verdict:
        def within(bound: float | None) -> bool:
            return bound is not None and (figure <= bound if self.at_least is None else figure >= bound)

        if within(self.at_most if self.at_least is None else self.at_least):
            return "met" if self.known_miss is None else "met, though marked as a known miss"
        return "known miss" if within(self.known_miss) else "missed"

    @property
    def goal(self) -> str:
        sign, bound = ("≤", self.at_most) if self.at_least is None else ("≥", self.at_least)
        return f"{sign} {bound:g}" + ("" if self.known_miss is None else f" (for now {sign} {self.known_miss:g})")


def _ratio(numerator: str, denominator: str) -> Callable[[Median], float]:
    return lambda middle: middle(numerator) / middle(denominator)


def _mib(contender: str) -> Callable[[Median], float]:
    return lambda middle: middle(f"{contender}:bytes") / 2**20


def _sixteen_over_one(middle: Median) -> float:
    return middle("fan-out 16") / middle("16 baselines at once") / (middle("fan-out 1") / middle("fan-out baseline"))


_SNAPSHOTS = ":restore_ms+capture_ms"

TARGETS = [
    Target(
        "pytest: emulated VM ÷ gVisor", _ratio("pytest on VM", "pytest on gVisor"), at_least=3.5, emulated_only=True
    ),
    Target(
        "Search: emulated VM ÷ gVisor",
        _ratio("search on VM", "search on gVisor"),
        at_least=3,
        known_miss=2.5,
        emulated_only=True,
    ),
    Target("pytest: gVisor ÷ plain runsc", _ratio("pytest on gVisor", "pytest on plain runsc"), at_most=1.2),
    Target(
        "pytest: gVisor, warmed ÷ plain runsc", _ratio("pytest on gVisor, warmed", "pytest on plain runsc"), at_most=0.9
    ),
    Target(
        "pytest's bytes: plain runsc ÷ gVisor",
        _ratio("pytest on plain runsc:bytes", "pytest on gVisor:bytes"),
        at_least=20,
        known_miss=16,
        timed=False,
    ),
    Target("pytest's MiB in a VM", _mib("pytest on VM"), at_most=0.5, timed=False),
    Target("MiB of a VM's step that allocates 200 MiB and exits", _mib("allocate and exit"), at_most=2, timed=False),
    Target("Expand of 16 ÷ 16 baselines at once, over the same for 1", _sixteen_over_one, at_most=1.1, known_miss=1.25),
    Target(
        "Small checkpoint: after 200 MiB ÷ before", _ratio("checkpoint after 200 MiB", "checkpoint before"), at_most=1.3
    ),
    Target("Cold expand ÷ baseline", _ratio("cold", "baseline"), at_most=1.15, known_miss=1.9),
    Target(
        "Restore + capture, loaded: plain runsc ÷ VM",
        _ratio("loaded runsc" + _SNAPSHOTS, "loaded:own_ms"),
        at_least=20,
        known_miss=15,
    ),
    Target("Restore + capture, loaded: full ÷ VM", _ratio("full snapshots" + _SNAPSHOTS, "loaded:own_ms"), at_least=10),
    Target("Whole step, loaded: plain runsc ÷ VM", _ratio("loaded runsc", "loaded"), at_least=2.5, known_miss=1.45),
    Target(
        "Bytes a step, loaded: plain runsc ÷ VM",
        _ratio("loaded runsc:bytes", "loaded:bytes"),
        at_least=500,
        timed=False,
    ),
    Target("Restore: depth 1,000 ÷ 1", _ratio("depth 1000:restore_ms", "depth 1:restore_ms"), at_most=1.2),
    Target("Capture: depth 1,000 ÷ 1", _ratio("depth 1000:capture_ms", "depth 1:capture_ms"), at_most=1.2),
    Target("Metadata: depth 1,000 ÷ 1", _ratio("depth 1000:metadata", "depth 1:metadata"), at_most=1.2, timed=False),
    Target("Loaded ÷ empty", _ratio("loaded", "empty"), at_most=1.3),
    Target("4 GiB guest ÷ 512 MiB", _ratio("4 GiB", "empty"), at_most=1.3),
    Target("Random jumps ÷ one node", _ratio("random node", "same node"), at_most=1.3),
    Target("Hot ÷ cold", _ratio("hot", "cold"), at_most=0.3),
    Target(
        "Capture of 256 MiB of memory ÷ plain write",
        _ratio("memory MiB 256:capture_ms", "plain write MiB 256"),
        at_most=2,
    ),
    Target(
        "Capture of 256 MiB of disk ÷ plain write", _ratio("disk MiB 256:capture_ms", "plain write MiB 256"), at_most=2
    ),
    Target(
        "Idle sibling's memory ÷ bare monitor's",
        _ratio("idle sibling:resident", "idle bare monitor:resident"),
        at_most=1.1,
        known_miss=1.3,
    ),
    Target("Checkpoints 41 to 50 ÷ 1 to 10", _ratio("checkpoints 41-50", "checkpoints 1-10"), at_most=1.2),
]
