"""From a reference or an archive to one image: its configuration and its layers, all checked against their digests."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Annotated, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from storage.oci import tars
from storage.oci.errors import Corrupt, ImageError, Missing, WrongPlatform
from storage.oci.references import DIGEST, canonical
from storage.oci.registry import Registry, read_document

T = TypeVar("T")
Digest = Annotated[str, Field(pattern=f"^({DIGEST})$")]

MAX_LAYERS = 1000
_MAX_NESTING = 4
_OVERLAYBD = "containerd.io/snapshot/overlaybd/"
_NAMES = "io.containerd.image.name", "org.opencontainers.image.ref.name"
_ALIASES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
# The level also has cx16, which every guest has, but which an emulated one's kernel is told not to list.
_V2 = {"lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"}
_V3 = _V2 | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
_LEVELS = {"v2": _V2, "v3": _V3, "v4": _V4}
"""The levels of x86-64, each with what it needs, as /proc/cpuinfo names it."""


class Platform(BaseModel):
    os: str = "linux"
    architecture: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return f"{self.os}/{_ALIASES.get(self.architecture, self.architecture)}"

    @property
    def cpu_flags(self) -> set[str]:
        """What its programs need beyond the architecture's baseline."""
        return _LEVELS.get(self.variant or "", set()) if str(self) == "linux/amd64" else set()


class Descriptor(BaseModel):
    """Its `repr` goes into the stored key of an overlaybd image's disk."""

    digest: Digest
    size: int = Field(ge=0, le=tars.MAX_UNPACKED)
    platform: Platform | None = None
    annotations: dict[str, str] | None = None

    @property
    def is_attestation(self) -> bool:
        return (self.annotations or {}).get("vnd.docker.reference.type") == "attestation-manifest"


class _OciManifest(BaseModel):
    """An image's, or an index of several."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = Field(None, max_length=MAX_LAYERS)


class ProcessConfig(BaseModel):
    Env: list[str] | None = None
    WorkingDir: str | None = None
    User: str | None = None
    Entrypoint: list[str] | None = None
    Cmd: list[str] | None = None


class _RootFs(BaseModel):
    diff_ids: list[Digest] | None = None


class _ImageConfig(Platform):
    config: ProcessConfig | None = None
    rootfs: _RootFs

    @property
    def platform(self) -> Platform:
        return Platform(os=self.os, architecture=self.architecture, variant=self.variant)


class _Saved(BaseModel):
    """An entry of the manifest.json that `docker save` writes."""

    Config: str
    RepoTags: list[str] | None = None
    Layers: list[str] = Field(max_length=MAX_LAYERS)


@dataclass(frozen=True)
class ImageLayer:
    diff_id: str
    """The digest of its plain tar."""
    size: int
    fetch: Callable[[], Iterator[bytes]]
    """Its bytes as they are stored. They are known to be right only once the last has come."""
    descriptor: Descriptor | None = None


@dataclass(frozen=True)
class OciImage:
    process: ProcessConfig
    layers: list[ImageLayer]
    platform: Platform

    @property
    def is_overlaybd(self) -> bool:
        notes = [(layer.descriptor and layer.descriptor.annotations) or {} for layer in self.layers]
        if any("turbo" in each.get(f"{_OVERLAYBD}version", "") or "/turbo-oci/" in " ".join(each) for each in notes):
            raise ImageError(
                "this is a turbo-OCI image; pull the image that it was made from, or a native overlaybd one"
            )
        marks = {f"{_OVERLAYBD}blob-digest" in each for each in notes}
        if len(marks) > 1:
            raise ImageError("this image mixes overlaybd layers with tar layers; convert all of it")
        return True in marks


class Description(BaseModel):
    """All that an image's manifests and configuration say, as plain data."""

    digests: list[Digest]
    """Of the manifests that lead to it, its own last."""
    platform: Platform
    process: ProcessConfig
    layers: list[tuple[Digest, Descriptor]]

    def image(self, blob_of: Callable[[Descriptor], Iterable[bytes]]) -> OciImage:
        def layer(diff_id: str, blob: Descriptor) -> ImageLayer:
            return ImageLayer(diff_id, blob.size, lambda: verified(blob_of(blob), blob.digest), blob)

        return OciImage(self.process, [layer(*each) for each in self.layers], self.platform)


def describe(
    registry: Registry, version: str, architecture: str, known: Callable[[str], Description | None] = lambda _: None
) -> Description:
    """`known` may have what a manifest's digest leads to, which is then not asked for."""
    top = registry.manifest(version)
    if ":" in version:
        top = b"".join(verified([top], version))
    return known(_digest(top)) or _resolve(
        top, lambda listed: [registry.manifest(listed.digest)], partial(_blob, registry), architecture
    )


def from_registry(registry: Registry, description: Description) -> OciImage:
    return description.image(partial(_blob, registry))


def _blob(registry: Registry, blob: Descriptor) -> Iterator[bytes]:
    return registry.chunks(blob.digest, 0, blob.size)


def _digest(document: bytes) -> str:
    return f"sha256:{hashlib.sha256(document).hexdigest()}"


def from_archive(file: IO[bytes], tag: str | None, architecture: str) -> OciImage:
    """`file` is a plain tar of an OCI layout, or what `docker save` writes."""
    file.seek(0)
    archive = tars.LenientTar(fileobj=file)
    members = {tars.rooted(member.name): member for member in tars.members(archive)}
    # A layout that was packed with its folder has everything one level down.
    tops = sorted((path for path in members if path.endswith(("/index.json", "/manifest.json"))), key=len)
    if not tops:
        raise ImageError("the archive has no index.json or manifest.json; make it with `docker save`, not `export`")
    folder = tops[0].rpartition("/")[0]

    def read(name: str) -> Iterator[bytes]:
        try:
            found = archive.extractfile(members[tars.rooted(f"{folder}/{name}")])
        except (KeyError, RecursionError):
            found = None
        if not found:
            raise ImageError(f"the archive lacks {name}; save the image again")
        yield from iter(lambda: found.read(tars.CHUNK), b"")

    def blob(descriptor: Descriptor) -> Iterator[bytes]:
        return read(f"blobs/{descriptor.digest.replace(':', '/')}")

    if f"{folder}/index.json" in members:
        listed = _parsed(_OciManifest, read_document(read("index.json"))).manifests or []
        listed = [each for each in listed if not each.is_attestation]
        named = [([(each.annotations or {}).get(key, "") for key in _NAMES], each) for each in listed]
        index = {"manifests": [each.model_dump() for each in _tagged(named, tag)]}
        return _resolve(json.dumps(index).encode(), blob, blob, architecture).image(blob)
    entries = _parsed(list[_Saved], read_document(read("manifest.json")))
    saved = _tagged([(each.RepoTags or [], each) for each in entries], tag)[0]
    config = _config(read(saved.Config), len(saved.Layers), architecture)
    layers = [
        ImageLayer(diff_id, getattr(members.get(tars.rooted(f"{folder}/{name}")), "size", 0), partial(read, name))
        for diff_id, name in zip(config.rootfs.diff_ids or [], saved.Layers, strict=True)
    ]
    return OciImage(config.config or ProcessConfig(), layers, config.platform)


def verified(chunks: Iterable[bytes], digest: str) -> Iterator[bytes]:
    algorithm, _, expected = digest.partition(":")
    hasher = hashlib.new(algorithm)
    for chunk in chunks:
        hasher.update(chunk)
        yield chunk
    if hasher.hexdigest() != expected:
        raise Corrupt(f"the image's {digest} does not match its digest; push or save the image again")


def _resolve(
    document: bytes,
    manifest_of: Callable[[Descriptor], Iterable[bytes]],
    blob_of: Callable[[Descriptor], Iterable[bytes]],
    architecture: str,
) -> Description:
    manifest, digests, listed_as = _parsed(_OciManifest, document), [_digest(document)], None
    for _ in range(_MAX_NESTING):
        if manifest.manifests is not None:
            chosen = _choose(manifest.manifests, architecture)
            manifest = _parsed(_OciManifest, read_document(verified(manifest_of(chosen), chosen.digest)))
            digests, listed_as = [*digests, chosen.digest], chosen.platform or listed_as
    if not manifest.config:
        raise ImageError("this is not a container image, or it has Docker's first manifest format; push it again")
    listed = manifest.layers or []
    config = _config(verified(blob_of(manifest.config), manifest.config.digest), len(listed), architecture)
    layers = list(zip(config.rootfs.diff_ids or [], listed, strict=True))
    platform = listed_as or config.platform
    return Description(digests=digests, platform=platform, process=config.config or ProcessConfig(), layers=layers)


def _choose(listed: list[Descriptor], architecture: str) -> Descriptor:
    """The variant that asks least of the CPU, so that every host gets the same. One with no platform comes last."""
    images = [each for each in listed if not each.is_attestation]
    if fitting := [each for each in images if str(each.platform) in ("None", f"linux/{architecture}")]:
        return min(fitting, key=lambda each: (not each.platform, each.platform and (each.platform.variant or "")))
    raise _wrong_platform({str(each.platform) for each in images}, architecture)


def _config(chunks: Iterable[bytes], layers: int, architecture: str) -> _ImageConfig:
    config = _parsed(_ImageConfig, read_document(chunks))
    if str(config) not in ("linux/", f"linux/{architecture}"):
        raise _wrong_platform({str(config)}, architecture)
    if len(config.rootfs.diff_ids or []) != layers:
        raise ImageError("the image's manifest and configuration disagree on how many layers it has")
    return config


def _wrong_platform(offered: set[str], architecture: str) -> WrongPlatform:
    known = ", ".join(sorted(offered - {"unknown/unknown"})) or "no platform"
    return WrongPlatform(f"the image is for {known}, and this server needs linux/{architecture}; build it for that")


def _tagged(named: list[tuple[list[str], T]], tag: str | None) -> list[T]:
    known = sorted({next(filter(None, names), "") for names, _ in named})
    if tag is None and len(known) > 1:
        raise ImageError(f"the archive holds several images; choose one with `tag`: {', '.join(known[:20])}")
    if found := [each for names, each in named if tag is None or canonical(tag) in map(canonical, names)]:
        return found
    raise Missing(f"the archive has no image {tag or 'at all'}; it has: {', '.join(known[:20])}")


def _parsed(kind: type[T], document: bytes) -> T:
    try:
        return TypeAdapter(kind).validate_json(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ImageError(f"this is not a container image's description ({where}: {first['msg']})") from None
