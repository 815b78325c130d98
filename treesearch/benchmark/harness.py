"""One server, the baseline and the peers, with the nodes and snapshots that the scenarios start from."""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

import treesearch
from treesearch import Node, TreesearchError
from treesearch.benchmark.baseline import Baseline
from treesearch.benchmark.gvisor import Gvisor
from treesearch.benchmark.timing import Contender, ContenderUnavailable, Sample, timed
from treesearch.benchmark.workload import LOAD, PROVE, START, require_proof
from treesearch.lineage import Lineage
from treesearch.settings import Settings
from treesearch.worker.bootstrap import preview_choice
from vmm import bootimage

TIMEOUT = 3600


class Harness(ExitStack):
    def __init__(self, settings: Settings, quick: bool) -> None:
        super().__init__()
        self.quick = quick
        self.notes: set[str] = set()
        """What could not be measured, and why."""
        self._settings = settings

    def __enter__(self) -> "Harness":
        with ExitStack() as stack:
            (cache := bootimage.cache_dir()).mkdir(parents=True, exist_ok=True)
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=cache)))
            chosen = self._settings.model_dump(include={"monitor", "accelerator", "kernel", "firecracker"})
            self.client = stack.enter_context(treesearch.local(self.folder / "data", **chosen))
            self.run = stack.enter_context(asyncio.Runner()).run
            self.monitor = self.run(preview_choice(self._settings, print)).monitor
            self.push(stack.pop_all())
        return self

    def scaled(self, full: int) -> int:
        return max(2, full // 10) if self.quick else full

    def extend(self, node: Node, *lines: str) -> Node:
        for line in lines:
            [node] = node.expand([line], timeout=TIMEOUT)
            if not node.observation or node.observation.exit_code:
                raise TreesearchError(f"the benchmark's set-up failed: {node.observation}")
        return node

    def start(self, *lines: str, template: str = "base") -> Node:
        return self.extend(self.client.tree(template=template).root, START, *lines, PROVE)

    @cached_property
    def empty(self) -> Node:
        return self.start()

    @cached_property
    def loaded(self) -> Node:
        return self.start(LOAD)

    @cached_property
    def baseline(self) -> Baseline:
        return self.new_baseline()

    def new_baseline(self, *lines: str) -> Baseline:
        baseline = Baseline(self.monitor, self._settings.kernel, Path(tempfile.mkdtemp(dir=self.folder)))
        self.run(baseline.make(*lines))
        return baseline

    @cached_property
    def gvisor(self) -> Gvisor:
        return Gvisor(self.folder / "gvisor")

    def if_available(self, name: str, make: Callable[[], Contender]) -> dict[str, Contender]:
        """The contender under its name or, if it cannot run here, nothing but a note."""
        try:
            return {name: make()}
        except ContenderUnavailable as error:
            self.notes.add(f"{name} was not measured: {error}")
            return {}

    def step(self, node: Node, line: str = PROVE, start: str | None = "cold", forks: int = 1) -> tuple[Sample, Node]:
        """One expand through the SDK, until every child has printed the secret. It is redone if `start` differs."""
        for _ in range(20):
            sample = Sample()
            with timed(sample, "ms"):
                children = node.expand([line] * forks, timeout=TIMEOUT)
                for child in children:
                    require_proof(child.observation.stdout if child.observation else "")
            if start is None or all(child.timings.start == start for child in children):
                sample["bytes"] = sum(child.size.stored for child in children)
                if forks == 1:
                    sample |= child.timings.model_dump(exclude={"start"})
                    sample |= {"own_ms": sample["ms"] - sample["run_ms"], "metadata": self._metadata_bytes(child)}
                return sample, child
        raise TreesearchError(f"the benchmark could not get a {start} start")

    def cold(self, node: Node, line: str = PROVE, forks: int = 1) -> Contender:
        return lambda: self.step(node, line, forks=forks)[0]

    def _metadata_bytes(self, node: Node) -> int:
        """Its manifest, and the maps that it did not inherit."""
        with closing(Lineage(self.folder / "data/lineage.db")) as lineage:
            own, parent = (lineage.nodes.manifest(str(each)) for each in (node.id, node.parent))
        new_maps = {own.memory.root, own.disk.root} - {parent.memory.root, parent.disk.root}
        blobs = self.folder / "data/store/blobs"
        return len(own.model_dump_json()) + sum((blobs / root).stat().st_size for root in new_maps if root)
