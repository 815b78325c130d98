"""A sandbox's process whose output is streamed, for the commands and adapters that need more than an action."""

from base64 import b64decode
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from treesearch.errors import TreesearchError, Unreachable
from treesearch.sdk.handle import Handle


async def stream_process(sandbox: Handle, **request: Any) -> AsyncGenerator[dict[str, Any], None]:
    """The first item has `pid` and the last `exit_code`. Each has `stdout` and `stderr`, as bytes."""
    async with aclosing(sandbox._transport.lines("POST", f"/v1/sandboxes/{sandbox.id}/processes", request)) as lines:
        async for line in lines:
            if "error" in line:
                raise TreesearchError.from_json(line["error"])
            yield line | {name: b64decode(line.get(name, "")) for name in ("stdout", "stderr")}
            if "exit_code" in line:
                return
    raise Unreachable("the server ended the stream before the command had ended")
