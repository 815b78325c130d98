"""Serving the tools on standard input and output, until the client leaves."""

import asyncio
import inspect
import signal
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, ToolAnnotations

from treesearch.adapters.mcp.connection import Connect, ServerConnection
from treesearch.adapters.mcp.tools import SandboxTools
from treesearch.adapters.mcp.workspace import Workspace, WorkspaceOptions

_INSTRUCTIONS = (
    "These tools work in a Linux sandbox: a machine of its own, which has none of the user's files. Its whole state "
    "can be saved with `checkpoint` and brought back with `rollback`. When you have several ideas, `try_several` tests "
    "them side by side. The sandbox may hold the work of an earlier conversation, which a `diff` from `start` shows."
)


class _StrictServer(MCPServer[Any]):
    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        """The SDK drops unknown arguments, so a misspelt `cwd` would run a command in the wrong folder."""
        for tool in await self.list_tools():
            if tool.name == name and (unknown := sorted(arguments.keys() - (known := tool.input_schema["properties"]))):
                raise ToolError(f"{name} has no argument {unknown[0][:100]!r}; it takes {', '.join(known)}")
        return await super().call_tool(name, arguments, context)


def serve(connect: Connect, options: WorkspaceOptions) -> None:
    asyncio.run(_serve(Workspace(ServerConnection(connect), options)))


async def _serve(workspace: Workspace) -> None:
    signals = asyncio.Queue[int]()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    stop = asyncio.create_task(signals.get())
    serving = asyncio.create_task(_server(SandboxTools(workspace)).run_stdio_async())
    renewing = asyncio.create_task(workspace.keep_alive())
    try:
        await asyncio.wait([serving, stop], return_when=asyncio.FIRST_COMPLETED)
        serving.cancel()
        renewing.cancel()
        await workspace.close()
    finally:
        if stop.done():  # An ordinary exit would wait for the thread that reads standard input.
            signal.signal(stop.result(), signal.SIG_DFL)
            signal.raise_signal(stop.result())
    serving.result()


def _server(tools: SandboxTools) -> MCPServer[Any]:
    server = _StrictServer("treesearch", instructions=_INSTRUCTIONS, version=version("treesearch"), log_level="WARNING")
    looks = ToolAnnotations(read_only_hint=True, open_world_hint=False)
    adds = ToolAnnotations(destructive_hint=False, open_world_hint=False)
    replaces = ToolAnnotations(open_world_hint=False)
    hints: dict[Callable[..., Any], ToolAnnotations | None] = {
        tools.run: None,
        tools.read: looks,
        tools.write: replaces,
        tools.checkpoint: adds,
        tools.try_several: None,
        tools.diff: looks,
        tools.rollback: adds,
    }
    for tool, annotations in hints.items():
        server.add_tool(tool, description=inspect.getdoc(tool), annotations=annotations, structured_output=False)
    return server
