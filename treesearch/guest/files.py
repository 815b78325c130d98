"""A guest's files. A path may be relative to the default folder or begin with `~`. `user` is whose rights apply."""

import asyncio
import hashlib
import posixpath
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from envd.protocol import Disconnected
from treesearch.errors import NotFound, TreesearchError
from treesearch.guest.rpc import SLOW, Held, Rpc
from treesearch.models.actions import Content
from treesearch.models.fields import Finite

CHUNK = 1 << 20
"""The most bytes of a file in one message."""
_ABANDON_SECONDS = 5
"""A cancelled write holds its VM no longer than this, even if the guest has hung."""


class FileInfo(BaseModel):
    name: str
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int = Field(ge=0, lt=1 << 63)
    mode: int = Field(ge=0, le=0o7777)
    owner: str
    group: str
    mtime: Finite
    target: str | None
    leads_to: Literal["file", "directory"] | None = None
    metadata: dict[str, str] = Field(default_factory=dict)


class FileEvent(BaseModel):
    name: str
    kind: Literal["create", "write", "remove", "rename", "chmod"]
    entry: FileInfo | None = None


class _Chunk(BaseModel):
    data: bytes = Field(max_length=CHUNK)
    size: int = Field(ge=0)


class _Unfinished(BaseModel):
    upload: int


def within(cwd: str | None, path: str) -> str:
    return path if path.startswith("~/") else posixpath.join(cwd or "", path)


def content_of(file: str | Content) -> tuple[bytes, int | None]:
    """The bytes and the mode of a file in a request."""
    return (file.encode(), None) if isinstance(file, str) else (file.data(), file.mode)


class FileWriter:
    """Makes the file's folders, and replaces it only at `commit`. Leaving `async with` before that changes no file."""

    def __init__(self, rpc: Rpc, path: str, user: str | None, owner: str | None) -> None:
        self._rpc, self._target = rpc, {"path": path, "user": user, "owner": owner}
        self._unsent = bytearray()
        self._upload: int | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._upload is not None:
            with suppress(TreesearchError, Disconnected, TimeoutError):
                async with asyncio.timeout(_ABANDON_SECONDS if kind is asyncio.CancelledError else None):
                    await self._rpc.tell("abandon", upload=self._upload)

    async def write(self, data: bytes) -> None:
        self._unsent += data
        while len(self._unsent) > CHUNK:
            self._upload = (await self._send(_Unfinished, last=False)).upload

    async def commit(self, mode: int | None = None, attributes: dict[str, bytes] | None = None) -> FileInfo:
        """`attributes` are extended attributes."""
        written: FileInfo = await self._send(FileInfo, mode=mode, attributes=attributes)
        self._upload = None
        return written

    async def _send(self, shape: type[BaseModel], **options: Any) -> Any:
        data = bytes(self._unsent[:CHUNK])
        del self._unsent[:CHUNK]
        try:
            return await self._rpc.ask(shape, "write", data=data, upload=self._upload, **self._target, **options)
        except TimeoutError:  # Nothing was sent, so the upload is still there to be abandoned.
            raise
        except Exception:
            self._upload = None  # Either envd has dropped it, or envd is gone.
            raise


class FolderWatcher(Held):
    """One that was made `held` lasts within `async with`. Any other lasts until `remove`, in forks too."""

    async def events(self, wait: bool = False) -> list[FileEvent]:
        """Those since the last call. With `wait`, at least one."""
        return await self._rpc.ask(list[FileEvent], "changes", None if wait else 60, name=self.name, wait=wait)

    async def remove(self) -> None:
        await self._rpc.tell("unwatch", name=self.name)


@dataclass(frozen=True)
class GuestFiles:
    _rpc: Rpc

    async def read(
        self, path: str, user: str | None = None, start: int = 0, end: int = 1 << 63
    ) -> AsyncGenerator[bytes]:
        """In chunks. There is always a first, and all but the last have `CHUNK` bytes."""
        while True:
            size = min(CHUNK, end - start)
            data = (await self._rpc.ask(_Chunk, "read", path=path, offset=start, size=size, user=user)).data
            yield data
            start += len(data)
            if len(data) < CHUNK or start >= end:
                return

    async def read_all(self, path: str, limit: int = CHUNK, user: str | None = None) -> bytes | None:
        """None if it has more than `limit` bytes."""
        whole = b"".join([chunk async for chunk in self.read(path, user, end=limit + 1)])
        return whole if len(whole) <= limit else None

    async def size(self, path: str, user: str | None = None) -> int:
        """Of what `read` would give. Unlike `stat`, it follows a link."""
        return (await self._rpc.ask(_Chunk, "read", path=path, size=0, user=user)).size

    async def hash(self, paths: list[str]) -> str:
        """A key that is equal where these files are. A missing file is a state like any other."""
        whole = hashlib.sha256()
        for path in sorted(set(paths)):
            one = hashlib.sha256()
            with suppress(NotFound):
                async for chunk in self.read(path):
                    one.update(chunk)
                one.update(b"exists")
            whole.update(path.encode() + b"\0" + one.digest())
        return whole.hexdigest()

    def writer(self, path: str, user: str | None = None, owner: str | None = None) -> FileWriter:
        """`owner`, if it is not `user`, gets the file and any new folder."""
        return FileWriter(self._rpc, path, user, owner)

    async def write(
        self, path: str, content: bytes | AsyncIterable[bytes], mode: int | None = None, user: str | None = None
    ) -> FileInfo:
        async with self.writer(path, user) as writer:
            if isinstance(content, bytes):
                await writer.write(content)
            else:
                async for chunk in content:
                    await writer.write(chunk)
            return await writer.commit(mode)

    async def write_in_place(self, path: str, offset: int, data: bytes, mode: int | None = None) -> None:
        """As root, to a file that exists. It keeps its inode, and ends where `data` does."""
        for at in range(0, len(data) or 1, CHUNK):
            await self._rpc.tell("fill", path=path, offset=offset + at, data=data[at : at + CHUNK], mode=mode)

    async def extents(self, path: str) -> list[tuple[int, int]]:
        """The start and end of each part that is no hole."""
        return await self._rpc.ask_bulk(list[tuple[int, int]], "extents", path=path)

    async def stat(self, path: str, user: str | None = None) -> FileInfo:
        """Of a link itself."""
        return await self._rpc.ask(FileInfo, "stat", path=path, user=user)

    async def is_folder(self, path: str) -> bool:
        return await self._rpc.ask(bool, "is_folder", path=path)

    async def list_folder(self, path: str, user: str | None = None, depth: int = 1) -> list[FileInfo]:
        return await self._rpc.ask(list[FileInfo], "list", SLOW, path=path, depth=depth, user=user)

    async def make_folder(self, path: str, owner: str) -> bool:
        """As root, with those above it. What is new goes to `owner`. Returns whether it was missing."""
        return await self._rpc.ask(bool, "provide_folder", path=path, owner=owner)

    async def place(self, path: bytes, mode: int, owner: int, group: int, target: bytes | None = None) -> None:
        """Give a path its owner and mode. A link to `target`, or a folder if `mode` says so, is made first."""
        await self._rpc.tell("place", path=path, mode=mode, owner=owner, group=group, target=target)

    async def move(self, source: str, destination: str, user: str | None = None) -> FileInfo:
        return await self._rpc.ask(FileInfo, "move", source=source, destination=destination, user=user)

    async def remove(self, path: str, user: str | None = None) -> None:
        """A file, a link, or a folder with all that it holds."""
        await self._rpc.tell("remove", SLOW, path=path, user=user)

    async def watch(self, path: str, recursive: bool, entries: bool, held: bool) -> FolderWatcher:
        """With `entries`, an event describes its file."""
        name = await self._rpc.ask(str, "watch", SLOW, path=path, recursive=recursive, entries=entries, held=held)
        return self.watcher(name)

    def watcher(self, name: str) -> FolderWatcher:
        return FolderWatcher(self._rpc, name)

    async def reserve(
        self, paths: list[str], rewards: list[str], cwd: str | None, user: str | None, session: str | None
    ) -> list[str]:
        """Make `paths` empty files and clear the way for `rewards`, hidden from every running process but `session`.

        Returns the rewards that had to be made as empty files too.
        """
        return await self._rpc.ask_bulk(
            list[str], "reserve", paths=paths, rewards=rewards, cwd=cwd, user=user, session=session
        )
