"""expand: fork a node once per action, run each, and capture each result as a child."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from storage.concurrency import KeyedLock, gather_all, paced, uncancellable
from treesearch.context import Context, outcome
from treesearch.errors import Busy, Cancelled, Conflict, Damaged, NodeTerminal, NotFound, TreesearchError
from treesearch.guest.allowlist import require_allowed
from treesearch.guest.commands import require_started
from treesearch.lineage.nodes import NewNode, NodeHeader
from treesearch.lineage.projects import AccessScope
from treesearch.models.actions import Action, Noop, Observation
from treesearch.models.fields import EncodedJson
from treesearch.models.records import NodeRecord
from treesearch.models.requests import Batch
from treesearch.replication.barrier import UploadBarrier
from treesearch.service.commits import ChildCommits
from vmm.manifest import Manifest

Result = NodeRecord | TreesearchError


class Expander:
    def __init__(self, context: Context, barrier: UploadBarrier) -> None:
        self._barrier = barrier
        self._context, self._nodes, self._worker = context, context.lineage.nodes, context.worker
        self._key_locks, self._commits = KeyedLock(), ChildCommits(context.lineage)
        self.observers: list[Callable[[Result], None]] = []
        self._batches: dict[tuple[str, str], list[asyncio.Task[str | TreesearchError]]] = {}
        """By project and name."""

    async def expand(self, node: str, actions: list[Action]) -> list[Result]:
        """A cancellation ends the steps that have no key. The others run on, so that a retry finds them."""
        self._context.require_forks(node, len(actions))
        parent = self._nodes.header(node)
        if not any(action.key and self._nodes.by_key(parent.tree, action.key) for action in actions):
            _require_open(parent)

        def attempt(action: Action) -> Awaitable[Result]:
            work = self._attempt(node, action)
            return asyncio.shield(self._context.detached.start(work)) if action.key else work

        return await gather_all(*map(attempt, actions))

    @contextmanager
    def batch(self, project: str, batch: Batch) -> Iterator[AsyncIterator[tuple[int, Result]]]:
        """Each item's position and result, as they finish. Leaving the block cancels what is left."""
        if (project, batch.id) in self._batches:
            raise Conflict(f"batch {batch.id!r} is still running; cancel it or choose another id")
        if self._context.is_queue_full(len(batch.items)):
            trees = self._context.lineage.projects.trees_of_nodes(project, [item.node for item in batch.items])
            self._context.require_share(project, Counter(trees))
        # One parent's items go in waves, as its expands would.
        waves = {item.node: asyncio.Semaphore(self._context.settings.max_forks) for item in batch.items}
        finished: asyncio.Queue[asyncio.Task[str | TreesearchError]] = asyncio.Queue()

        async def attempt(node: str, action: Action) -> str | TreesearchError:
            """Keeps only the child's id, or a batch would hold all its output until it ends."""
            try:
                self._context.lineage.projects.require_node(AccessScope(project), node)
            except NotFound as error:
                return error
            async with waves[node]:
                result = await self._attempt(node, action)
            return result.id if isinstance(result, NodeRecord) else result

        async def results() -> AsyncIterator[tuple[int, Result]]:
            async for _ in paced(tasks):
                task = await finished.get()
                made = Cancelled("the batch was cancelled") if task.cancelled() else task.result()
                try:
                    result = self._nodes.get(made) if isinstance(made, str) else made
                except NotFound as error:
                    result = error
                yield tasks[task], result

        start = self._context.background.start
        tasks = {start(attempt(item.node, item.action)): at for at, item in enumerate(batch.items)}
        for task in tasks:
            task.add_done_callback(finished.put_nowait)
        name = batch.id or f"unnamed {id(tasks)}"
        self._batches[project, name] = list(tasks)
        try:
            yield results()
        finally:
            self.cancel(project, name)
            del self._batches[project, name]

    def cancel(self, project: str, batch: str) -> None:
        if (project, batch) not in self._batches:
            raise NotFound(f"no batch {batch!r} is running")
        for task in self._batches[project, batch]:
            if not task.cancelling():
                task.cancel()

    async def warm(self, node: str, count: int, up_to: int | None = None) -> None:
        """With `up_to`, it takes only slots that no other work wants, and stops once that many forks are ready."""

        async def warm(manifest: Manifest) -> None:
            queue, ticket = self._context.queue, self._context.ticket(tree := self._nodes.header(node).tree)
            has_network = self._context.lineage.trees.network(tree) is not None
            if up_to is None:
                async with queue.holding(ticket):
                    await self._worker.vms.warm(manifest, None, has_network)
            else:
                with suppress(Busy), queue.borrowing(ticket):
                    await self._worker.vms.warm(manifest, up_to, has_network)

        self._context.require_forks(node, count)
        with self._context.use(node) as manifest:
            await gather_all(*(warm(manifest) for _ in range(count)))

    async def _attempt(self, node: str, action: Action) -> Result:
        """Even a bug is a result, since its siblings' nodes must still be reported."""
        result = await outcome(self._find_or_step(node, action), f"expanding {node}")
        for observe in self.observers:
            observe(result)
        return result

    async def _find_or_step(self, node: str, action: Action) -> NodeRecord:
        parent = self._nodes.header(node)
        if (key := action.key) is None:
            return await self._step(parent, action)
        async with self._key_locks[parent.tree, key]:
            child = self._nodes.by_key(parent.tree, key, _is_encoded(action))
            if child and (child.parent, child.action) != (parent.id, action.payload()):
                raise Conflict(f"key {key!r} already names another action, which made node {child.id}; use a new key")
            await self._context.lineage.durable()
            return await (self._acknowledged(child, action) if child else self._step(parent, action))

    async def _step(self, parent: NodeHeader, action: Action) -> NodeRecord:
        with ExitStack() as reservation, self._context.use(parent.id) as manifest:
            _require_open(parent)
            require_allowed(action, self._context.lineage.templates.programs(parent.tree))
            reservation.enter_context(self._context.reserve_child(parent))
            new, pin = await self._perform(parent, manifest, action)
            committing = asyncio.ensure_future(self._commit(parent, action, new, pin, reservation))
            try:
                return await uncancellable(committing)
            except asyncio.CancelledError:  # Too late to cancel: the node exists, so its caller hears of it.
                return committing.result()

    async def _perform(self, parent: NodeHeader, manifest: Manifest, action: Action) -> tuple[NewNode, str | None]:
        """The child, and the pin on the layers that it added."""
        if isinstance(action, Noop):
            return NewNode(manifest, action=action.payload(), observation=Observation(), options=action), None
        trees = self._context.lineage.trees
        try:
            async with self._context.queue.holding(self._context.ticket(parent.tree)):
                network, allowance = trees.network(parent.tree), self._context.bytes.of_tree(parent.tree)
                made = await self._worker.vms.step(manifest, action, network, allowance, parent.tree)
        except Damaged:
            await self._barrier.wait(parent.id)  # It may be lost, and not yet known to be.
            raise
        new = NewNode(made.manifest, made.blobs, made.size, made.timings, action.payload(), made.observation, action)
        return new, made.pin

    async def _commit(
        self, parent: NodeHeader, action: Action, new: NewNode, pin: str | None, reservation: ExitStack
    ) -> NodeRecord:
        """The one commit point. The child's layers are durable already."""
        failed = False
        try:
            if parent.depth == 0:
                require_started(action, new.observation)
            child = await self._commits.add(parent, new, reservation.close)
        except Exception:
            failed = True
            raise
        finally:
            if pin:
                await self._worker.blobs.release(pin, abandon=failed)
        return await self._acknowledged(child, action, is_new=True)

    async def _acknowledged(self, child: NodeRecord, action: Action, is_new: bool = False) -> NodeRecord:
        if not (self._barrier.enabled and action.wait_for_upload):
            return child
        await self._barrier.wait(child.id, child.tree if is_new else None)
        child.uploaded = True
        return child


def _is_encoded(action: Action) -> bool:
    """Then so is its node's metadata, since an expand holds all its results at once."""
    return isinstance(action.metadata, EncodedJson)


def _require_open(parent: NodeHeader) -> None:
    parent.require_ready()
    if parent.terminal:
        raise NodeTerminal(f"node {parent.id} is terminal ({parent.terminal}); expand another, or clear `terminal`")
