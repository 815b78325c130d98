"""Samples, and how contenders take turns."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from treesearch import TreesearchError

TIMEOUT = 3600

Sample = dict[str, float]
"""Milliseconds under names that end in `ms`, and bytes or counts under the rest. `ms` alone is the whole."""

Samples = dict[str, list[Sample]]
"""By contender."""

Contender = Callable[[], Sample]
"""One of the things that a scenario compares. Each call measures it once."""


class ContenderUnavailable(Exception):
    """A contender cannot run on this host. The message says why."""


@dataclass
class Scenario:
    """Contenders that take turns, so that each meets the same host at the same time."""

    contenders: Mapping[str, Contender]
    rounds: int
    settle_seconds: float = 0.15
    """The wait before each turn, so that one's background work is not billed to the next. `sustained` has none."""

    def round(self, on_turn: Callable[[str], object] = lambda name: None) -> dict[str, Sample]:
        samples = {}
        for name, contender in self.contenders.items():
            on_turn(name)
            time.sleep(self.settle_seconds)
            try:
                samples[name] = contender()
            except ContenderUnavailable as error:
                raise TreesearchError(f"{name} stopped working: {error}") from error
        return samples


@contextmanager
def timed(sample: Sample, name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    sample[name] = (time.perf_counter() - began) * 1000


def write_durably(path: Path, pieces: Iterable[bytes | memoryview]) -> int:
    with path.open("wb") as file:
        size = sum(map(file.write, pieces))
        file.flush()
        os.fsync(file.fileno())
    return size


def resident_bytes(pids: Iterable[int]) -> int:
    """Proportional set size: shared pages are split among those who share them."""
    total = 0
    for pid in pids:
        with suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0]) << 10
    return total


def process_tree(pid: int) -> list[int]:
    """A process and all its descendants."""
    found = [pid]
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in listing.read_text().split():
                found += process_tree(int(child))
    return found
