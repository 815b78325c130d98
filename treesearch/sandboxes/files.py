"""Streaming files into a sandbox and out of it. With a `user`, root does the work on that user's behalf."""

from collections.abc import AsyncGenerator, AsyncIterable

from treesearch.guest.client import GuestClient
from treesearch.models.actions import Observation
from treesearch.sandboxes import recording
from treesearch.sandboxes.history import RecordedAction
from treesearch.sandboxes.manager import SandboxManager


async def read(guest: GuestClient, path: str, user: str | None) -> AsyncGenerator[bytes]:
    async for chunk in guest.files.read(await _resolve(guest, path, user), "root" if user else None):
        yield chunk


async def write(
    sandboxes: SandboxManager, sandbox: str, path: str, chunks: AsyncIterable[bytes], user: str | None
) -> None:
    async with sandboxes.guest(sandbox) as guest:
        path, head = await _resolve(guest, path, user), bytearray()
        async with guest.files.writer(path, "root" if user else None, owner=user) as writer:
            async for chunk in chunks:
                head += chunk[: recording.MAX_FILE + 1 - len(head)]
                await writer.write(chunk)
            size = (await writer.commit()).size
        action = recording.upload(path, bytes(head), size, user)
        sandboxes.history(sandbox, guest).begin(RecordedAction(action, Observation()))


async def _resolve(guest: GuestClient, path: str, user: str | None) -> str:
    return (await guest.identify(user)).resolve(path) if user else path
