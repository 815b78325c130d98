"""Harbor's trials in sandboxes: `harbor run --env treesearch.adapters.harbor:TreesearchEnvironment`."""

import asyncio
import shlex
import tarfile
import uuid
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any

from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError, transfer_tar_filter
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities

from treesearch import AsyncClient, AsyncTree, InvalidRequest, TreesearchError
from treesearch.local_files import open_file, read_chunks, tar_chunks
from treesearch.tasks.config import EnvironmentTable, variables
from treesearch.tasks.environment import MAX_TIMEOUT, TaskEnvironment

_BASH_IF_ANY = 'command -v bash >/dev/null && exec bash -c "$0"; exec /bin/sh -c "$0"'


class TreesearchEnvironment(BaseEnvironment):  # type: ignore[misc]
    """With `--ek offline=true`, a task that asks for a network runs without one.

    `--ek runtime=gvisor` takes the place of the server's default runtime.
    """

    sandbox: Any = None
    """The trial's sandbox, of an `AsyncClient`. An agent may checkpoint it, branch and roll back."""

    def __init__(self, *arguments: Any, offline: bool = False, runtime: str | None = None, **options: Any) -> None:
        self._offline, self._runtime = offline, runtime
        super().__init__(*arguments, **options)
        self._client: AsyncClient | None = None
        self._tree: AsyncTree | None = None

    @staticmethod
    def type() -> str:
        return "treesearch"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        kinds = "hostnames", "wildcard_hostnames", "ipv4_addresses", "ipv4_cidrs"
        allowed = {f"network_allowlist_{kind}": True for kind in kinds}
        return EnvironmentCapabilities(disable_internet=True, network_allowlist=True, **allowed)

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    def _validate_definition(self) -> None:
        if problems := self._task_environment().unsupported:
            raise ValueError(f"{self.environment_dir} is not supported: {'; '.join(problems)}")
        image = self.task_env_config.docker_image
        definition.require_agent_environment_definition(self.environment_dir, docker_image=image)

    async def start(self, force_build: bool) -> None:
        self._client = client = AsyncClient()
        template = await self._build(client, force_build)
        network, metadata = self._network(), {"trial": self.session_id}
        try:
            self._tree = await client.tree(None, template, runtime=self._runtime, network=network, metadata=metadata)
        except InvalidRequest as error:
            raise InvalidRequest(f"{error}. To run the task with no network, add `--ek offline=true`") from error
        [self.sandbox] = await self._tree.root.branch()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        """Unless it is deleted, the trial's last state stays as a node, which can be expanded."""
        client, tree, sandbox = self._client, self._tree, self.sandbox
        self._client = self._tree = self.sandbox = None
        if client:
            async with client:
                if sandbox:
                    async with sandbox:
                        if not delete:
                            self.logger.info("The trial ended at node %s", (await sandbox.checkpoint()).id)
                if tree and delete:
                    await tree.delete()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        seen = await self.sandbox.run(
            ["/bin/sh", "-c", _BASH_IF_ANY, command],
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env),
            user=None if user is None else str(user),
            timeout=min(timeout_sec or MAX_TIMEOUT, MAX_TIMEOUT),
        )
        if seen.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")  # As Harbor's Docker back end does.
        return ExecResult(stdout=seen.stdout, stderr=seen.stderr, return_code=seen.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with open_file(source := Path(source_path)) as file:
            staged = await self._stage(read_chunks(file))
        mode, folder = f"{source.stat().st_mode & 0o7777:o}", str(PurePosixPath(target_path).parent)
        await self._as_root("mkdir -p {0} && chmod {1} {2} && mv {2} {3}", folder, mode, staged, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        staged = await self._stage(tar_chunks(Path(source_dir)))
        await self._as_root("mkdir -p {0} && tar -xf {1} -C {0} && rm {1}", target_dir, staged)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        data, target = await self._output_of("cat < {}", source_path), Path(target_path)
        target.parent.mkdir(parents=True, exist_ok=True)
        await asyncio.to_thread(target.write_bytes, data)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        # GNU tar exits with 1 if a file changes as it is read, which a live log does.
        data = await self._output_of("cd {} && {{ tar -cf - . || [ $? = 1 ]; }}", source_dir)
        Path(target_dir).mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=BytesIO(data), mode="r:") as archive:
            await asyncio.to_thread(archive.extractall, target_dir, filter=transfer_tar_filter)

    async def _build(self, client: AsyncClient, afresh: bool) -> str:
        try:
            with self._task_environment(afresh).build_arguments(await client.templates()) as arguments:
                return (await client.build(**arguments, no_cache=afresh, on_log=self.logger.debug)).name
        except InvalidRequest as error:
            raise SandboxBuildFailedError(str(error)) from error

    def _task_environment(self, afresh: bool = False) -> TaskEnvironment:
        """As `Task` reads it, but with the sizes that Harbor's options chose. Harbor names each command's user."""
        sizes = {"cpus": self._effective_cpus, "memory_mb": self._effective_memory_mb}
        table = EnvironmentTable.model_validate(self.task_env_config.model_dump(mode="json") | sizes)
        if variables(table.env) != self._startup_env():
            table.healthcheck = None  # It may need the host's variables, which no template holds. Harbor runs it too.
        network, upload = False if self._offline else None, self._enable_environment_dir_upload
        return TaskEnvironment(self.environment_dir, table, network, prefer_dockerfile=afresh, may_upload=upload)

    def _network(self) -> dict[str, list[str]] | bool:
        if self._offline or self._network_disabled:
            return False
        return self._network_is_public or {"allow": self.network_policy.allowed_hosts, "deny": ["0.0.0.0/0"]}

    async def _stage(self, chunks: Iterator[bytes]) -> str:
        """Put bytes in a new file."""
        path = _temporary()
        await self.sandbox._call("PUT", "/files", chunks, path=path, user="root")
        return path

    async def _output_of(self, line: str, argument: str) -> bytes:
        """All that a command of root's prints, however long."""
        path = _temporary()
        try:
            await self._as_root(f"({line}) > {path}", argument)
            return bytes(await self.sandbox.read(path))
        finally:
            await self._as_root("rm -f {}", path)

    async def _as_root(self, line: str, *arguments: str) -> None:
        seen = await self.sandbox.run(line.format(*map(shlex.quote, arguments)), user="root", timeout=MAX_TIMEOUT)
        if seen.exit_code:
            raise TreesearchError(f"a file transfer failed in the sandbox: {seen.stderr.strip()}")


def _temporary() -> str:
    return f"/tmp/harbor-{uuid.uuid4().hex}"
