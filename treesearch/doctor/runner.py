"""Runs the checks in order, on the monitor that a server with these settings would choose."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import treesearch
from treesearch import Client, TreesearchError
from treesearch.doctor import benchmark, clocks, guests, host, isolation, verbs
from treesearch.doctor.findings import Finding, run_check
from treesearch.lineage import DatabaseError, Lineage
from treesearch.server_process import lock_folder, temporary_data_dir
from treesearch.settings import Settings
from treesearch.worker.bootstrap import preview_choice
from treesearch.worker.error_mapping import translating
from vmm import bootimage
from vmm.probe.choice import Choice, StoredSnapshots

_GUEST_SETTINGS = {"kernel", "firecracker", "disk_transport", "runsc"}
"""The settings that the throw-away server takes over. Others could make it write to the user's repository."""


def set_up(settings: Settings, progress: Callable[[str], None]) -> None:
    """Build the guest and choose a monitor, so that the first server need not."""
    with translating():
        bootimage.base_disk(bootimage.cache_dir(), progress)
        asyncio.run(preview_choice(settings, progress))


class CheckRunner:
    def __init__(self, settings: Settings, progress: Callable[[str], None]) -> None:
        self.settings, self._progress = settings, progress
        self.choice: Choice | None = None
        # Beside the real data, since what may be mounted and how fast it is depend on the file system.
        self._scratch_parent = host.nearest_folder(settings.data_dir)

    def findings(self, deep: bool) -> Iterator[Finding]:
        yield from (requirements := list(host.requirements(self.settings)))
        yield from host.stored_balloons(self.settings, named=not deep)
        if not deep and any(finding.status == "failed" for finding in requirements):
            return
        stored, check = StoredSnapshots(), "monitor"
        try:
            stored = self._stored()
        except (TreesearchError, DatabaseError, OSError) as error:
            yield Finding("stored snapshots", "failed", f"lineage.db cannot be read: {error}")
        try:
            with translating():
                bootimage.base_disk(bootimage.cache_dir(), self._progress)
                choosing = preview_choice(self.settings, self._progress, stored, self._scratch_parent, retry=True)
                choice = self.choice = asyncio.run(choosing)
                missing = host.missing_protections(choice)
            yield from host.monitor(choice)
            yield from host.protections(missing)
            yield (gvisor := host.gvisor(self.settings, choice))
            check = "fork"
            with translating(), self._server(choice) as client:
                checks = {"fork": partial(guests.fork, client)} | (deep_checks(client, choice, missing) if deep else {})
                yield from self._run(checks, deep)
            if self.settings.runtime == "gvisor" and gvisor.status == "ok":
                with translating(), self._server(choice, "gvisor") as client:
                    yield from self._run(verb_checks(client, "gvisor"), with_progress=True)
        except TreesearchError as error:
            fix = "Follow the advice in the detail, or try --accelerator emulated."
            yield Finding(check, "failed", str(error), fix)

    def _run(self, checks: Mapping[str, Callable[[], str]], with_progress: bool) -> Iterator[Finding]:
        for number, (name, work) in enumerate(checks.items(), 1):
            if with_progress:
                self._progress(f"Checking {number} of {len(checks)}: {name}")
            yield (finding := run_check(name, work))
            if with_progress and finding.status != "ok":  # For whoever does not wait for the report.
                self._progress(f"  {finding.status}: {finding.detail}")

    def _stored(self) -> StoredSnapshots:
        if not os.path.exists(file := self.settings.data_dir / "lineage.db"):
            return StoredSnapshots()
        with closing(Lineage(file)) as lineage:
            return lineage.stored_snapshots()

    @contextmanager
    def _server(self, choice: Choice, runtime: str = "vm") -> Iterator[Client]:
        chosen = self.settings.model_dump(include=_GUEST_SETTINGS) | {"runtime": runtime}
        chosen |= {"monitor": choice.candidate.monitor, "accelerator": choice.candidate.accelerator}
        with ExitStack() as stack:
            stack.enter_context(lock_folder(folder := stack.enter_context(temporary_data_dir(self._scratch_parent))))
            variables = {f"TREESEARCH_{name.upper()}" for name in ("config", *Settings.model_fields)}
            hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.upper() in variables}
            stack.callback(os.environ.update, hidden)
            yield stack.enter_context(treesearch.local(folder / "data", **chosen))


def verb_checks(client: Client, group: str) -> dict[str, Callable[[], str]]:
    checks = verbs.expand, verbs.branch, verbs.checkpoint, verbs.rollback, verbs.prune
    return {f"{group}: {check.__name__}": partial(check, client) for check in checks}


def deep_checks(client: Client, choice: Choice, missing: dict[str, str]) -> dict[str, Callable[[], str]]:
    idle_node = clocks.Clocks(client)
    return {
        **verb_checks(client, "verb"),
        "clock: wall": idle_node.wall,
        "clock: monotonic": idle_node.monotonic,
        "clock: timers": idle_node.timers,
        "clock: pause": partial(clocks.pause, client),
        "isolation: memory": partial(isolation.memory, client),
        "isolation: disk": partial(isolation.disk, client),
        "isolation: randomness": partial(isolation.randomness, client),
        "isolation: network": partial(isolation.network, client),
        "isolation: balloon": partial(isolation.balloon, client, choice.monitor.gives_balloon),
        "isolation: confinement": partial(isolation.confinement, client, set(missing)),
        "benchmark: cold step": partial(benchmark.step, client, "cold"),
        "benchmark: hot step": partial(benchmark.step, client, "hot"),
    }
