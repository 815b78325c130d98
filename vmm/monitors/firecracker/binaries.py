"""The Firecracker binaries of this host: the user's own, the one on PATH, and those that were downloaded."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

from vmm import versions
from vmm.machine import MachineError, Monitor, MonitorUnusable
from vmm.monitors.firecracker import release
from vmm.monitors.firecracker.machine import Firecracker
from vmm.monitors.installed import InstalledMonitors

log = logging.getLogger(__name__)


async def find_firecracker(
    cache: Path, given: Path | None, download: Callable[[], Awaitable[str | None]]
) -> Firecracker:
    """The one that boots new guests. `download` fetches the pinned release into `cache`, or says why it cannot."""
    if found := await asyncio.to_thread(_preferred, cache, given):
        return found
    cause = await download()
    if not (found := next(iter(await asyncio.to_thread(_downloaded, cache)), None)):
        fix = "Download it yourself and name the binary in TREESEARCH_FIRECRACKER"
        raise MonitorUnusable(cause or f"the downloaded {release.PINNED.binary(cache)} does not run", fix)
    if cause:  # A host that ran before an upgrade must still run, though it is offline now.
        log.warning("Firecracker %s is no longer supported, but stays in use: %s", found.version, cause)
    return found


def replaced_by(firecracker: Firecracker, cache: Path) -> Firecracker | None:
    """If that is the pinned release, the one that an earlier treesearch downloaded. Blocks."""
    if firecracker.binary != release.PINNED.binary(cache).absolute():
        return None
    return next(iter(_newest_first(each.binary(cache) for each in release.EARLIER)), None)


def installed_monitors(
    monitor: Monitor, cache: Path, given: Path | None, refuse_unsafe_balloon: bool
) -> InstalledMonitors:
    """`monitor`, and if it is Firecracker, every other release that is here or is pinned. Blocks."""
    if not isinstance(monitor, Firecracker):
        return InstalledMonitors([monitor])
    found = [*_newest_first(_named(given) if given else []), *_on_path(), *_downloaded(cache)]
    supported = [each.binary for each in found if versions.numbers(each.version) >= versions.OLDEST]
    others = [Firecracker(binary, for_stored_nodes=True) for binary in supported]
    downloads = {each.version: partial(_fetch, cache, each) for each in (release.PINNED, *release.EARLIER)}
    return InstalledMonitors([monitor, *others], downloads, refuse_unsafe_balloon)


def _fetch(cache: Path, pinned: release.Release) -> Firecracker:
    try:
        monitor = Firecracker(release.fetch_firecracker(cache, log.warning, pinned))
    except (MachineError, OSError) as error:
        fix = f"Fetch it yourself, and put its programs in {pinned.binary(cache).parent} as `firecracker` and `jailer`"
        raise MachineError(f"{error}. {fix}") from error
    if monitor.compatibility.version != pinned.version:
        raise MachineError(f"{monitor.binary} is release {monitor.version}. Delete it, and it is downloaded again")
    return monitor


def _preferred(cache: Path, given: Path | None) -> Firecracker | None:
    if given:
        fix = "Correct TREESEARCH_FIRECRACKER, or unset it"
        if not (paths := _named(given)):
            raise MonitorUnusable(f"{given} is not an executable file, nor a folder with a Firecracker in it", fix)
        if not (found := _newest_first(paths)):
            raise MonitorUnusable(f"{paths[0]} --version prints no version", fix)
        if sound := [each for each in found if not versions.defect(each.version)]:
            return sound[0]
        raise MonitorUnusable(str(versions.defect(found[0].version)), fix)
    for each in _on_path():
        if not (defect := versions.defect(each.version)):
            return each
        log.warning("%s boots no guests. %s", each.binary, defect)
    return next(iter(_newest_first([release.PINNED.binary(cache)])), None)


def _named(given: Path) -> list[Path]:
    """A folder may hold binaries, or the folders that the official archives unpack to."""
    paths = [*given.glob("firecracker*"), *given.glob("*/firecracker*")] if given.is_dir() else [given]
    return sorted(path for path in paths if shutil.which(path.absolute()) and path.suffix != ".debug")


def _on_path() -> list[Firecracker]:
    return _newest_first([Path(found)] if (found := shutil.which("firecracker")) else [])


def _downloaded(cache: Path) -> list[Firecracker]:
    return _newest_first(each.binary(cache) for each in (release.PINNED, *release.EARLIER))


def _newest_first(paths: Iterable[Path]) -> list[Firecracker]:
    """Those that run."""
    found = {}
    for monitor in map(Firecracker, filter(Path.exists, paths)):
        try:
            found[monitor] = versions.numbers(monitor.version)
        except MachineError as error:
            log.warning("%s", error)
    return sorted(found, key=found.__getitem__, reverse=True)
