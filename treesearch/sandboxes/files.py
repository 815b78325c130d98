"""Streaming files into a sandbox and out of it. With a `user`, root does the work on that user's behalf."""

from collections.abc import AsyncGenerator, AsyncIterable

from treesearch.guest.client import GuestClient
from treesearch.guest.files import FileInfo
from treesearch.models.actions import Observation
from treesearch.sandboxes import recording
from treesearch.sandboxes.history import History, RecordedAction
from treesearch.sandboxes.manager import SandboxManager


async def read(guest: GuestClient, path: str, user: str | None) -> AsyncGenerator[bytes]:
    async for chunk in guest.files.read(await _resolve(guest, path, user), "root" if user else None):
        yield chunk


async def write(
    sandboxes: SandboxManager, sandbox: str, path: str, chunks: AsyncIterable[bytes], user: str | None
) -> None:
    async with sandboxes.guest(sandbox) as guest:
        await write_recorded(guest, sandboxes.history(sandbox, guest), await _resolve(guest, path, user), chunks, user)


async def write_recorded(
    guest: GuestClient,
    history: History,
    path: str,
    chunks: AsyncIterable[bytes],
    user: str | None,
    attributes: dict[str, bytes] | None = None,
) -> FileInfo:
    head = b""
    async with guest.files.writer(path, "root" if user else None, owner=user) as writer:
        async for chunk in chunks:
            head += chunk[: recording.MAX_FILE + 1 - len(head)]
            await writer.write(chunk)
        info = await writer.commit(attributes=attributes)
    history.begin(RecordedAction(recording.upload(path, head, info.size, user), Observation()))
    return info


async def _resolve(guest: GuestClient, path: str, user: str | None) -> str:
    return (await guest.identify(user)).resolve(path) if user else path
