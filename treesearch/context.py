"""What every part of the service shares: the settings, the lineage, the Worker, and the queue for VMs."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

from storage.concurrency import BackgroundTasks, Interruptible, uncancellable
from treesearch.byte_limits import ByteLimits
from treesearch.errors import BudgetSpent, Busy, InvalidRequest, TreesearchError, unexpected
from treesearch.guest.client import GuestClient
from treesearch.lineage import Lineage
from treesearch.lineage.nodes import NodeHeader
from treesearch.models.network import Network
from treesearch.settings import Settings
from treesearch.vm_queue import Ticket, VmQueue
from treesearch.worker import Feature, Worker
from vmm.manifest import Manifest

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass
class Context:
    settings: Settings
    lineage: Lineage
    worker: Worker
    background: BackgroundTasks = field(default_factory=BackgroundTasks)
    detached: BackgroundTasks = field(default_factory=BackgroundTasks)
    """The work of requests that goes on if their callers hang up. A stopping server waits for it as for them."""
    users: Interruptible = field(default_factory=Interruptible)
    """By node, the blocks inside `use` and the starts of sandboxes. They end if the node goes."""
    prune_protected: Counter[str] = field(default_factory=Counter)
    """The nodes inside `protect`, such as one that a sandbox is about to start from. No prune touches them."""
    in_flight: Counter[str] = field(default_factory=Counter)
    """The nodes inside `use`. A byte budget passes them over, but a prune that names them does not."""
    _reserved: Counter[str] = field(default_factory=Counter)
    """For each tree, the children that are being made."""

    def __post_init__(self) -> None:
        self.bytes = ByteLimits(self.settings, self.lineage)
        self.queue = VmQueue(
            lambda: self.worker.vms.capacity, self.lineage.projects.max_vms, self.settings.queue_seconds
        )

    def ticket(self, tree: str, count: int = 1, for_sandbox: bool = False) -> Ticket:
        return Ticket(self.lineage.projects.name_of_tree(tree), tree, count, for_sandbox)

    @asynccontextmanager
    async def slots(self, *nodes: str, count: int = 1) -> AsyncIterator[Ticket]:
        """Room for `count` VMs at once, in the turn of the first node's tree. The nodes are in `use` while it waits."""
        ticket = self.ticket(self.lineage.nodes.header(nodes[0]).tree, count)
        async with AsyncExitStack() as held:
            with ExitStack() as waiting:
                for node in set(nodes):
                    waiting.enter_context(self.use(node))
                await held.enter_async_context(self.queue.holding(ticket))
            yield ticket

    def require_forks(self, node: str, count: int) -> None:
        most = self.settings.max_forks
        if not 1 <= count <= most:
            raise InvalidRequest(
                f"one call forks a node 1 to {most} ways, not {count}; use more calls or raise max_forks"
            )
        if self.is_queue_full(count):
            tree = self.lineage.nodes.header(node).tree
            self.require_share(self.lineage.projects.name_of_tree(tree), Counter({tree: count}))

    @property
    def _queue_room(self) -> int:
        return self.worker.vms.max_vms + self.settings.max_queue

    def is_queue_full(self, more: int) -> bool:
        return self.in_flight.total() + more > self._queue_room

    def require_share(self, project: str, forks_by_tree: Counter[str]) -> None:
        """A full queue still takes a tree's work up to its fair share, so whoever filled it shuts nobody else out."""
        if not (forks_by_tree and self.queue.is_within_share(project, forks_by_tree, self._queue_room)):
            raise Busy(f"over {self.settings.max_queue} forks would be waiting; send fewer at once, or raise max_queue")

    def require_networking(self, asked: Network | bool | None) -> None:
        if asked and not self.settings.network:
            raise InvalidRequest("this server has networking off; start it with TREESEARCH_NETWORK=true")

    def require_features(self, tree: str, features: list[Feature]) -> None:
        """That the tree's runtime has them."""
        if features:
            self.worker.vms.require_features(self.lineage.trees.get(tree).runtime, features)

    @contextmanager
    def protect(self, node: str) -> Iterator[Manifest]:
        with counting(self.prune_protected, node):
            yield self.lineage.nodes.manifest(node)

    @contextmanager
    def use(self, node: str) -> Iterator[Manifest]:
        """A prune of the node, or its tree's deletion, ends the block. Whatever fails then is reported as that."""
        with counting(self.in_flight, node), self.users.under(node):
            try:
                yield self.lineage.nodes.manifest(node)
            except TreesearchError:
                self.lineage.nodes.header(node).require_ready()
                raise

    @asynccontextmanager
    async def fork(
        self,
        node: str,
        template: bool = False,
        beside: GuestClient | None = None,
        frozen: bool = False,
        has_slot: bool = False,
    ) -> AsyncIterator[GuestClient]:
        """A throw-away VM in the node's state or, with `template`, in the one that its tree began with.

        It waits for a slot, unless its caller `has_slot`, as it must for one `beside` another.
        A `frozen` one is for reading files: it has no network, and its processes are stopped.
        """
        with self.use(node) as manifest:
            tree = self.lineage.nodes.header(node).tree
            manifest = self.lineage.templates.of_tree(tree).manifest if template else manifest
            network = None if frozen else self.lineage.trees.network(tree)
            slot = nullcontext() if has_slot or beside else self.queue.holding(self.ticket(tree))
            async with slot, self.open_vm(manifest, network, beside) as guest:
                if frozen:
                    await guest.scanner.freeze()
                yield guest

    @asynccontextmanager
    async def open_vm(
        self, manifest: Manifest, network: Network | None = None, beside: GuestClient | None = None
    ) -> AsyncIterator[GuestClient]:
        """The caller holds a slot for it."""
        async with self.closing_vm(await self.worker.vms.open(manifest, network, beside.vm if beside else None)) as vm:
            yield vm

    @asynccontextmanager
    async def closing_vm(self, vm: str) -> AsyncIterator[GuestClient]:
        try:
            yield GuestClient(self.worker.vms, vm)
        finally:
            await uncancellable(self.worker.vms.close(vm))

    @contextmanager
    def reserve_child(self, parent: NodeHeader) -> Iterator[None]:
        """Make sure that the tree can afford a child of `parent`, and count it while it is being made."""
        budget, spent = self.lineage.trees.allowance(parent.tree)
        spent = spent | {"nodes": spent["nodes"] + self._reserved[parent.tree], "depth": parent.depth}
        for name, limit in budget.items():
            if spent[name] >= limit:
                raise BudgetSpent(f"the tree's {name} budget of {limit:.15g} is spent; raise it to go on")
        self.bytes.require_quota(spent["project"])
        with counting(self._reserved, parent.tree):
            yield


async def outcome(work: Awaitable[T], what: str) -> T | TreesearchError:
    """Its result, or the error that its caller is to be told, also if that was a bug."""
    try:
        return await work
    except TreesearchError as error:
        return error
    except Exception as error:
        log.exception("%s failed", what)
        return unexpected(error)


@contextmanager
def counting(counter: Counter[str], key: str) -> Iterator[None]:
    counter[key] += 1
    try:
        yield
    finally:
        counter[key] -= 1
        if not counter[key]:
            del counter[key]
