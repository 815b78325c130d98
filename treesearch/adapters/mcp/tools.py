"""The tools. Their docstrings and descriptions are what the model reads."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Annotated, Any

from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from treesearch import Conflict, GuestDied, InvalidRequest, NoSpace, Observation, TreesearchError
from treesearch.adapters.mcp import text
from treesearch.adapters.mcp.progress import CallProgress
from treesearch.adapters.mcp.workspace import OpenSandbox, Workspace
from treesearch.sdk.handle import given

_CHECKPOINT = "A checkpoint's id or name. `start` is the sandbox as it first was."

_Line = Annotated[str, Field(min_length=1)]
_Path = Annotated[_Line, Field(description="A file in the sandbox. A relative path starts from its default folder.")]
_Folder = Annotated[str | None, Field(description="The folder to run in. The sandbox's default folder unless given.")]
_Timeout = Annotated[float, Field(gt=0, le=86400, description="Seconds after which a command is killed.")]


class SandboxTools:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    async def run(
        self,
        context: Context[Any, Any],
        command: Annotated[_Line, Field(description="A bash command line, or several lines.")],
        cwd: _Folder = None,
        timeout: _Timeout = 120,
    ) -> str:
        """Run a shell command in the sandbox, and get its exit code and its output, stderr included.

        Each command has a new shell and no input, so `cd` and `export` do not carry over. Files do, and so do
        processes that it starts in the background, as with `server > log 2>&1 &`. Long output loses its middle.
        """
        async with self._call(context, "Running the command") as (opened, _):
            return text.outcome(await opened.box.run(_action(command, cwd, timeout)), timeout)

    async def read(
        self,
        context: Context[Any, Any],
        path: _Path,
        start_line: Annotated[int, Field(ge=1, le=1 << 40, description="The first line to show, from 1.")] = 1,
        max_lines: Annotated[int, Field(ge=1, le=1 << 40, description="The most lines to show.")] = 2000,
    ) -> str:
        """Read a text file in the sandbox. If there is more, a last line in brackets says how to read on."""
        async with self._call(context, "Reading the file") as (opened, _):
            reply = opened.box._chunks("/files", path=path)
            async with aclosing(reply) as chunks:
                return await text.page(chunks, start_line, max_lines)

    async def write(
        self,
        context: Context[Any, Any],
        path: _Path,
        content: Annotated[str, Field(description="All of the file's new text.")],
    ) -> str:
        """Make or replace a text file in the sandbox, along with any folders that it needs."""
        async with self._call(context, "Writing the file") as (opened, _):
            seen = await opened.box.run({"write": {path: content}})
            if seen.exit_code:
                raise InvalidRequest(f"nothing was written: {seen.stderr.strip()}")
            return f"Wrote {len(content.encode())} bytes."

    async def checkpoint(
        self,
        context: Context[Any, Any],
        name: Annotated[
            str | None,
            Field(min_length=1, max_length=100, description="To use in place of its id. A name in use moves here."),
        ] = None,
    ) -> str:
        """Save the whole sandbox, with its files and running processes, and get the id that `rollback` and `diff` take.

        It is quick and cheap, so take one before anything risky. The result also lists the names given so far.
        """
        async with self._call(context, "Saving the sandbox") as (opened, _):
            if name == "start":
                raise InvalidRequest("the name `start` always means the first state; choose another")
            node = await opened.box.checkpoint()
            self._workspace.base = node.id
            if name:
                await opened.name_checkpoint(node, name)
            return f"Saved as checkpoint {node.id}.\nNamed checkpoints: {', '.join(list(opened.names)[-50:])}"

    async def try_several(
        self,
        context: Context[Any, Any],
        commands: Annotated[list[_Line], Field(min_length=1, max_length=16, description="One for each alternative.")],
        cwd: _Folder = None,
        timeout: _Timeout = 120,
    ) -> str:
        """Try alternative shell commands at once, each in its own copy of the sandbox as it is now.

        The sandbox itself does not change, and no copy sees another. You get each command's result, and a checkpoint of
        what it left. To adopt one, `rollback` to its checkpoint. To see its changes, give that to `diff` as `after`.
        Let each command both make its change and check it, as in `sed -i s/a/b/ app.py && pytest -q`.
        """
        async with self._call(context, "Trying the commands") as (opened, progress):
            start = await opened.box.checkpoint()
            self._workspace.base = start.id
            parts, failed = dict[int, str](), False
            steps = ((start, _action(each, cwd, timeout)) for each in commands)
            async with aclosing(opened.tree.batch(steps)) as results:
                async for index, result in results:
                    if isinstance(result, TreesearchError):
                        parts[index], failed = f"no result, so try it again\n{_explained(result)}", True
                    else:
                        shown = text.outcome(
                            result.observation or Observation(), timeout, text.MAX_TEXT // len(commands)
                        )
                        parts[index] = f"checkpoint {result.id}\n{shown.rstrip()}"
                    progress.note(f"{len(parts)} of {len(commands)} have finished")
                    await progress.report()
            sections = [f"Command {index + 1}: {parts[index]}" for index in sorted(parts)]
            report = "\n\n".join([f"The sandbox is unchanged, at checkpoint {start.id}.", *sections])
            if failed:
                raise ToolError(report)
            return report

    async def diff(
        self,
        context: Context[Any, Any],
        before: Annotated[
            str | None,
            Field(description=f"{_CHECKPOINT} Unless given, where the last checkpoint, rollback or try_several was."),
        ] = None,
        after: Annotated[str | None, Field(description=f"{_CHECKPOINT} The present state unless given.")] = None,
        paths: Annotated[
            list[_Line] | None, Field(description="Only these files and folders. All unless given.")
        ] = None,
    ) -> str:
        """Show which files differ between two states of the sandbox, and the text files' changes as a unified diff.

        With no arguments, it shows what has changed since the last checkpoint.
        """
        async with self._call(context, "Comparing the files") as (opened, _):
            old = await opened.find(before or self._workspace.base)
            new = await (opened.find(after) if after else opened.box.checkpoint())
            return text.changes(await new.diff(old, paths or None))

    async def rollback(
        self, context: Context[Any, Any], checkpoint: Annotated[_Line, Field(description=_CHECKPOINT)]
    ) -> str:
        """Put the sandbox, with its files and processes, at any checkpoint: an earlier one, or one from `try_several`.

        The present state is saved first, so this can be undone. What was sent over the network is not taken back.
        """
        async with self._call(context, "Rolling back") as (opened, _):
            target, left = await opened.find(checkpoint), "The state that it left could not be saved."
            with suppress(GuestDied, Conflict, NoSpace):  # A rollback is the way out of these.
                left = f"The state that it left is checkpoint {(await opened.box.checkpoint()).id}."
            await opened.box.rollback(target)
            self._workspace.base = target.id
            return f"The sandbox is now at checkpoint {target.id}. {left}"

    @asynccontextmanager
    async def _call(self, context: Context[Any, Any], doing: str) -> AsyncIterator[tuple[OpenSandbox, CallProgress]]:
        try:
            with CallProgress(context) as progress:
                async with self._workspace.turn(progress.note) as opened:
                    progress.note(doing)
                    yield opened, progress
        except TreesearchError as error:
            raise ToolError(_explained(error)) from error


def _action(command: str, cwd: str | None, timeout: float) -> dict[str, Any]:
    return given(run=command, cwd=cwd or None, timeout=timeout, bashrc=True, merge_stderr=True)


def _explained(error: TreesearchError) -> str:
    """A model must not take the service's fault for its command's."""
    return f"The sandbox failed, and this is not a command's result: {error}" if error.code >= 500 else str(error)
