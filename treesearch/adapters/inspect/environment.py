"""The provider: Inspect's calls on a sandbox, and those that make a search of a sample."""

import os
import posixpath
import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    is_dockerfile,
    parse_compose_yaml,
    sandbox_default,
    sandboxenv,
)
from inspect_ai.util._sandbox.compose import COMPOSE_FILES
from inspect_ai.util._sandbox.context import sandbox_environments_context_var, sandbox_with_environments_context_var
from inspect_ai.util._sandbox.events import SandboxEnvironmentProxy

from treesearch import AsyncClient, AsyncNode, AsyncSandbox, InvalidRequest, Node, NotFound, TreesearchError
from treesearch.adapters.inspect import commands, files, ownership
from treesearch.adapters.inspect.compose import from_compose
from treesearch.adapters.inspect.config import TreesearchConfig
from treesearch.adapters.inspect.source import SampleSource
from treesearch.sdk.handle import given, id_of

_setup = ContextVar("treesearch_setup", default="")
"""Inspect hands what `task_init` binds to that config's samples, and to its `task_cleanup`."""


@sandboxenv(name="treesearch")
class TreesearchSandbox(SandboxEnvironment):
    """A solver gets it with `sandbox().as_type(TreesearchSandbox)`."""

    def __init__(self, client: AsyncClient, box: AsyncSandbox, config: TreesearchConfig, folder: str | None) -> None:
        """Not public: Inspect makes them, and so does `branch`."""
        super().__init__()
        self._client, self._box, self._config, self._folder = client, box, config, folder
        self._proxy = SandboxEnvironmentProxy(self)
        """What puts its calls in the sample's transcript."""

    async def checkpoint(self, *, keep: bool = False) -> AsyncNode:
        """Save its files and processes as a node. With `keep` that is pinned, so its tree outlives the sample."""
        node = await self._box.checkpoint()
        return await node.update(pinned=True) if keep else node

    async def rollback(self, node: Node | str) -> None:
        """Put it on any node of the sample, such as a branch's checkpoint."""
        await self._box.rollback(node)
        # The node may be from before Inspect installed its tools, so Inspect must look again.
        for each in (self, self._proxy, *sandbox_environments_context_var.get({}).values()):
            each._tools_injected = False

    async def branch(self, count: int = 1, *, node: Node | str | None = None) -> "list[TreesearchSandbox]":
        """Copies of it as it is now, or as it was at `node`. They end with the sample, if not closed sooner."""
        if node is None:
            boxes = await self._box.fork(count)
        else:
            options = {"metadata": self._box.metadata, "network": self._config.network}
            boxes = [await self._client.start(id_of(node), **options) for _ in range(count)]
        branches = [TreesearchSandbox(self._client, box, self._config, self._folder) for box in boxes]
        for branch in branches:
            branch._root_access = self._root_access  # Inspect decides that once, before an agent can sway it.
        return branches

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """Within the block, and in this task only, it is the sandbox of `sandbox()` and of all tools and scorers."""
        # It must be the only one, since tools such as `text_editor` take the first that suits them.
        environments = sandbox_environments_context_var.set({"default": self._proxy})
        found_by_file = sandbox_with_environments_context_var.set({})
        try:
            with sandbox_default("default"):
                yield
        finally:
            sandbox_with_environments_context_var.reset(found_by_file)
            sandbox_environments_context_var.reset(environments)

    async def close(self) -> None:
        """End a branch now. Its checkpoints stay."""
        with suppress(NotFound):
            await self._box.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit, options = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, given(env=env, user=user or None)
        run = partial(commands.run, self._box, cmd, limit=limit, stdin=_bytes(input or b""), timeout=timeout, **options)
        seen = await run(cwd=self._path(cwd) if cwd else self._folder)
        if user and not (cwd or seen.started) and seen.stderr.endswith(b"Permission denied\n"):
            seen = await run(cwd="/")  # The working folder is closed to this user, which does not stop Docker either.
        stdout, stderr = (stream.decode(errors="replace") for stream in (seen.stdout, seen.stderr))
        return ExecResult(seen.exit_code == 0, seen.exit_code, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await files.write(self._box, self._path(file), _bytes(contents), user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        data = await files.read(self._box, self._path(file), user)
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = ["treesearch", "attach", "--url", self._client.url, *(["--user", user] if user else []), self._box.id]
        return SandboxConnection(type="treesearch", command=shlex.join(command))

    def default_polling_interval(self) -> float:
        return 0.5

    @classmethod
    def default_concurrency(cls) -> int:
        """Well under a server's `max_vms`, which must have room for the samples' branches too."""
        return 16

    @classmethod
    def config_files(cls) -> list[str]:
        return [*COMPOSE_FILES, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> TreesearchConfig:
        return TreesearchConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        source = _source(config)
        async with AsyncClient() as client:
            await (source.build(client) if source.needs_build else client.server())
        _setup.set(uuid.uuid4().hex)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        labels = ownership.FRAMEWORK | {ownership.SETUP: _setup.get(), ownership.SAMPLE: uuid.uuid4().hex}
        title = {ownership.TITLE: f"{task_name}, sample {metadata.get('__sample_id__')}"}
        source, client = _source(config), AsyncClient()
        try:
            return {"default": await cls._start(client, source, labels | title)}
        except BaseException:
            with anyio.CancelScope(shield=True), suppress(TreesearchError):  # The first error is the one to tell.
                async with client:
                    await ownership.remove(client, labels)
            raise

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        sample = environments["default"].as_type(cls)
        # A fault here must not cost the sample its score. `task_cleanup` tries again, and reports it.
        with anyio.CancelScope(shield=True), suppress(TreesearchError):
            async with sample._client as client:
                await ownership.remove(client, {ownership.SAMPLE: sample._box.metadata[ownership.SAMPLE]})

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        async with AsyncClient() as client:
            await (ownership.remove if cleanup else ownership.report)(client, {ownership.SETUP: _setup.get()})

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as client:
            labels = ownership.FRAMEWORK
            if id is not None:
                if not (sample := (await client.sandbox(id)).metadata.get(ownership.SAMPLE)):
                    raise InvalidRequest(f"sandbox {id} is not one of Inspect's; `treesearch rm` deletes any")
                labels = {ownership.SAMPLE: sample}
            print(f"Sandboxes removed: {await ownership.remove(client, labels)}")

    @classmethod
    async def _start(cls, client: AsyncClient, source: SampleSource, labels: dict[str, str]) -> "TreesearchSandbox":
        config, folder = source.config, None
        if not (node := config.node):
            template, folder = await source.template(client)
            tree = await client.tree(None, template, runtime=config.runtime, network=config.network, metadata=labels)
            node = tree.root.id
        box = await client.start(node, network=config.network, metadata=labels, **given(runtime=config.runtime))
        return cls(client, box, config, folder)

    def _path(self, path: str) -> str:
        return posixpath.join(self._folder or "", path)


def _source(config: SandboxEnvironmentConfigType | None) -> SampleSource:
    match config:
        case None:
            return SampleSource(TreesearchConfig())
        case TreesearchConfig():
            return SampleSource(config)
        case ComposeConfig():
            return from_compose(config, Path.cwd())
        case str() if config.endswith((".yaml", ".yml")):
            return from_compose(parse_compose_yaml(config), Path(config).absolute().parent)
        case str() if is_dockerfile(config):
            return SampleSource(TreesearchConfig(dockerfile=config))
        case str() if not os.path.isabs(config):  # Inspect makes it so if the task's folder has that name.
            return SampleSource(TreesearchConfig(template=config))
    raise InvalidRequest(
        f"{config!r} is no Dockerfile, Compose file or config of treesearch's; "
        'name a template as ("treesearch", {"template": NAME})'
    )


def _bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data
