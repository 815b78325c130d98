"""Keeping half-open connections out of checkpoints. Debian's runsc saves one, and may then hang at every restore."""

import asyncio
import re
from contextlib import suppress

from envd.client import EnvdClient
from envd.protocol import Disconnected, Refused
from vmm.runtime import Unsupported

_ON_LOOPBACK = re.compile(rb"(?:7F|0{24}01000000):\w{4} \w+:\w{4} 02 ")
"""In SYN_SENT. A checkpoint resets those that lead outside."""
_LOOKS, _PAUSE_SECONDS = 16, 0.1
"""Enough for a connection's second try, which comes after a second."""
_DEADLINE_SECONDS = 5


async def require_none(envd: EnvdClient) -> None:
    for _ in range(_LOOKS):
        if not any(await asyncio.gather(_lists_one(envd, "/proc/net/tcp"), _lists_one(envd, "/proc/net/tcp6"))):
            return
        await asyncio.sleep(_PAUSE_SECONDS)
    raise Unsupported(
        "gVisor cannot save this guest, in which a program waits to connect to a local port whose backlog is full. "
        'End that program, or use a tree with runtime="vm"'
    )


async def _lists_one(envd: EnvdClient, table: str) -> bool:
    with suppress(Disconnected, Refused, TimeoutError):  # A guest that cannot answer is still to be saved.
        match await asyncio.wait_for(envd.call("read", path=table, user=0), _DEADLINE_SECONDS):
            case {"data": bytes(listing)}:
                return bool(_ON_LOOPBACK.search(listing))
    return False
