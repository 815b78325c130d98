"""Copying trees to the repository, in the background: claim the blobs, upload them, then append to the tree's log."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from storage.concurrency import BackgroundTasks, KeyedLock
from treesearch.context import Context
from treesearch.errors import Busy, Damaged, TreesearchError, Unreachable
from treesearch.lineage import Lineage
from treesearch.lineage.bulk import BATCH, batches
from treesearch.lineage.changes import Changes, Position
from treesearch.lineage.nodes import read_manifest
from treesearch.lineage.replication import ReplicationRow
from treesearch.models.records import NodeRecord
from treesearch.replication.repository_client import RepositoryClient
from treesearch.replication.summaries import Summaries
from treesearch.worker.error_mapping import RepositoryReadOnly, RepositoryRefused

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.5
_RETRY_SECONDS = 5
_SHUTDOWN_SECONDS = 30
_RENEW_SECONDS = 86400
_RENEW_RETRY_SECONDS = 600
_MAX_CLAIMS = 1000
"""Before they are merged into one. A server with many blobs waits longer, so the cost per claim stays flat."""
_TREES_AT_ONCE = 64
_WHOLE_EVERY = 200
"""Entries between those that hold the whole tree. A large tree waits longer, so the cost per entry stays flat."""


class Replicator:
    """Each tree is saved by tasks of its own, so one that is slow or fails holds up no other."""

    def __init__(self, context: Context, repository: RepositoryClient, deletion_lock: asyncio.Lock) -> None:
        self._context, self._lineage = context, context.lineage
        self._repository, self._deletion_lock, self._state = repository, deletion_lock, context.lineage.replication
        self._blobs, self._claims = context.worker.blobs, repository.claim_writer
        self._summaries, self._in_cluster = Summaries(context.lineage, repository), bool(context.settings.ray)
        self._loops, self._stopped, self._waits = BackgroundTasks(), False, set[asyncio.Timeout]()
        self._saving, self._turns = KeyedLock(), asyncio.Semaphore(_TREES_AT_ONCE)
        self._attempts: dict[str, asyncio.Task[TreesearchError | None]] = {}
        """By tree, the one that has yet to begin."""
        self._failures: dict[str, TreesearchError] = {}
        self._retry_at: dict[str, float] = {}
        self._renew_at, self._most_claims = 0.0, _MAX_CLAIMS
        self._collecting = asyncio.Lock()
        """Held by a collection or a renewal of the claims, which would remove its sweep. Uploads go on meanwhile."""

    @property
    def is_failing(self) -> bool:
        return bool(self._failures) or self._loops.is_failing

    @property
    def is_cut_off(self) -> bool:
        return self._repository.is_cut_off

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A wrong setting stops the start, and an outage only a cluster's. The next start uploads what is left."""
        connected = False
        try:
            await self._repository.connect()
            connected = True
            await self._repository.require_writes()
        except RepositoryReadOnly as error:
            if self._in_cluster:
                raise RepositoryReadOnly(f"a cluster must upload every step, and {error}") from error
            log.warning("Trees stay on this server alone: %s", error)
        except Unreachable as error:
            # Credentials that can only read may start. A cluster must tell its hosts which repository it has.
            if not connected and (isinstance(error, RepositoryRefused) or self._in_cluster):
                raise
            log.warning("Uploads will wait: %s", error)
        self._stopped = False
        for loop in (self._keep_saving, self._keep_summarizing, self._keep_renewing, self._repository.watch):
            self._loops.supervise(loop, _RETRY_SECONDS)
        try:
            yield
            with suppress(TimeoutError, Unreachable):
                async with asyncio.timeout(_SHUTDOWN_SECONDS):
                    await self._repository.unless_silent(lambda: self._save_all(but=self._failures))
        finally:
            await self._loops.drain(cancel=True)
            self._stopped = True
            for patience in self._waits:
                if not patience.expired():
                    patience.reschedule(0)

    async def wait(self, node: str, seconds: float) -> NodeRecord:
        await self.wait_for_entry(node, self._lineage.nodes.header(node).tree, seconds)
        return self._lineage.nodes.get(node)

    async def wait_for_entry(self, node: str, tree: str, seconds: float) -> None:
        """Until the repository has the node, and its tree as it is now."""
        if self._state.is_current(tree):
            return
        try:
            async with asyncio.timeout(0 if self._stopped else seconds) as patience:
                self._waits.add(patience)
                try:
                    while failure := await asyncio.shield(self._attempt(tree)):
                        if isinstance(failure, Damaged | RepositoryReadOnly):
                            break
                        await asyncio.sleep(self._retry_at.get(tree, 0) - time.monotonic())
                finally:
                    self._waits.remove(patience)
        except TimeoutError:
            silence = Unreachable("the repository does not answer") if self._repository.is_silent else None
            if not (failure := self._failures.get(tree, silence)):
                raise Busy(f"node {node} is still uploading after {seconds:g} s; wait again") from None
        if failure:
            raise type(failure)(f"node {node} is not uploaded yet: {failure}")

    async def collect(self) -> int:
        async def collect() -> int:
            await self._save_all()
            async with self._collecting:
                try:
                    await self._repository.require_writes()
                except RepositoryReadOnly:
                    return 0
                await self._renew()
                return await self._repository.call(self._repository.claims.collect, self._repository.in_trees)

        async def outlasting() -> int:  # The lock must be held for as long as blobs may be deleted.
            return await asyncio.shield(self._context.background.start(collect(), awaited=True))

        return await self._repository.unless_silent(outlasting)

    async def replenish(self) -> None:
        """Upload again whatever the repository has lost and this host still has."""

        async def replenish() -> None:
            await self._repository.connect()
            if needed := await self._needed_by(lambda lineage: lineage.replication.nodes()):
                await self._blobs.upload(needed)

        with suppress(RepositoryReadOnly, Damaged):  # A map that cannot be read is reported by the check itself.
            await self._repository.unless_silent(replenish)

    async def _keep_saving(self) -> None:
        while True:
            behind = self._state.behind()
            for tree in self._failures.keys() - set(behind):
                del self._failures[tree], self._retry_at[tree]
            for tree in behind:
                if not self._saving[tree].locked() and self._retry_at.get(tree, 0) <= time.monotonic():
                    self._attempt(tree)
            await asyncio.sleep(_BATCH_SECONDS)

    async def _keep_summarizing(self) -> None:
        while self._in_cluster:
            await asyncio.sleep(_BATCH_SECONDS)
            await self._summaries.refresh()

    async def _keep_renewing(self) -> None:
        while True:
            async with self._collecting:
                if self._claims.written > self._most_claims or time.monotonic() > self._renew_at:
                    with suppress(TreesearchError):
                        await self._renew()
            await asyncio.sleep(_BATCH_SECONDS)

    async def _save_all(self, but: Iterable[str] = ()) -> None:
        """Try each tree once."""
        if trees := {*self._state.behind()}.difference(but):
            await asyncio.wait([*map(self._attempt, trees)])
        await self._summaries.refresh()

    def _attempt(self, tree: str) -> asyncio.Task[TreesearchError | None]:
        """One that will find the tree as it is now. One under way may have read it before its latest change."""
        if tree not in self._attempts:
            self._attempts[tree] = self._context.background.start(self._try(tree))
        return self._attempts[tree]

    async def _try(self, tree: str) -> TreesearchError | None:
        async with self._saving[tree], self._turns:
            del self._attempts[tree]
            try:
                if self._state.is_behind(tree):
                    if not (self._in_cluster and self._repository.is_connected):  # See `_prepare`.
                        await self._repository.require_writes()
                    await self._save(tree)
            except Exception as error:
                if str(self._failures.get(tree)) != str(error):
                    log.warning("Tree %s is not uploaded yet: %s", tree, error)
                self._failures[tree] = error if isinstance(error, TreesearchError) else TreesearchError(str(error))
                self._retry_at[tree] = time.monotonic() + _RETRY_SECONDS
                return self._failures[tree]
        self._failures.pop(tree, None)
        self._retry_at.pop(tree, None)
        return None

    async def _save(self, tree: str) -> None:
        name, _ = self._state.name_and_size(tree)
        if name and not self._state.find(tree):
            async with self._lineage.writing():
                self._state.begin(tree, tree, self._lineage.projects.name_of_tree(tree), name)
        while saved := self._state.find(tree):
            if self._state.is_deleted(tree):
                await self._delete(saved)
                continue
            try:
                entry = await self._prepare(saved)
            except TreesearchError:
                if self._state.is_deleted(tree):  # Its rows or its blobs went while they were read.
                    continue
                raise
            await self._lineage.durable()  # Or a power cut could leave the log ahead of the database.
            if await self._append(saved, entry):
                return await self._finish(saved, entry)
            await self._recover(saved)

    async def _prepare(self, saved: ReplicationRow) -> Changes:
        """The next entry, with all its blobs in the repository."""
        _, nodes = self._state.name_and_size(saved.tree)
        whole = not saved.entries or saved.entries - saved.whole_entry >= max(_WHOLE_EVERY, nodes // 10)
        after = None if whole else saved.saved_cursor
        long = whole or self._state.has_many_changes(saved)
        entry = await self._lineage.read(lambda lineage: lineage.replication.read(saved.tree, after), long)
        assert entry.tree
        entry.tree |= {"id": saved.log, "name": saved.log_name}
        if entry.template:
            needed = await self._blobs.needed([read_manifest(entry.template["manifest"])])
            entry.blobs[entry.template["id"]] = sorted(needed)
        # An earlier entry names the blobs of the older nodes, so the repository has them.
        long = len(entry.nodes) > BATCH
        newer = await self._lineage.read(lambda lineage: lineage.replication.newer_nodes(saved), long)
        digests = {each for node in newer for each in entry.blobs.get(node, ())} if saved.entries else entry.digests()
        unsent = digests - self._claims.uploaded_ahead
        # A cluster's step has only its entry left to write, and the entry before that shows this to be the repository.
        if self._in_cluster and (whole or unsent or not digests):
            await self._repository.connect()
        self._claims.uploaded_ahead -= digests
        if not digests:  # Every entry follows a claim, by which a copy of this data directory sees that it is behind.
            await self._claims.add(set())
        lost = await self._blobs.upload(unsent) if unsent else set()
        if lost and self._in_cluster and await self._mark_lost(saved.tree, lost):
            return await self._prepare(saved)
        # Mostly a blob is gone because its node was pruned meanwhile. Otherwise see whether it matters.
        if lost and self._lineage.blobs.owners(lost):
            needed = await self._needed_by(lambda lineage: lineage.nodes.ids(saved.tree))
            if lost := lost & needed:
                raise Damaged(f"layer sha256:{min(lost)} is missing or damaged; prune what `treesearch check` lists")
        for node in await self._lineage.read(lambda now: entry.ready() - now.nodes.ready_among(entry.nodes), long):
            entry.nodes[node]["state"] = "pruned"
        return entry

    async def _mark_lost(self, tree: str, lost: set[str]) -> bool:
        """In a cluster, blobs that no one has went down with their host. Say so on the nodes that need them."""

        def subtrees(nodes: set[str]) -> set[str]:
            return set[str]().union(*map(self._lineage.graph.subtree, nodes))

        async def needs_lost(node: str) -> bool:
            with suppress(Damaged):  # Its maps may be among them.
                return bool(lost & await self._needed_by(lambda _: [node], long=False))
            return True

        below, hit = subtrees(self._lineage.blobs.owners(lost)), set()
        for node in self._lineage.nodes.ready_among(below):
            if self._lineage.nodes.header(node).tree == tree and await needs_lost(node):
                hit.add(node)
        async with self._lineage.writing():
            if hit := self._lineage.nodes.ready_among(hit | subtrees(hit) - below):  # Children may have come meanwhile.
                self._lineage.nodes.drop_snapshots(tree, hit, lost=True)
                log.warning("%d nodes of tree %s were lost with their host before they were uploaded", len(hit), tree)
        return bool(hit)

    async def _needed_by(self, nodes: Callable[[Lineage], Iterable[str]], long: bool = True) -> set[str]:
        """A prune could remove a map under the walk, so it waits, but only for one batch."""
        needed, table = set[str](), self._lineage.nodes
        for batch in batches(await self._lineage.read(nodes, long)):
            async with self._deletion_lock:
                needed |= await self._blobs.needed([*table.manifests(table.ready_among(batch)).values()])
        return needed

    async def _append(self, saved: ReplicationRow, entry: Changes) -> bool:
        logs, number = self._repository.logs, saved.entries
        return await self._repository.call(lambda: logs.append(saved.log, number, entry.dump()))

    async def _finish(self, saved: ReplicationRow, entry: Changes) -> None:
        if self._in_cluster and not entry.template:  # Replies wait for this.
            self._summaries.outdated.add(saved.tree)
            with self._lineage.transaction():  # If a power cut undoes it, `_recover` finds the entry.
                return self._state.advance(saved.tree, saved.entries, False, entry.position)
        await self._summaries.write(saved)
        async with self._lineage.writing():
            self._state.advance(saved.tree, saved.entries, bool(entry.template), entry.position)
        if entry.template and saved.entries:
            await self._repository.call(self._repository.logs.trim, saved.log, saved.entries)

    async def _recover(self, saved: ReplicationRow) -> None:
        """The entry's number was taken: by an attempt of ours whose reply was lost, or by another server."""
        await self._repository.connect()
        found = await self._repository.call(self._repository.entry, saved.log, saved.entries)
        alive = bool(await self._repository.call(self._repository.history, saved.log))
        if found and found.position.server == self._state.server and alive:
            return await self._finish(saved, found)
        async with self._lineage.writing():
            if self._state.is_deleted(saved.tree):
                self._state.end(saved.tree)
            else:
                self._state.begin_new_log(saved, rename=alive)
                log.warning("Another server changed tree %r. This copy goes on as a tree apart", saved.log_name)

    async def _delete(self, saved: ReplicationRow) -> None:
        """Unless another server has written to the log: its work stays."""
        ended = await self._append(saved, Changes(tree=None, position=Position(server=self._state.server)))
        if ended or not await self._repository.call(self._repository.history, saved.log):
            await self._summaries.delete(saved)
            await self._repository.call(self._repository.logs.trim, saved.log, saved.entries + 1)
        await self._recover(saved)

    async def _renew(self) -> None:
        """The caller holds `_collecting`. Uploads and openings go on meanwhile, and the claims that they make stay."""
        self._claims.written, self._renew_at = 0, time.monotonic() + _RENEW_RETRY_SECONDS
        await self._repository.connect()
        before = await self._repository.call(self._repository.claims.next_key)
        # Those under way rely on earlier claims, until the lineage or a log names their blobs.
        await self._repository.opening.wait_for_holders()
        await self._saving.wait_for_holders()
        pinned = await self._blobs.pinned()  # First, since a blob leaves the pins only for the lineage.
        digests = await self._lineage.read(lambda lineage: pinned | lineage.blobs.all())
        await self._claims.replace(digests, before)
        self._renew_at = time.monotonic() + _RENEW_SECONDS
        self._most_claims = max(_MAX_CLAIMS, len(digests) // 100)
