"""A disk as an overlaybd image: an OCI layout in a tar."""

import hashlib
import io
import json
import tarfile
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from storage.formats import zfile
from storage.formats.lsmt import squashed
from storage.maps import Volume
from storage.sectors import Delta
from storage.volumes import Volumes

_OCI = "application/vnd.oci.image."
_ANNOTATION = "containerd.io/snapshot/overlaybd/"
_PLATFORMS = {"x86_64": "amd64", "aarch64": "arm64"}


def write(path: Path, volumes: Volumes, disk: Volume, architecture: str, config: dict[str, Any]) -> None:
    """A disk's layers are squashed, since overlaybd stacks at most 255."""
    platform = {"architecture": _PLATFORMS.get(architecture, architecture), "os": "linux"}
    with tarfile.open(path, "w") as tar:
        layers, deltas = [], _leaving_room(volumes, disk)
        for first in deltas:
            with tempfile.TemporaryFile(dir=volumes.store.staging) as file:
                zfile.write(file, squashed(disk.size, chain([first], deltas)))
                layer = _add_blob(tar, file, "layer.v1.tar")
            notes = {"blob-digest": layer["digest"], "blob-size": layer["size"], "version": "0.1.0"}
            notes["blob-fs-type"] = "ext4"
            layers.append(layer | {"annotations": {_ANNOTATION + key: str(value) for key, value in notes.items()}})
        rootfs = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
        settings = _add_blob(tar, _json(platform | {"config": config, "rootfs": rootfs}), "config.v1+json")
        manifest = {"schemaVersion": 2, "mediaType": f"{_OCI}manifest.v1+json", "config": settings, "layers": layers}
        listed = _add_blob(tar, _json(manifest), "manifest.v1+json")
        listed |= {"platform": platform, "annotations": {"org.opencontainers.image.ref.name": "latest"}}
        _add(tar, "index.json", _json({"schemaVersion": 2, "manifests": [listed]}))
        _add(tar, "oci-layout", _json({"imageLayoutVersion": "1.0.0"}))


def _leaving_room(volumes: Volumes, disk: Volume) -> Iterator[Delta]:
    size = 0
    for delta in volumes.deltas(disk):
        volumes.store.space.require(size := size + delta.data.nbytes)
        yield delta


def _json(document: object) -> BinaryIO:
    return io.BytesIO(json.dumps(document).encode())


def _add_blob(tar: tarfile.TarFile, file: Any, kind: str) -> dict[str, Any]:
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"mediaType": _OCI + kind, "digest": f"sha256:{digest}", "size": _add(tar, f"blobs/sha256/{digest}", file)}


def _add(tar: tarfile.TarFile, name: str, file: BinaryIO) -> int:
    member = tarfile.TarInfo(name)
    member.size = file.seek(0, io.SEEK_END)
    file.seek(0)
    tar.addfile(member, file)
    return member.size
