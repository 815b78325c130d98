"""A tree's snapshots in an archive, beside its records, which a Worker carries without reading. It all blocks."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import zstandard
from pydantic import TypeAdapter, ValidationError

from storage import archive
from storage.errors import BadFormat, NewerFormat
from storage.store import BlobPin
from storage.volumes import Volumes
from vmm.manifest import Manifest, newer_format

Snapshots = dict[str, tuple[Manifest, str | None]]
"""By owner: its manifest, and the earlier owner that it descends from. The first is the template's."""


class ArchiveContents(NamedTuple):
    snapshots: Snapshots
    owned: dict[str, list[str]]
    """By owner, the blobs that it adds to the one that it descends from."""
    records: bytes
    """A zstd frame."""
    stored: int
    """The bytes that were new to the store."""


_SNAPSHOTS = TypeAdapter(Snapshots)
_MAX_STATE_BYTES = 64 << 20
_MAX_VCPUS, _MAX_MEMORY_MIB, _MAX_DISK_MIB = 256, 1 << 20, 16 << 20


def pack(path: Path, volumes: Volumes, snapshots: Snapshots, records: bytes) -> None:
    manifests = [manifest for manifest, _ in snapshots.values()]
    with archive.writing(path, volumes) as writer:
        names = writer.add_volumes(volume for each in manifests for volume in (each.memory, each.disk))
        for manifest in manifests:
            writer.add_blob(manifest.state)

        def renamed(manifest: Manifest) -> Manifest:
            both = {"memory": manifest.memory, "disk": manifest.disk}
            moved = {kind: replace(each, root=names[each.root]) for kind, each in both.items() if each.root in names}
            return manifest.model_copy(update=moved)

        note = _SNAPSHOTS.dump_json({key: (renamed(each), above) for key, (each, above) in snapshots.items()})
        writer.add_note(zstandard.compress(note))
        writer.add_note(records)


def unpack(path: Path, volumes: Volumes, pin: BlobPin) -> ArchiveContents:
    """The snapshots, the blobs that each owns, and the records.

    Pruning counts on a snapshot needing only what it owns and what the one above it needs. So ownership is worked
    out from the maps, and not taken from the archive.
    """
    notes = archive.read(path, pin)
    pin.sync()
    if len(notes) != 2:
        raise BadFormat("does not hold one tree")
    snapshots, stored, owned = _parsed(zstandard.decompress(notes[0])), set(pin.digests), dict[str, list[str]]()
    for owner, (manifest, above) in snapshots.items():
        if (above not in owned) if owned else (above is not None):
            raise BadFormat("has snapshots out of order")
        _require_sound(manifest, stored)
        earlier = snapshots[above][0] if above else None
        if earlier and earlier.machine_config != manifest.machine_config:
            raise BadFormat("has snapshots of different machines")
        blobs = {manifest.state}
        for old, new in ((earlier and earlier.memory, manifest.memory), (earlier and earlier.disk, manifest.disk)):
            blobs |= volumes.maps.get().introduced(old or replace(new, root=None), new)
        if not blobs <= stored:
            raise BadFormat(f"lacks the blob sha256:{min(blobs - stored)}")
        if volumes.store.size(manifest.state) > _MAX_STATE_BYTES:
            raise BadFormat("has a device state that is too large to be one")
        owned[owner] = sorted(blobs)
    if stored != {digest for blobs in owned.values() for digest in blobs}:
        raise BadFormat("has blobs that no snapshot uses")
    return ArchiveContents(snapshots, owned, notes[1], pin.new_bytes)


def _parsed(note: bytes) -> Snapshots:
    try:
        return _SNAPSHOTS.validate_json(note)
    except ValidationError as error:
        if found := newer_format(error):
            raise NewerFormat("a snapshot in the archive", found) from None
        raise


def _require_sound(manifest: Manifest, stored: set[str]) -> None:
    config = manifest.machine_config
    bounds = (config.vcpus, _MAX_VCPUS), (config.memory_mib, _MAX_MEMORY_MIB), (config.disk_mib, _MAX_DISK_MIB)
    if not manifest.has_sizes_of_its_machine or not all(0 < value <= most for value, most in bounds):
        raise BadFormat("describes a machine of impossible size")
    if not {manifest.state, manifest.memory.root, manifest.disk.root} - {None} <= stored:
        raise BadFormat("has a snapshot that names a blob outside it")
