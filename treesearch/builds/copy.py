"""COPY and ADD. Whatever the files come from is first made a plain tar on the host."""

import copy
import hashlib
import io
import posixpath
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from storage.concurrency import in_thread
from storage.oci import tars
from storage.oci.tars import rooted
from treesearch.builds import unpack
from treesearch.builds.plan import CopyStep
from treesearch.builds.unpack import Change
from treesearch.errors import GuestDied, InvalidRequest, NotFound
from treesearch.guest.client import GuestClient
from treesearch.guest.disk import Packed, PackedStatus
from treesearch.local_files import tar_chunks

_MAX_LINKS = 40
Owner = tuple[int, int]


class TarFiles:
    """The members of a plain tar, by absolute path. Its methods block."""

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        self._archive = tars.LenientTar(fileobj=file)
        self._members = {rooted(member.name): member for member in tars.members(self._archive)}
        for path in ["/", *self._members]:
            while (path := posixpath.dirname(path)) not in self._members:  # An archive need not list its folders.
                self._members[path] = folder = tarfile.TarInfo(path)
                folder.type, folder.mode = tarfile.DIRTYPE, 0o755

    @classmethod
    def of(cls, origin: Path | dict[str, str], scratch: IO[bytes]) -> "TarFiles":
        if isinstance(origin, dict):
            with tarfile.open(fileobj=scratch, mode="w") as archive:
                for name, text in origin.items():
                    (member := tarfile.TarInfo(name)).size = len(data := text.encode())
                    archive.addfile(member, io.BytesIO(data))
        elif origin.is_dir():
            scratch.writelines(tar_chunks(origin))
        else:
            with origin.open("rb") as file:
                scratch.writelines(tars.decompressed(file))
        return cls(scratch)

    def match(self, patterns: list[str]) -> list[str]:
        found = []
        for pattern in map(rooted, patterns):
            if not is_pattern(pattern) or pattern in self._members:
                found.append(pattern)
            else:
                found += sorted(path for path in self._members if _matches(path, pattern))
        if not found:
            raise NotFound(f"nothing matches {' '.join(patterns)}")
        return found

    def fingerprint(self, sources: list[str]) -> str:
        """Blind to times and owners, so that a fresh checkout finds the cache."""
        hasher = hashlib.sha256()
        for source in sources:
            for member, path in self._below(source, source):
                hasher.update(ascii((path, member.type, member.mode, member.size, member.linkname)).encode())
                for data in unpack.contents(self._archive, member) if member.isreg() or member.islnk() else ():
                    hasher.update(data)
        return hasher.hexdigest()

    def copied(
        self, source: str, target: str, into: bool, step: CopyStep, owner: Owner | None, scratch: IO[bytes]
    ) -> Iterator[Change]:
        top = self._members[self._resolve(source)]
        if step.extract and top.isreg() and (inner := self._nested(top, scratch)):
            plain = CopyStep([], target, mode=step.mode)
            yield from inner.copied("/", target, True, plain, owner if step.owner else None, scratch)
            return
        if into and not top.isdir():
            target = posixpath.join(target, posixpath.basename(source))
        yield ["parents", target if top.isdir() else posixpath.dirname(target), *(owner or (0, 0))]
        places = [(copy.copy(member), path) for member, path in self._below(source, target)][top.isdir() :]
        for member, _ in places:
            member.uid, member.gid = owner or (member.uid, member.gid)
            member.mode = member.mode if step.mode is None else step.mode
        places.sort(key=lambda place: place[0].islnk())
        landed = {rooted(member.name): path for member, path in places}
        yield from unpack.placed(self._archive, places, lambda link: landed.get(rooted(link.linkname)), "merge")

    def _below(self, source: str, target: str) -> Iterator[tuple[tarfile.TarInfo, str]]:
        """The source, then all that is in it, each with its place under `target`."""
        top = self._resolve(source)
        yield self._members[top], target
        prefix, everything = top.rstrip("/") + "/", self._members if self._members[top].isdir() else ()
        for path in sorted(path for path in everything if path.startswith(prefix) and path != top):
            yield self._members[path], posixpath.join(target, path.removeprefix(prefix))

    def _resolve(self, source: str) -> str:
        """Links are followed as if the archive were the whole file system."""
        path, parts, links = "/", source.split("/"), 0
        while parts:
            path = rooted(f"{path}/{parts.pop(0)}")
            if path not in self._members or links > _MAX_LINKS:
                raise NotFound(f"{source[1:]} is not in the build's context; check its name, and .dockerignore")
            if (member := self._members[path]).issym():
                path, links = "/" if member.linkname.startswith("/") else posixpath.dirname(path), links + 1
                parts = member.linkname.split("/") + parts
        return path

    def _nested(self, member: tarfile.TarInfo, scratch: IO[bytes]) -> "TarFiles | None":
        file = self._archive.extractfile(member)
        assert file
        if not tars.begins_as_tar(file):
            return None
        with tars.reading(member.name):
            file.seek(0)
            scratch.truncate(scratch.seek(0))
            scratch.writelines(tars.decompressed(file))
            return TarFiles(scratch)


def is_pattern(path: str) -> bool:
    return bool(set(path) & set("*?["))


def _matches(path: str, pattern: str) -> bool:
    parts, wanted = path.split("/"), pattern.replace("[^", "[!").split("/")
    return path != "/" and len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


async def owner_of(guest: GuestClient, user: str) -> Owner:
    """The ids of a file that is made for a user. Unlike in a process, a lone number is the group too, as in Docker."""
    return await guest.account(f"{user}:{user}" if user.isdecimal() else user)


async def copy_in(
    guest: GuestClient, files: TarFiles, sources: list[str], step: CopyStep, workdir: str, scratch: IO[bytes]
) -> None:
    target = rooted(step.destination, workdir)
    into = posixpath.basename(step.destination) in ("", ".", "..") or await guest.files.is_folder(target)
    if len(sources) > 1 and not into:
        raise InvalidRequest(f"with several sources the destination must be a folder: write {step.destination}/")
    owner = None if isinstance(step.origin, str) else (0, 0)
    if step.owner:
        owner = await owner_of(guest, step.owner)
    for source in sources:
        await unpack.send(guest, files.copied(source, target, into, step, owner, scratch))


async def copy_out(guest: GuestClient, patterns: list[str], scratch: IO[bytes]) -> tuple[TarFiles, list[str]]:
    """The files of another stage that the patterns name."""
    sources = [path for pattern in patterns for path in await _glob(guest, rooted(pattern))]
    if not sources:
        raise NotFound(f"nothing matches {' '.join(patterns)}")
    writer = _TarWriter(scratch)
    for source in sources:
        async for batch in guest.disk.pack(source):
            await in_thread(writer.write, batch)
    await in_thread(scratch.write, bytes(3 * tarfile.BLOCKSIZE))
    return await in_thread(TarFiles, scratch), sources


async def _glob(guest: GuestClient, pattern: str) -> list[str]:
    if not is_pattern(pattern):
        return [pattern]
    found = []
    for folder in await _glob(guest, posixpath.dirname(pattern)):
        with suppress(NotFound, InvalidRequest):
            listed = await guest.files.list_folder(folder, "root")
            found += [path for each in listed if _matches(path := posixpath.join(folder, each.name), pattern)]
    return found


class _TarWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._inodes: dict[int, str] = {}
        self._linked = False

    def write(self, items: list[Packed]) -> None:
        for path, status, data in items:
            if status:
                member = self._member(path, status, data)
                self._file.write(bytes(-self._file.tell() % tarfile.BLOCKSIZE) + member.tobuf())
                self._linked = not member.isreg()
            if not self._linked:
                self._file.write(data)
        if self._file.tell() > tars.MAX_UNPACKED:
            raise GuestDied("the guest sent more than its disk can hold")

    def _member(self, path: str, status: PackedStatus, data: bytes) -> tarfile.TarInfo:
        member = tarfile.TarInfo(path)
        member.mode, member.uid, member.gid, member.mtime = status.mode, status.uid, status.gid, status.mtime
        xattrs = status.xattrs.items()
        member.pax_headers = {unpack.XATTR + name: value.decode(errors="surrogateescape") for name, value in xattrs}
        if stat.S_ISDIR(status.mode):
            member.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(status.mode):
            member.type, member.linkname = tarfile.SYMTYPE, data.decode(errors="surrogateescape")
        elif status.inode and (first := self._inodes.setdefault(status.inode, path)) != path:
            member.type, member.linkname = tarfile.LNKTYPE, first
        else:
            member.size = status.size
        return member
