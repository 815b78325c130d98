"""One server, the baseline and the peers, with the nodes and snapshots that the scenarios start from."""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import treesearch
from storage.maps import Volume
from storage.store import Store
from storage.volumes import Volumes
from treesearch import Incompatible, Node, Tree, TreesearchError
from treesearch.benchmark import template
from treesearch.benchmark.baseline import Baseline
from treesearch.benchmark.cpu import CpuClock
from treesearch.benchmark.host import HostRunner
from treesearch.benchmark.runsc import RunscRunner
from treesearch.benchmark.service import ServiceRunner
from treesearch.benchmark.shell import Shell
from treesearch.benchmark.timing import TIMEOUT, Contender, ContenderUnavailable, Sample, timed
from treesearch.benchmark.workload import LOAD, PROVE, START, require_proof
from treesearch.lineage import Lineage
from treesearch.models.projects import DEFAULT_PROJECT
from treesearch.settings import Settings
from treesearch.worker.bootstrap import preview_choice
from vmm import bootimage
from vmm.bootimage import BuildError, Progress
from vmm.gvisor import root_image, runsc
from vmm.machine import MonitorUnusable

T = TypeVar("T")


class Harness(ExitStack):
    def __init__(self, settings: Settings, quick: bool, progress: Progress = print) -> None:
        super().__init__()
        self.quick = quick
        self.notes: set[str] = set()
        """What could not be measured, and why."""
        self.gvisor_version: str | None = None
        self._settings, self._progress = settings, progress
        self._absent: set[str] = set()
        self._trees: dict[str, Tree] = {}

    def __enter__(self) -> "Harness":
        with ExitStack() as stack:
            (cache := bootimage.cache_dir()).mkdir(parents=True, exist_ok=True)
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=cache)))
            chosen = self._settings.model_dump(include={"monitor", "accelerator", "kernel", "firecracker", "runsc"})
            self.cpu = stack.enter_context(closing(CpuClock()))  # Before the server, which it must count.
            self.client = stack.enter_context(treesearch.local(self.folder / "data", runtime="vm", **chosen))
            self.run = stack.enter_context(asyncio.Runner()).run
            self.monitor = self.run(preview_choice(self._settings, self._progress)).monitor
            self.push(stack.pop_all())
        if refused := self.cpu.refused:
            self.notes.add(f"CPU time is the whole host's, since perf_event_open was refused ({refused.strerror}).")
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
    def library(self) -> Path | None:
        return self.attempt("library_tests", lambda: template.toolz(self._progress))

    def service(self, runtime: str, warmed: bool = False) -> ServiceRunner:
        return ServiceRunner(self.cpu, self._tree(runtime), self.folder / "data/store", warmed)

    @cached_property
    def host(self) -> HostRunner:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        template.unpack(*self._template_disk(), folder / "root")
        return HostRunner(self.cpu, self.enter_context(closing(Shell())), folder / "root", folder)

    @cached_property
    def runsc(self) -> RunscRunner:
        return self.new_runsc()

    def new_runsc(self, *lines: str) -> RunscRunner:
        program, image = runsc.find(bootimage.cache_dir(), self._settings.runsc, self._progress), self.folder / "erofs"
        self.gvisor_version = runsc.version(program)
        if not image.exists():
            root_image.build(*self._template_disk(), image, bootimage.cache_dir(), self._progress)
        shell, folder = self.enter_context(closing(Shell())), Path(tempfile.mkdtemp(dir=self.folder))
        return RunscRunner(self.cpu, shell, program, image, folder, "\n".join(lines))

    def attempt(self, name: str, make: Callable[[], T]) -> T | None:
        """What `make` returns or, if that cannot be had here, nothing but a note. It is then not tried again."""
        try:
            return None if name in self._absent else make()
        except (ContenderUnavailable, BuildError, MonitorUnusable, Incompatible) as error:
            self._absent.add(name)
            self.notes.add(f"{name} was not measured: {error}")
            return None

    def if_available(self, name: str, make: Callable[[], Contender]) -> dict[str, Contender]:
        return {name: contender} if (contender := self.attempt(name, make)) else {}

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

    def _tree(self, runtime: str) -> Tree:
        """In the template of the real steps."""
        if not self._trees:
            template.build(self.client, Path(tempfile.mkdtemp(dir=self.folder)), self.library, self._progress)
            self._trees["vm"] = self.client.tree(template=template.NAME)
        if runtime not in self._trees:
            self._trees[runtime] = self.client.tree(template=template.NAME, runtime=runtime)
        return self._trees[runtime]

    def _template_disk(self) -> tuple[Volumes, Volume]:
        """That of its build's last step, which was shut down cleanly. The running template's may be half written."""
        self._tree("vm")
        with closing(Lineage(self.folder / "data/lineage.db")) as lineage:
            last_step = lineage.templates.get(template.NAME, DEFAULT_PROJECT).node
            return Volumes(Store(self.folder / "data/store")), lineage.nodes.manifest(str(last_step)).disk

    def _metadata_bytes(self, node: Node) -> int:
        """Its manifest, and the maps that it did not inherit."""
        with closing(Lineage(self.folder / "data/lineage.db")) as lineage:
            own, parent = (lineage.nodes.manifest(str(each)) for each in (node.id, node.parent))
        new_maps = {own.memory.root, own.disk.root} - {parent.memory.root, parent.disk.root}
        store = Store(self.folder / "data/store")
        return len(own.model_dump_json()) + sum(store.size(root) for root in new_maps if root)
