"""One request to Firecracker's HTTP API."""

import asyncio
import json
import re
import socket
from contextlib import closing


async def request(stream: socket.socket | None, route: str, **fields: object) -> tuple[bool, bytes]:
    """Whether it succeeded, and the reply. Closes `stream`, so no late reply is ever taken for another request's."""
    if not stream:
        raise ConnectionRefusedError("its API socket is closed")
    body = json.dumps(fields) if fields else ""
    reader, writer = await asyncio.open_unix_connection(sock=stream)
    with closing(writer):
        writer.write(f"{route} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"Content-Length: (\d{1,6})", head)
        return head.startswith(b"HTTP/1.1 2"), await reader.readexactly(int(length[1])) if length else head
