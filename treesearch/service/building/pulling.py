"""From an image to a disk. The host fetches, checks and parses each layer, and a VM writes it."""

import tarfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import IO

from storage.maps import Volume
from storage.oci import errors as oci
from storage.oci import images, tars
from storage.oci.references import Reference, registry_name
from storage.oci.registry import Blob, Origin, Registry
from treesearch import errors
from treesearch.service.building import changes
from treesearch.service.building.plan import Image, Log
from treesearch.service.building.site import Site
from treesearch.service.context import Guest
from treesearch.templates import Config, Login
from treesearch.worker import faults
from vmm.guest.tools import architecture
from vmm.machine import Shape
from vmm.tasks import in_thread

_QUIET_SECONDS = 2
_ERRORS: dict[type[oci.ImageError], type[errors.TreesearchError]] = {
    oci.Missing: errors.NotFound,
    oci.Denied: errors.Forbidden,
    oci.WrongPlatform: errors.Incompatible,
    oci.Corrupt: errors.Damaged,
    oci.Unavailable: errors.Unreachable,
}


@contextmanager
def translating() -> Iterator[None]:
    with faults.translating():
        try:
            yield
        except oci.ImageError as error:
            raise _ERRORS.get(type(error), errors.InvalidRequest)(str(error)) from error


async def pull(site: Site, wanted: Image, takes_login: bool) -> tuple[str, Shape, Config, str]:
    """The node that holds its disk, its shape and configuration, and a name for it."""
    shape = site.shape(Shape())
    # Layers are written to a disk of the usual size, which is then grown, so that larger sizes share them.
    usual = min(shape.disk_mib, Shape().disk_mib)

    async def on_disk(disk_mib: int) -> tuple[str, Config]:
        small = replace(shape, disk_mib=disk_mib)
        if wanted.archive:
            return await _from_archive(site, wanted.archive, wanted.reference, small)
        reference = Reference.parse(wanted.reference or "")
        origin = _origin(reference, site.options.login, takes_login)
        what = asdict(origin), reference.version, disk_mib
        return await site.image(what, partial(_from_registry, site, origin, reference.version, small))

    with tars.reading("the image, or one of its layers,"):
        try:
            node, config = await on_disk(usual)
        except errors.NoSpace:
            if usual == shape.disk_mib:
                raise
            site.log(f"The image does not fit in {usual} MiB, so it is written to a disk of its own")
            node, config = await on_disk(shape.disk_mib)
    shape = replace(shape, disk_mib=max(site.disk(node).size >> 20, site.options.disk_mib or 0))
    return await site.grown(node, shape), shape, config, wanted.reference or "archive"


async def _from_archive(site: Site, archive: Path, tag: str | None, shape: Shape) -> tuple[str, Config]:
    with archive.open("rb") as file:
        image = await in_thread(images.from_archive, await _plain(site, file), tag, _architecture())
        return await _disk(site, image, None, shape), _config(image.process)


async def _from_registry(site: Site, origin: Origin, version: str, shape: Shape) -> tuple[str, Config]:
    with closing(await in_thread(Registry, origin)) as registry:
        image = await in_thread(images.from_registry, registry, version, _architecture())
        return await _disk(site, image, origin, shape), _config(image.process)


async def _disk(site: Site, image: images.Image, origin: Origin | None, shape: Shape) -> str:
    if image.is_overlaybd:
        stack = partial(_stack_remote, site, image, origin) if origin else partial(_stack_stored, site, image)
        return await site.stacked(([layer.descriptor for layer in image.layers], origin and asdict(origin)), stack)
    node = await site.blank(shape)
    for number, layer in enumerate(image.layers, 1):
        site.log(f"Layer {number} of {len(image.layers)}: {layer.diff_id[:19]}, {layer.size / 2**20:.1f} MiB")
        # A key covers its parent's, so this is the layer's chain id in all but spelling.
        node = await site.step(node, shape, layer.diff_id, partial(_unpack, site, layer), only_disk=True)
    return node


async def _unpack(site: Site, layer: images.Layer, guest: Guest) -> None:
    with site.scratch() as stored, site.scratch() as plain:
        await _write(layer.fetch(), stored, _progress(site.log, "fetched", layer.size))
        size = await _write(images.verified(tars.decompressed(stored), layer.diff_id), plain, _progress(site.log))
        stored.close()
        if size:
            archive = await in_thread(lambda: tarfile.TarFile(fileobj=plain))
            await changes.send(guest, changes.layer(archive), _progress(site.log, "unpacked", size))


async def _stack_remote(site: Site, image: images.Image, origin: Origin) -> tuple[Volume, str, list[str]]:
    site.log("This is an overlaybd image, so its blocks are fetched as they are read")
    blobs = [layer.descriptor for layer in image.layers if layer.descriptor]
    return await site.context.worker.stack_foreign([asdict(Blob(origin, blob.digest, blob.size)) for blob in blobs])


async def _stack_stored(site: Site, image: images.Image) -> tuple[Volume, str, list[str]]:
    files = []
    for layer in image.layers:
        chunks = images.verified(layer.fetch(), layer.diff_id)
        await _write(chunks, file := site.scratch(), _progress(site.log, "copied", layer.size))
        files.append({"digest": layer.diff_id, "file": file.name})
    return await site.context.worker.stack_foreign(files)


async def _plain(site: Site, file: IO[bytes]) -> IO[bytes]:
    if not tars.is_compressed(file.read(16)):
        return file
    file.seek(0)
    await _write(tars.decompressed(file), plain := site.scratch(), _progress(site.log))
    return plain


async def _write(chunks: Iterator[bytes], file: IO[bytes], progress: Callable[[int], None]) -> int:
    """A little at a time, so that it can be cancelled. Leaves the file at its start, and returns its size."""

    def some() -> int:
        written = 0
        for chunk in chunks:
            if (written := written + file.write(chunk)) >= tars.CHUNK:
                break
        return written

    while written := await in_thread(some):
        progress(written)
    size = file.tell()
    await in_thread(file.seek, 0)
    return size


def _progress(log: Log, verb: str = "decompressed", total: int = 0) -> Callable[[int], None]:
    done, told = 0, time.monotonic()

    def advance(more: int) -> None:
        nonlocal done, told
        done += more
        if time.monotonic() - told > _QUIET_SECONDS:
            told = time.monotonic()
            log(f"{verb} {done >> 20}{f' of {total >> 20}' if total else ''} MiB")

    return advance


def _architecture() -> str:
    return architecture().debian  # OCI has Debian's names for these.


def _origin(reference: Reference, login: Login | None, takes_login: bool) -> Origin:
    """A password goes to one registry alone."""
    if login and (registry_name(login.registry) == reference.registry if login.registry else takes_login):
        return Origin(reference.registry, reference.repository, login.username, login.password)
    return Origin(reference.registry, reference.repository)


def _config(process: images.Process) -> Config:
    return Config(
        env={name: value for name, _, value in (pair.partition("=") for pair in process.Env or []) if name},
        workdir=tars.rooted(process.WorkingDir or "/"),
        user=process.User or None,
        entrypoint=process.Entrypoint or [],
        cmd=process.Cmd or [],
    )
