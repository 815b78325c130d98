"""Collecting and checking one host's store. Everything here blocks."""

from storage.collect import collect
from storage.errors import BrokenBlob
from storage.maps import Volume
from storage.sectors import SECTOR
from storage.volumes import Volumes
from vmm.manifest import Manifest

_VERIFY_UP_TO = 4 << 20


def sweep(volumes: Volumes, roots: list[Manifest], candidates: set[str], dry_run: bool) -> tuple[int, set[str]]:
    """The bytes freed, and the candidates that are gone."""
    maps = {volume for root in roots for volume in (root.memory, root.disk)}
    return collect(volumes, maps, candidates - {root.state for root in roots}, dry_run) if candidates else (0, set())


def needed(volumes: Volumes, manifests: list[Manifest]) -> set[str]:
    blobs, _ = volumes.maps.mark({volume for each in manifests for volume in (each.memory, each.disk)}, set())
    return blobs | {each.state for each in manifests}


def verify(volumes: Volumes, present: Manifest, target: Manifest, own: list[str]) -> None:
    """Look at what a sandbox is about to give its state up for.

    A restore reads memory and so checks it, unless a hot VM or an image spares it that. The disk is read only later.
    """
    maps, empty = volumes.maps.get(), Volume(target.disk.size)
    try:
        layers = maps.diff(present.disk if present.disk.size == empty.size else empty, target.disk).layers
    except BrokenBlob:  # It may be leaving a broken node.
        layers = maps.diff(empty, target.disk).layers
    for digest in {*filter(None, layers), *(each for each in own if volumes.store.size(each) <= _VERIFY_UP_TO)}:
        volumes.store.repair(digest)


def check(volumes: Volumes, manifests: dict[str, Manifest]) -> tuple[int, int, dict[str, list[str]]]:
    """Hash and repair what the snapshots need. Returns its count and size, and each problem with the owners it hits."""
    problems: dict[str, str | None] = {}

    def faults(of: list[Manifest]) -> set[str]:
        try:
            blobs = needed(volumes, of)
        except BrokenBlob as error:
            return {str(error)}
        for digest in blobs - problems.keys():
            try:
                volumes.store.repair(digest)
                problems[digest] = None
            except BrokenBlob as error:
                problems[digest] = str(error)
        return {problem for digest in blobs if (problem := problems[digest])}

    def bisect(owners: list[str]) -> None:
        """One walk that many snapshots share is quick, so they are told apart only where there is a fault."""
        found = faults([manifests[owner] for owner in owners])
        if found and (half := len(owners) // 2):
            bisect(owners[:half])
            bisect(owners[half:])
        else:
            for problem in found:
                hit.setdefault(problem, []).extend(owners)

    hit: dict[str, list[str]] = {}
    bisect(list(manifests))
    return len(problems), sum(map(volumes.store.size, problems)), hit


def occupied(volumes: Volumes, volume: Volume) -> int:
    extents = volumes.maps.get().diff(Volume(volume.size), volume)
    return int((extents.ends - extents.starts).sum()) * SECTOR
