"""A node, as a client holds it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from treesearch.errors import InvalidRequest, TreesearchError
from treesearch.local_files import Destination
from treesearch.models.actions import as_files
from treesearch.models.formatting import label
from treesearch.models.grading import Grade
from treesearch.models.records import Diff, NodeRecord, Pruned
from treesearch.models.templates import TemplateRecord
from treesearch.sdk.handle import ActionLike, Handle, as_action, given, id_of
from treesearch.sdk.operations import operation
from treesearch.sdk.transport import Transport, fitting, segment

if TYPE_CHECKING:
    from treesearch.sdk.sandbox import Sandbox


class Node(Handle, NodeRecord):
    """An immutable machine state. Its statistics are those of the last fetch: see `refresh`."""

    _route = "/v1/nodes"
    _regrading: bool = False
    """Its scorer's grades then leave the reward alone, since the regrade decides where the result goes."""

    def __repr_args__(self) -> Iterable[tuple[str, Any]]:
        """One line, for lists and logs. `model_dump` has everything."""
        shown = {"id": self.id, "depth": self.depth, "state": self.state, "action": label(self.action) or None}
        return given(**shown, exit_code=self.observation and self.observation.exit_code, reward=self.reward).items()

    @operation
    async def expand(
        self, /, actions: Iterable[ActionLike], *, return_errors: bool = False, **options: Any
    ) -> list["Node"]:
        """A child for each action, in order. `options`, such as `timeout`, apply to every action.

        If an item fails, its error is raised once all have finished, with every result in its `results`.
        With `return_errors` it stands in the list instead. Giving up on the call cancels the actions with no `key`.
        """
        if isinstance(actions, str | dict):
            raise InvalidRequest("expand takes a list of actions; put this one in a list")
        bodies, results = [as_action(action, **options) for action in actions], list[Any]()
        for part in [part for wave in await self._slices(len(bodies)) for part in fitting(bodies, wave)]:
            try:
                reply = await self._call("POST", "/expand", {"actions": bodies[part]})
                results += [result_of(self._transport, result) for result in reply["results"]]
            except TreesearchError as error:
                if not results:
                    raise
                results += [error] * len(bodies[part])  # The earlier requests' nodes must not be lost.
        failure = next((result for result in results if isinstance(result, TreesearchError)), None)
        if failure and not return_errors:
            failure.results = results
            raise failure
        return results

    @operation
    async def branch(self, count: int = 1, *, private: bool | None = None, key: str | None = None) -> list["Sandbox"]:
        """Live sandboxes that start from this node: all of them, or none. A retry under `key` gets the same ones."""
        from treesearch.sdk.sandbox import Sandbox, discard

        made: list[Sandbox] = []
        try:
            for part in await self._slices(count) if key is None else [slice(0, count)]:
                body = given(count=part.stop - part.start, private=private, key=key)
                reply = await self._call("POST", "/branch", body)
                made += [Sandbox._bind(self._transport, record) for record in reply["sandboxes"]]
        except BaseException:  # Ctrl-C and a cancelled task too: the caller would never hear of the earlier waves.
            await discard(made)
            raise
        return made

    @operation
    async def warm(self, count: int = 1, *, up_to: int | None = None) -> None:
        """Start forks now, while a model thinks, so that the next `count` steps from this node begin sooner.

        With `up_to`, it stops once that many forks are ready, hot ones included, and gives way to all other work.
        """
        await self._call("POST", "/warm", given(count=count, up_to=up_to))

    @operation
    async def prune(
        self,
        *,
        purge: bool = False,
        dry_run: bool = False,
        subtree: bool = True,
        only: "Iterable[Node | str] | None" = None,
    ) -> Pruned:
        """Free the snapshots of this node and, unless `subtree` is false, of all below it.

        If that would take any node that is not among `only`, it takes none, and raises `Conflict`.
        """
        body = given(purge=purge, dry_run=dry_run, subtree=subtree, only=None if only is None else [*map(id_of, only)])
        return Pruned(**await self._call("POST", "/prune", body))

    @operation
    async def read(self, path: str) -> bytes:
        """A file's bytes. It makes no node."""
        return await self._transport.read(f"/v1/nodes/{self.id}/files", path=path)

    @operation
    async def grade(
        self,
        run: str | Sequence[str],
        files: Mapping[str, str | bytes | Mapping[str, Any]] | None = None,
        *,
        session: Literal["shell", "python"] | None = None,
        mode: Literal["fork", "clean"] = "fork",
        paths: Sequence[str] | None = None,
        ports: Sequence[int] = (),
        base: "Node | str | None" = None,
        exclude: Sequence[str] | None = None,
        reward_file: str | Sequence[str] | None = None,
        name: str = "reward",
        combine: Literal["mean", "min"] | None = None,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        bashrc: bool = False,
        record: bool = True,
    ) -> Grade:
        """Write `files` and run a grader in a VM that is then thrown away.

        That VM is a fork of this node or, in clean mode, of `base` with only `paths` copied in from this node.
        There, each of `ports` on localhost leads to that port of a fork of this node.
        With `session`, `run` is input to that VM's session, which may have loaded a test runner already.
        The reward is what it writes to `reward_file`; without one, 1 if it exits with 0, and otherwise 0.
        If that file names several numbers and none is `name`, `combine` makes the reward. All are in `scores`.
        """
        record = record and not (self._regrading and name == "reward")
        body = given(run=run, files=files and as_files(files), reward_file=reward_file, name=name, record=record)
        body |= given(session=session, mode=mode, paths=paths, base=base and id_of(base), exclude=exclude)
        body |= given(timeout=timeout, cwd=cwd, env=env and dict(env), user=user)
        body |= given(ports=list(ports) or None, combine=combine, bashrc=bashrc or None)
        grade = Grade(**await self._call("POST", "/grade", body))
        if record:
            self.scores = self.scores | grade.scores
            self.reward = grade.reward if name == "reward" else self.reward
        return grade

    @operation
    async def diff(self, against: "Node | str | None" = None, paths: Sequence[str] | None = None) -> Diff:
        """How its files differ from those of `against`, by default its parent: under `paths`, or anywhere."""
        return Diff(**await self._call("GET", "/diff", against=against and id_of(against), path=paths))

    @operation
    async def as_template(self, name: str, *, programs: list[str] | None = None) -> TemplateRecord:
        """Make this state a template, from which new trees can start. Their actions may name only `programs`."""
        body = given(name=name, node=self.id, programs=programs)
        return TemplateRecord(**await self._transport.call("POST", "/v1/templates", body))

    @operation
    async def wait_uploaded(self, timeout: float = 300) -> Self:
        """Wait until the server's remote repository holds this node."""
        return self._load(await self._call("POST", "/upload", {"wait": timeout}))

    @operation
    async def save_image(self, to: Destination) -> int:
        """Write its disk as an overlaybd image: an OCI layout in a tar. Returns the bytes written."""
        return await self._transport.download(f"/v1/nodes/{self.id}/image", to)

    @operation
    async def refresh(self) -> Self:
        """Fetch its record again."""
        return self._load(await self._call("GET"))

    @operation
    async def children(self) -> list["Node"]:
        """Oldest first, pruned ones too."""
        return self._nodes(await self._call("GET", "/children"))

    @operation
    async def path(self) -> list["Node"]:
        """From the tree's origin down to this node."""
        return self._nodes(await self._call("GET", "/path"))

    @operation
    async def update(self, /, **changes: Any) -> Self:
        """Set its scores and marks. `scores` and `metadata` are merged, and None clears a field."""
        return self._load(await self._call("PATCH", "", changes))

    @operation
    async def lease(self, seconds: float = 300) -> str:
        """Count a pending visit here and above, until `backup` or `release` is given the lease or it expires."""
        return str((await self._call("POST", "/leases", {"seconds": seconds}))["id"])

    @operation
    async def release(self, lease: str) -> None:
        """End a lease without a visit."""
        await self._transport.call("DELETE", f"/v1/leases/{segment(lease)}")

    @operation
    async def backup(
        self,
        value: float,
        *,
        key: str | None = None,
        lease: str | None = None,
        discount: float = 1,
        path: Sequence["Node | str"] | None = None,
    ) -> Self:
        """Add a visit with `value` to this node and all above it. Under a key or a lease it counts once."""
        body = given(value=value, key=key, lease=lease, discount=discount, path=path and [*map(id_of, path)])
        return self._load(await self._call("POST", "/backup", body))

    @operation
    async def link_to(
        self, node: "Node | str | None" = None, *, key: str | None = None, paths: Sequence[str] | None = None
    ) -> Self:
        """Declare this the same state as `node`, or as the first node that declared this key or these files."""
        return self._load(await self._call("POST", "/link", given(to=node and id_of(node), key=key, paths=paths)))

    def _nodes(self, reply: dict[str, Any]) -> list["Node"]:
        return [Node._bind(self._transport, record) for record in reply["nodes"]]

    async def _slices(self, count: int) -> list[slice]:
        """One for each request. Always at least one, so that the server refuses a count that makes no sense."""
        if count <= 1:
            return [slice(0, count)]
        if (most := self._transport.max_forks) is None:
            most = self._transport.max_forks = (await self._transport.call("GET", "/v1/server"))["max_forks"]
        return [slice(at, min(at + most, count)) for at in range(0, count, most)]


def result_of(transport: Transport, result: dict[str, Any]) -> Node | TreesearchError:
    return Node._bind(transport, result["node"]) if "node" in result else TreesearchError.from_json(result["error"])
