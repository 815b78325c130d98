"""What a build does to a guest's disk. None of it needs a program on that disk."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from treesearch.guest.rpc import SLOW, Rpc


class PackedStatus(BaseModel):
    mode: int = Field(ge=0, lt=1 << 16)
    uid: int = Field(ge=0, lt=1 << 32)
    gid: int = Field(ge=0, lt=1 << 32)
    mtime: float = Field(gt=-(2**62), lt=2**62)
    size: int = Field(ge=0)
    inode: int
    xattrs: dict[str, bytes]


Packed = tuple[str, PackedStatus | None, bytes]
"""A path, its status, and its first bytes or its link's target. More bytes follow with no status."""


@dataclass(frozen=True)
class GuestDisk:
    _rpc: Rpc

    async def attach(self, only_disk: bool = False, grow_to: int = 0) -> None:
        """Mount the disk of a bare guest. With `only_disk`, every path leads to it, even /proc, /sys and /dev."""
        await self._rpc.tell("attach", SLOW, only_disk=only_disk, grow_to=grow_to)

    async def seal(self) -> None:
        """End every process and leave the disk clean, so that it is whole without the guest's memory."""
        await self._rpc.tell("seal", SLOW)

    async def unpack(self, changes: Sequence[Sequence[Any]]) -> None:
        """envd/guest/unpack.py lists the kinds of change."""
        await self._rpc.tell("unpack", SLOW, changes=changes)

    async def pack(self, path: str) -> AsyncIterator[list[Packed]]:
        """A file, or a folder with all that it holds, in batches."""
        batch = await self._rpc.ask(list[Packed], "pack", path=path)
        while batch:
            yield batch
            batch = await self._rpc.ask(list[Packed], "pack")
