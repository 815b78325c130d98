"""The two clients."""

import os
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from http import HTTPStatus
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, Self
from urllib.parse import urlencode

from treesearch.errors import Conflict, Forbidden, InvalidRequest, NotFound, TreesearchError, Unreachable
from treesearch.local_files import Destination, DockerIgnore, PathLike, open_file, read_chunks, read_text, tar_chunks
from treesearch.models.lifetime import Snapshot
from treesearch.models.projects import KeyRecord, ProjectRecord
from treesearch.models.records import CheckReport, HostRecord, NodeRecord, Pruned, TreeRecord
from treesearch.models.templates import TemplateRecord
from treesearch.models.usage import DiskUsage
from treesearch.samples.advantages import Advantage
from treesearch.samples.files import sample_writer
from treesearch.samples.groups import samples_by_group
from treesearch.samples.rows import SampleOptions
from treesearch.sdk import logins
from treesearch.sdk.connections import PooledAsyncClient, PooledClient
from treesearch.sdk.handle import given
from treesearch.sdk.node import Node
from treesearch.sdk.operations import operation, resolve
from treesearch.sdk.sandbox import Sandbox
from treesearch.sdk.transport import Transport, as_json, segment
from treesearch.sdk.tree import Tree

Log = Callable[[str], object]
_ARCHIVES = ".tar", ".tar.gz", ".tgz"


class _Operations:
    _transport: Transport

    @property
    def url(self) -> str:
        """The server's address."""
        return self._transport.url

    @property
    def api_key(self) -> str:
        """The key that it sends."""
        return self._transport.api_key

    @operation
    async def tree(
        self,
        name: str | None = None,
        template: str | None = None,
        *,
        runtime: str | None = None,
        budget: dict[str, float] | None = None,
        network: dict[str, list[str]] | bool | None = None,
        metadata: dict[str, Any] | None = None,
        on_log: Log | None = None,
    ) -> Tree:
        """Open the tree of that name, or make it from `template`, which is `base` unless given.

        `runtime` is `vm` or `gvisor`, and the server's default unless given. A template's first tree on gVisor waits
        while the template is prepared, and `on_log` gets the lines of that work.
        """
        body = given(name=name, template=template, runtime=runtime, budget=budget, network=network, metadata=metadata)
        if on_log:
            try:
                return Tree._bind(self._transport, await self._logged("/v1/trees/open", body, "tree", on_log))
            except InvalidRequest as error:
                if error.code != HTTPStatus.METHOD_NOT_ALLOWED:  # A server without runtimes lacks this route.
                    raise
        return Tree._bind(self._transport, await self._transport.call("POST", "/v1/trees", body))

    @operation
    async def get_tree(self, id_or_name: str) -> Tree:
        """Like `tree`, but raises `NotFound` in place of making one."""
        found = await self._list("trees", name=id_or_name)
        path = f"/v1/trees/{found[0]['id'] if found else segment(id_or_name)}"
        return Tree._bind(self._transport, await self._transport.call("GET", path))

    @operation
    async def trees(self, *, run: str | None = None, metadata: dict[str, Any] | None = None) -> list[TreeRecord]:
        """Their records, most recently active first. The server keeps those of that run, and with that metadata."""
        records = await self._list(
            "trees", run=run, metadata=as_json(metadata, ensure_ascii=False) if metadata else None
        )
        return [TreeRecord(**record) for record in records]

    @operation
    async def delete_run(self, name: str) -> Pruned:
        """Remove every tree of a run for good. If any of them has a sandbox, nothing is removed."""
        records = await self._list("trees", run=name)
        records += await self._list("trees", metadata=as_json({"not_started": name}))
        if not (trees := {record["id"] for record in records}):
            raise NotFound(f"there is no run {name!r}")
        if used := [box["id"] for box in await self._list("sandboxes") if box["tree"] in trees]:
            raise Conflict(f"run {name!r} has sandboxes; delete them first: {' '.join(used)}")
        deleted = []
        for tree in trees:
            with suppress(NotFound):  # Someone else was quicker.
                deleted.append(Pruned(**await self._transport.call("DELETE", f"/v1/trees/{tree}")))
        return Pruned(nodes=sum(each.nodes for each in deleted), bytes_freed=sum(each.bytes_freed for each in deleted))

    @operation
    async def node(self, id: str) -> Node:
        """Any node, by its id."""
        return Node._bind(self._transport, await self._transport.call("GET", f"/v1/nodes/{segment(id)}"))

    @operation
    async def node_ids(self, prefix: str) -> list[str]:
        """The first ten ids of nodes that start with `prefix`."""
        return list((await self._transport.call("GET", "/v1/nodes", prefix=prefix))["ids"])

    @operation
    async def start(self, /, source: str = "base", **options: Any) -> Sandbox:
        """A new sandbox, from a template, a snapshot or a node's id. With a template, `runtime` is as for `tree`."""
        record = await self._transport.call("POST", "/v1/sandboxes", {"source": source, **options})
        return Sandbox._bind(self._transport, record)

    @operation
    async def snapshots(self) -> list[Snapshot]:
        """Oldest first."""
        return [Snapshot(**record) for record in await self._list("snapshots")]

    @operation
    async def delete_snapshot(self, name: str) -> None:
        """Free the name, and let prunes take its node."""
        await self._transport.call("DELETE", f"/v1/snapshots/{segment(name)}")

    @operation
    async def sandbox(self, id: str) -> Sandbox:
        """Any sandbox, by its id. A paused one stays paused."""
        return Sandbox._bind(self._transport, await self._transport.call("GET", f"/v1/sandboxes/{segment(id)}"))

    @operation
    async def sandboxes(self) -> list[Sandbox]:
        """Running and paused, oldest first."""
        return [Sandbox._bind(self._transport, record) for record in await self._list("sandboxes")]

    @operation
    async def load_tree(self, file: PathLike | IO[bytes], name: str | None = None) -> Tree:
        """Add a tree that `Tree.save` wrote, under its own name unless another is given."""
        upload = await self._upload(file)
        record = await self._transport.call("POST", "/v1/trees/load", given(upload=upload, name=name))
        return Tree._bind(self._transport, record)

    @operation
    async def samples(
        self,
        trees: Tree | TreeRecord | str | Iterable[Tree | TreeRecord | str],
        *,
        advantage: str | Advantage = "grpo",
        shared_prefix: Literal["once", "each"] = "once",
        gamma: float = 1,
        score: str | None = None,
    ) -> list[dict[str, Any]]:
        """A row to train on for each trajectory of the trees: its tokens, mask, log-probabilities and advantages.

        `advantage` is `grpo`, `tree_grpo`, `treerl`, `bpo`, `gigpo` or a function. A step that trajectories share is
        unmasked in one of them, or in `each`. `gamma` is GiGPO's discount, and `score` stands in for the reward.
        """
        options = SampleOptions(advantage, shared_prefix, gamma, score)
        return [row async for rows in self._samples(trees, options) for row in rows]

    @operation
    async def export_samples(
        self,
        trees: Tree | TreeRecord | str | Iterable[Tree | TreeRecord | str],
        to: Destination,
        *,
        format: Literal["jsonl", "parquet"] | None = None,
        advantage: str | Advantage = "grpo",
        shared_prefix: Literal["once", "each"] = "once",
        gamma: float = 1,
        score: str | None = None,
    ) -> int:
        """Write what `samples` gives, and return the number of rows. Without `format`, the file's ending decides."""
        options, written = SampleOptions(advantage, shared_prefix, gamma, score), 0
        with sample_writer(to, format) as write:
            async for rows in self._samples(trees, options):
                write(rows)
                written += len(rows)
        return written

    @operation
    async def templates(self) -> list[TemplateRecord]:
        """By name."""
        return [TemplateRecord(**each) for each in await self._list("templates")]

    @operation
    async def pull(
        self, /, image: PathLike, name: str, *, tag: str | None = None, on_log: Log | None = None, **options: Any
    ) -> TemplateRecord:
        """Make a template of an image: a reference, or the path of an OCI layout or a `docker save` archive.

        `tag` chooses among the images of an archive.
        """
        path = Path(image).expanduser()
        on_disk = any(map(os.path.isfile, (path, path / "index.json")))
        if isinstance(image, str) and not (on_disk or image.startswith(("/", ".", "~")) or image.endswith(_ARCHIVES)):
            if tag:
                raise InvalidRequest("`tag` is for archives; write a registry's tag in the reference, as NAME:TAG")
            return await self._make_template("pull", on_log, name=name, image=image, **options)
        if path.is_dir() and not any((path / index).is_file() for index in ("index.json", "manifest.json")):
            raise InvalidRequest(f"{path} has no index.json, so it is not an OCI layout; `build` takes a Dockerfile")
        upload = await (self._transport.upload(tar_chunks(path)) if path.is_dir() else self._upload(path))
        return await self._make_template("pull", on_log, name=name, upload=upload, image=tag, **options)

    @operation
    async def build(
        self,
        /,
        context: PathLike,
        name: str,
        *,
        dockerfile: PathLike | None = None,
        build_args: dict[str, str] | None = None,
        target: str | None = None,
        on_log: Log | None = None,
        **options: Any,
    ) -> TemplateRecord:
        """Make a template from a folder and a Dockerfile, which is the one in that folder unless given."""
        if not (folder := Path(context).expanduser()).is_dir():
            raise NotFound(f"there is no folder {folder}; a build's context is the folder that COPY reads from")
        usual = [folder / each for each in ("Dockerfile", "dockerfile", "Containerfile")]
        path = Path(dockerfile) if dockerfile else next(filter(Path.exists, usual), usual[0])
        options |= {"dockerfile": read_text(path), "build_args": build_args, "target": target}
        upload = await self._transport.upload(tar_chunks(folder, DockerIgnore.of_build(folder, path)))
        return await self._make_template("build", on_log, name=name, context=upload, **options)

    @operation
    async def delete_template(self, name: str) -> None:
        """Trees that began with it go on."""
        await self._transport.call("DELETE", f"/v1/templates/{segment(name)}")

    @operation
    async def prune_build_cache(self) -> int:
        """Forget cached steps, layers and unused forms, and return the bytes freed. Every template stays."""
        return int((await self._transport.call("POST", "/v1/templates/prune"))["bytes_freed"])

    @operation
    async def server(self) -> dict[str, Any]:
        """The server's version, monitor, limits and load."""
        return dict(await self._transport.call("GET", "/v1/server"))

    @operation
    async def hosts(self) -> list[HostRecord]:
        """Each host's load, cache and health. A server that is no cluster lists itself."""
        return [HostRecord(**record) for record in await self._list("hosts")]

    @operation
    async def drain(self, host: str) -> HostRecord:
        """Start moving all work off the host of that id or name. It is `draining`, and later `drained`."""
        return HostRecord(**await self._transport.call("PATCH", f"/v1/hosts/{segment(host)}", {"draining": True}))

    @operation
    async def undrain(self, host: str) -> HostRecord:
        """Let a host take work again."""
        return HostRecord(**await self._transport.call("PATCH", f"/v1/hosts/{segment(host)}", {"draining": False}))

    @operation
    async def check(self) -> CheckReport:
        """Hash everything that any node needs."""
        return CheckReport(**await self._transport.call("POST", "/v1/check"))

    @operation
    async def gc(self) -> int:
        """Free every blob that nothing needs, and return the bytes. A prune needs no such help.

        It also frees idle memory images, which are not counted.
        """
        return int((await self._transport.call("POST", "/v1/gc"))["bytes_freed"])

    @operation
    async def disk_usage(self) -> DiskUsage:
        """What is stored, and for the server's own key, where its disk went."""
        return DiskUsage(**await self._transport.call("GET", "/v1/usage"))

    @operation
    async def browser_url(self, *, read_only: bool = False, run: str | None = None) -> str:
        """A link to the list of trees in the lineage browser. With `run`, it opens that run and nothing else."""
        reply = await self._transport.call("POST", "/v1/tokens", given(kind="link", read_only=read_only, run=run))
        return f"{self.url}/#{urlencode(given(run=run, token=reply['token']))}"

    @operation
    async def projects(self) -> list[ProjectRecord]:
        """By name. Any key but the server's own sees only its own project."""
        return [ProjectRecord(**record) for record in await self._list("projects")]

    @operation
    async def create_project(
        self, name: str, *, max_vms: int | None = None, max_bytes: int | None = None
    ) -> ProjectRecord:
        """This and the other calls that name a project need the server's own key."""
        body = {"name": name, "max_vms": max_vms, "max_bytes": max_bytes}
        return ProjectRecord(**await self._transport.call("POST", "/v1/projects", body))

    @operation
    async def update_project(self, name: str, /, **quotas: int | None) -> ProjectRecord:
        """Change `max_vms` or `max_bytes`. None lifts a quota."""
        return ProjectRecord(**await self._transport.call("PATCH", f"/v1/projects/{segment(name)}", quotas))

    @operation
    async def delete_project(self, name: str, *, force: bool = False) -> None:
        """Its keys end. With `force` all that it holds goes too, and otherwise it must hold nothing."""
        await self._transport.call("DELETE", f"/v1/projects/{segment(name)}", force=force)

    @operation
    async def create_key(self, project: str, *, read_only: bool = False, label: str | None = None) -> KeyRecord:
        """A new key to the project. Only this record has the `key` itself."""
        body = {"read_only": read_only, "label": label}
        return KeyRecord(**await self._transport.call("POST", f"/v1/projects/{segment(project)}/keys", body))

    @operation
    async def project_keys(self, project: str) -> list[KeyRecord]:
        """Oldest first."""
        reply = await self._transport.call("GET", f"/v1/projects/{segment(project)}/keys")
        return [KeyRecord(**record) for record in reply["keys"]]

    @operation
    async def revoke_key(self, project: str, id: str) -> None:
        """End the key of that id at once, and with it the links and sign-ins that it made."""
        await self._transport.call("DELETE", f"/v1/projects/{segment(project)}/keys/{segment(id)}")

    @operation
    async def close(self) -> None:
        """Close its connections, as the end of a `with` block does. Sandboxes live on."""
        await self._transport.close()

    async def _list(self, kind: str, **query: Any) -> Any:
        return (await self._transport.call("GET", f"/v1/{kind}", **query))[kind]

    async def _samples(self, trees: Any, options: SampleOptions) -> AsyncGenerator[list[dict[str, Any]]]:
        given_trees = [trees] if isinstance(trees, TreeRecord | str) else trees
        records = [await resolve(self.get_tree(each)) if isinstance(each, str) else each for each in given_trees]
        async for rows in samples_by_group(records, self._all_nodes, options):
            yield rows

    async def _all_nodes(self, tree: str) -> list[NodeRecord]:
        """At one moment, unlike the pages of `Tree.nodes`."""
        return [NodeRecord(**row) async for row in self._transport.lines("GET", f"/v1/trees/{tree}/export")]

    async def _upload(self, file: PathLike | IO[bytes]) -> str:
        if not isinstance(file, str | os.PathLike):
            return await self._transport.upload(read_chunks(file))
        with open_file(Path(file).expanduser()) as source:
            return await self._transport.upload(read_chunks(source))

    async def _make_template(self, verb: str, on_log: Log | None, /, **body: Any) -> TemplateRecord:
        warnings: list[str] = []
        if body.get("saved_logins") is None:
            body["saved_logins"], warnings = await logins.to_send(self._transport, body)
        body["saved_logins"] = body["saved_logins"] or None
        if on_log:
            for warning in warnings:
                on_log(warning)
        record = await self._logged(f"/v1/templates/{verb}", given(**body), "template", on_log, warnings)
        return TemplateRecord(**record)

    async def _logged(self, path: str, body: Any, result: str, on_log: Log | None, warnings: Sequence[str] = ()) -> Any:
        """The `result` of a route that sends its log first. The `warnings` may explain a refusal."""
        async with aclosing(self._transport.lines("POST", path, body)) as lines:
            async for line in lines:
                if result in line:
                    return line[result]
                if "error" in line:
                    if line["error"]["type"] == Forbidden.type:
                        line["error"]["message"] = ". ".join([line["error"]["message"], *warnings])
                    raise TreesearchError.from_json(line["error"])
                if "log" in line and on_log:
                    on_log(line["log"])
        raise Unreachable(f"the server hung up before the {result} was ready; try again, and finished steps are kept")


class Client(_Operations):
    """A connection to a server. Defaults come from `TREESEARCH_URL` and `TREESEARCH_API_KEY`. Threads may share one."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        self._transport = Transport(url, api_key, PooledClient)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


if TYPE_CHECKING:
    from treesearch.sdk.async_types import AsyncOperations
else:
    AsyncOperations = _Operations


class AsyncClient(AsyncOperations):
    """Like `Client`, but every operation, on it and on its trees, nodes and sandboxes, is awaited."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        self._transport = Transport(url, api_key, PooledAsyncClient)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
