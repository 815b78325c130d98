"""From an image to a disk. The host fetches, checks and parses each layer, and a VM writes it."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import IO, Any

from storage.concurrency import in_thread
from storage.oci import errors as oci
from storage.oci import images, tars
from storage.oci.references import Reference
from treesearch import errors
from treesearch.builds import unpack
from treesearch.builds.image_sources import ImageSource, ImageSources
from treesearch.builds.plan import BaseImage, Log
from treesearch.builds.session import BuildSession
from treesearch.guest.client import GuestClient
from treesearch.models.projects import DEFAULT_PROJECT
from treesearch.models.templates import ImageSettings
from treesearch.worker import error_mapping
from vmm.machine import MachineConfig
from vmm.x86 import DEBIAN_ARCHITECTURE

_QUIET_SECONDS = 2
_ERRORS: dict[type[oci.ImageError], type[errors.TreesearchError]] = {
    oci.Missing: errors.NotFound,
    oci.Denied: errors.Forbidden,
    oci.WrongPlatform: errors.Incompatible,
    oci.Corrupt: errors.Damaged,
    oci.RegistryUnavailable: errors.Unreachable,
}


@contextmanager
def translating() -> Iterator[None]:
    with error_mapping.translating():
        try:
            yield
        except oci.ImageError as error:
            raise _ERRORS.get(type(error), errors.InvalidRequest)(str(error)) from error


async def pull(session: BuildSession, wanted: BaseImage, takes_login: bool) -> tuple[str, MachineConfig, ImageSettings]:
    """The node that holds its disk, its machine, and its settings."""
    machine = session.with_options(MachineConfig())
    # Layers are written to a disk of the usual size, which is then grown, so that larger sizes share them.
    usual = replace(machine, disk_mib=min(machine.disk_mib, MachineConfig().disk_mib))
    with tars.reading("the image, or one of its layers,"):
        try:
            node, process = await _load(session, wanted, takes_login, usual)
        except errors.NoSpace as error:
            if usual == machine or isinstance(error, error_mapping.ServerFull):
                raise
            session.log(f"The image does not fit in {usual.disk_mib} MiB, so it is written to a disk of its own")
            node, process = await _load(session, wanted, takes_login, machine)
    machine = replace(machine, disk_mib=max(session.disk(node).size >> 20, session.options.disk_mib or 0))
    return await session.grown(node, machine), machine, _settings(process)


async def _load(
    session: BuildSession, wanted: BaseImage, takes_login: bool, machine: MachineConfig
) -> tuple[str, images.ProcessConfig]:
    if wanted.archive:
        with wanted.archive.open("rb") as file:
            plain = await _plain(session, file)
            image = await in_thread(images.from_archive, plain, wanted.reference, DEBIAN_ARCHITECTURE)
            return await _disk(session, machine, image), image.process
    reference = Reference.parse(wanted.reference or "")
    with closing(await ImageSources.of(session, reference, takes_login)) as sources:

        async def fetch(description: images.Description, source: ImageSource) -> tuple[str, images.ProcessConfig]:
            image = images.from_registry(source.registry, description)
            return await _disk(session, machine, image, source), image.process

        description = await _describe(session, sources, reference, session.options.pull or session.options.no_cache)
        try:
            return await sources.first(partial(fetch, description))
        except oci.Missing:  # The layers have left the cache, and the tag may have moved and the registry lost them.
            return await sources.first(partial(fetch, await _describe(session, sources, reference, afresh=True)))


async def _describe(
    session: BuildSession, sources: ImageSources, reference: Reference, afresh: bool
) -> images.Description:
    """With `afresh`, only an answer that was asked for since this build began will do. A digest never moves."""
    known, since = session.image_cache, session.began if afresh and ":" not in reference.version else None

    def by_digest(digest: str) -> images.Description | None:
        return known.find(replace(reference, version=digest), sources.login_hashes)

    async def ask(source: ImageSource) -> images.Description:
        asked = time.monotonic()
        found = await in_thread(images.describe, source.registry, reference.version, DEBIAN_ARCHITECTURE, by_digest)
        await in_thread(known.add, reference, found, source.login_hash, asked)
        return found

    if description := await in_thread(known.find, reference, sources.login_hashes, since):
        session.log(f"Using {description.digests[0][:19]}, which is known already")
        return description
    # Whatever the builds' other options are.
    async with session.shared.exclusive((session.project, reference), sources.login_hashes):
        with translating():  # So that those who wait share a failure, and do not each ask in turn.
            return await in_thread(known.find, reference, sources.login_hashes, since) or await sources.first(ask)


async def _require_cpu(session: BuildSession, image: images.OciImage, machine: MachineConfig) -> None:
    """A guest is asked, since under emulation it has far less than its host."""
    if needed := image.platform.cpu_flags:
        async with session.guest(await session.blank(machine), machine) as guest:
            cpuinfo = await guest.files.read_all("/proc/cpuinfo") or b""
        if lacking := needed - set(cpuinfo.decode(errors="replace").split()):
            raise errors.Incompatible(
                f"the image is for {image.platform}/{image.platform.variant}, and this server's guests lack "
                f"{', '.join(sorted(lacking))}; build it for plain {image.platform}"
            )


async def _disk(
    session: BuildSession, machine: MachineConfig, image: images.OciImage, source: ImageSource | None = None
) -> str:
    await _require_cpu(session, image, machine)
    if image.is_overlaybd:
        layers = partial(_copied_layers, session, image)
        # A layer that stays in its registry is taken on trust, and all projects share it by its digest. So a member's
        # own registry could name another project's private layer, or serve false blocks for a public one.
        if source and (source.is_mirror or session.project == DEFAULT_PROJECT):
            layers = partial(_remote_layers, session, image, source)
        location = source and (source.registry.access.registry, source.registry.access.repository, source.login_hash)
        return await session.stacked(([layer.descriptor for layer in image.layers], location), layers)
    node = await session.blank(machine)
    for number, layer in enumerate(image.layers, 1):
        session.log(f"Layer {number} of {len(image.layers)}: {layer.diff_id[:19]}, {layer.size / 2**20:.1f} MiB")
        # A key covers its parent's, so this is the layer's chain id in all but spelling.
        node = await session.step(node, machine, layer.diff_id, partial(_unpack, session, layer), only_disk=True)
    return node


async def _unpack(session: BuildSession, layer: images.ImageLayer, guest: GuestClient) -> None:
    with session.scratch() as stored, session.scratch() as plain:
        await _write(layer.fetch(), stored, _progress(session.log, "fetched", layer.size))
        size = await _write(images.verified(tars.decompressed(stored), layer.diff_id), plain, _progress(session.log))
        stored.close()
        if size:
            archive = await in_thread(lambda: tars.LenientTar(fileobj=plain))
            await unpack.send(guest, unpack.layer(archive), _progress(session.log, "unpacked", size))


async def _remote_layers(session: BuildSession, image: images.OciImage, source: ImageSource) -> list[dict[str, Any]]:
    session.log("This is an overlaybd image, so its blocks are fetched as they are read")
    blobs = [layer.descriptor for layer in image.layers if layer.descriptor]
    access = asdict(await in_thread(source.access_for, blobs[-1]))
    return [{"digest": blob.digest, "size": blob.size, "origin": access} for blob in blobs]


async def _copied_layers(session: BuildSession, image: images.OciImage) -> list[dict[str, Any]]:
    files = []
    for layer in image.layers:
        digest = layer.descriptor.digest if layer.descriptor else layer.diff_id
        chunks = images.verified(layer.fetch(), digest)
        await _write(chunks, file := session.scratch(), _progress(session.log, "copied", layer.size))
        files.append({"digest": digest, "file": file.name})
    return files


async def _plain(session: BuildSession, file: IO[bytes]) -> IO[bytes]:
    if not tars.is_compressed(file.read(16)):
        return file
    file.seek(0)
    await _write(tars.decompressed(file), plain := session.scratch(), _progress(session.log))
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


def _settings(process: images.ProcessConfig) -> ImageSettings:
    return ImageSettings(
        env={name: value for name, _, value in (pair.partition("=") for pair in process.Env or []) if name},
        workdir=tars.rooted(process.WorkingDir or "/"),
        user=process.User or None,
        entrypoint=process.Entrypoint or [],
        cmd=process.Cmd or [],
    )
