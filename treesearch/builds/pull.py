"""From an image to a disk. The host fetches, checks and parses each layer, and a VM writes it."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import IO

from pydantic import BaseModel

from storage.concurrency import in_thread
from storage.maps import Volume
from storage.oci import errors as oci
from storage.oci import images, tars
from storage.oci.references import Reference
from storage.oci.registry import Blob
from treesearch import errors
from treesearch.builds import unpack
from treesearch.builds.image_sources import Source, Sources
from treesearch.builds.plan import Image, Log
from treesearch.builds.session import Site
from treesearch.context import Guest
from treesearch.guest.replies import checked
from treesearch.models.templates import Config
from treesearch.worker import error_mapping
from vmm.bootimage.tools import architecture
from vmm.machine import Shape

_QUIET_SECONDS = 2
_ERRORS: dict[type[oci.ImageError], type[errors.TreesearchError]] = {
    oci.Missing: errors.NotFound,
    oci.Denied: errors.Forbidden,
    oci.WrongPlatform: errors.Incompatible,
    oci.Corrupt: errors.Damaged,
    oci.Unavailable: errors.Unreachable,
}


class _Read(BaseModel):
    data: bytes


@contextmanager
def translating() -> Iterator[None]:
    with error_mapping.translating():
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
        with closing(await Sources.of(site, reference, takes_login)) as sources:
            return await _from_registry(site, sources, reference, small)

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


async def _from_registry(site: Site, sources: Sources, reference: Reference, shape: Shape) -> tuple[str, Config]:
    async def fetch(description: images.Description) -> tuple[str, Config]:
        node = await sources.first(
            lambda each: _disk(site, images.from_registry(each.registry, description), each, shape)
        )
        return node, _config(description.process)

    description = await _describe(site, sources, reference, site.options.pull or site.options.no_cache)
    try:
        return await fetch(description)
    except oci.Missing:  # The layers have left the cache, and the tag may have moved since and the registry lost them.
        return await fetch(await _describe(site, sources, reference, afresh=True))


async def _describe(site: Site, sources: Sources, reference: Reference, afresh: bool) -> images.Description:
    """With `afresh`, only an answer that was asked for since this build began will do. A digest never moves."""
    known, since = site.known_images, site.began if afresh and ":" not in reference.version else None

    def by_digest(digest: str) -> images.Description | None:
        return known.find(replace(reference, version=digest), sources.accesses)

    async def ask(source: Source) -> images.Description:
        asked = time.monotonic()
        description = await in_thread(images.describe, source.registry, reference.version, _architecture(), by_digest)
        await in_thread(known.add, reference, description, source.access, asked)
        return description

    if description := await in_thread(known.find, reference, sources.accesses, since):
        site.log(f"Using {description.digests[0][:19]}, which is known already")
        return description
    async with site.asking(reference, sources.accesses):
        with translating():  # So that those who wait share a failure, and do not each ask in turn.
            return await in_thread(known.find, reference, sources.accesses, since) or await sources.first(ask)


async def _require_cpu(site: Site, image: images.Image, shape: Shape) -> None:
    """A guest is asked, since under emulation it has far less than its host."""
    if needed := image.platform.cpu_flags:
        async with site.guest(await site.blank(shape), shape) as guest:
            reply = await guest.call("read", path="/proc/cpuinfo", size=1 << 16)
        if lacking := needed - set(checked(_Read, reply).data.decode(errors="replace").split()):
            raise errors.Incompatible(
                f"the image is for {image.platform}/{image.platform.variant}, and this server's guests lack "
                f"{', '.join(sorted(lacking))}; build it for plain {image.platform}"
            )


async def _disk(site: Site, image: images.Image, source: Source | None, shape: Shape) -> str:
    await _require_cpu(site, image, shape)
    if image.is_overlaybd:
        stack = partial(_stack_remote, site, image, source) if source else partial(_stack_stored, site, image)
        place = source and (source.registry.origin.registry, source.registry.origin.repository, source.access)
        return await site.stacked(([layer.descriptor for layer in image.layers], place), stack)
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
            archive = await in_thread(lambda: tars.Archive(fileobj=plain))
            await unpack.send(guest, unpack.layer(archive), _progress(site.log, "unpacked", size))


async def _stack_remote(site: Site, image: images.Image, source: Source) -> tuple[Volume, str, list[str]]:
    site.log("This is an overlaybd image, so its blocks are fetched as they are read")
    blobs = [layer.descriptor for layer in image.layers if layer.descriptor]
    origin = await in_thread(source.origin_of, blobs[-1])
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


def _config(process: images.Process) -> Config:
    return Config(
        env={name: value for name, _, value in (pair.partition("=") for pair in process.Env or []) if name},
        workdir=tars.rooted(process.WorkingDir or "/"),
        user=process.User or None,
        entrypoint=process.Entrypoint or [],
        cmd=process.Cmd or [],
    )
