"""Streaming a file into a sandbox. Its next node records that as an action."""

from collections.abc import AsyncIterable
from typing import Any

from treesearch.guest.client import GuestClient
from treesearch.guest.files import FileInfo
from treesearch.models.actions import Observation, as_files
from treesearch.sandboxes.history import History, RecordedAction

_MAX_RECORDED = 16 << 10
"""Of a larger file, only the size is kept."""


async def write_file(
    guest: GuestClient,
    history: History,
    path: str,
    chunks: AsyncIterable[bytes],
    user: str | None,
    attributes: dict[str, bytes] | None = None,
) -> FileInfo:
    """With a `user`, root does the work on that user's behalf."""
    head = b""
    async with guest.files.writer(path, "root" if user else None, owner=user) as writer:
        async for chunk in chunks:
            head += chunk[: _MAX_RECORDED + 1 - len(head)]
            await writer.write(chunk)
        info = await writer.commit(attributes=attributes)
    content: Any = {"omitted": info.size}
    if len(head) <= _MAX_RECORDED:
        try:
            content = head.decode()
        except UnicodeDecodeError:
            content = head
    action = {"write": as_files({path: content})} | ({"user": user} if user else {})
    history.begin(RecordedAction(action, Observation()))
    return info
