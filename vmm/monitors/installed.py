"""Which release of a host's monitor restores a snapshot, and whether it may."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from vmm.compatibility import Compatibility, incompatibility
from vmm.machine import MachineError, Monitor
from vmm.manifest import Manifest

log = logging.getLogger(__name__)

REBUILD = "Make the template again with `treesearch build` or `treesearch pull`, and start new trees from it"


class CannotRestore(MachineError):
    """This host cannot restore that snapshot."""


class InstalledMonitors:
    def __init__(
        self,
        monitors: Sequence[Monitor],
        downloads: Mapping[str, Callable[[], Monitor]] = {},
        refuse_unsafe_balloon: bool = False,
    ) -> None:
        """Of the monitors of one series, the first is used. `downloads`, by version, block and are used last."""
        self._refuse_unsafe_balloon = refuse_unsafe_balloon
        self._warned: set[str] = set()
        self._inspected = {monitors[0]}
        """The server tells what the first one lacks as it starts."""
        self._monitors = {each.compatibility.series: each for each in reversed(monitors)}
        self._downloading: dict[str, asyncio.Future[Monitor]] = {}
        promised = {replace(monitors[0].compatibility, version=version): get for version, get in downloads.items()}
        self._downloads = {compatibility.series: get for compatibility, get in promised.items()}
        by_series: dict[str, Compatibility] = {}
        for compatibility in (*(each.compatibility for each in monitors), *promised):
            by_series.setdefault(compatibility.series, compatibility)
        self.compatibilities = list(by_series.values())
        """One for each series that the host can restore."""

    def installed(self, manifest: Manifest) -> Monitor | None:
        return self._monitors.get(manifest.compatibility.series)

    async def choose(self, manifest: Manifest) -> Monitor:
        if refusal := incompatibility(self.compatibilities, manifest.compatibility):
            raise CannotRestore(refusal)
        if manifest.has_unsafe_balloon:
            self._check_balloon(manifest)
        monitor = self.installed(manifest) or await self._download(manifest.compatibility.series)
        if monitor not in self._inspected:
            self._inspected.add(monitor)
            if missing := ", ".join(await asyncio.to_thread(monitor.missing_protections)):
                version = monitor.compatibility.version
                log.warning("Release %s runs its nodes without these protections: %s", version, missing)
        return monitor

    def _check_balloon(self, manifest: Manifest) -> None:
        danger = f"has a balloon, through which it could take over Firecracker {manifest.compatibility.version}"
        danger += " (CVE-2026-122192)"
        if self._refuse_unsafe_balloon:
            raise CannotRestore(f"its guest {danger}, and refuse_unsafe_balloon is set. {REBUILD}")
        if manifest.boot not in self._warned:
            self._warned.add(manifest.boot)
            log.warning("A guest %s. %s. `treesearch doctor` lists the templates and trees.", danger, REBUILD)

    async def _download(self, series: str) -> Monitor:
        """Forks that wait share one attempt. After a failure, the next fork tries again."""
        if not (attempt := self._downloading.get(series)) or (attempt.done() and attempt.exception()):
            attempt = self._downloading[series] = asyncio.ensure_future(asyncio.to_thread(self._downloads[series]))
        try:
            self._monitors[series] = await asyncio.shield(attempt)
        except (MachineError, OSError) as error:
            raise CannotRestore(f"it needs release {series} of its monitor, and {error}") from error
        return self._monitors[series]
