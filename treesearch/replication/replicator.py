"""Copying trees to the repository, in the background: claim the blobs, upload them, then append to the tree's log."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from storage.concurrency import BackgroundTasks, in_thread
from treesearch.context import Context
from treesearch.errors import Busy, Damaged, NotFound, TreesearchError, Unreachable
from treesearch.lineage.changes import Changes, Position
from treesearch.lineage.nodes import read_manifest
from treesearch.lineage.replication import ReplicationRow
from treesearch.models.records import NodeRecord
from treesearch.replication.repository_client import RepositoryClient
from treesearch.worker.error_mapping import RepositoryReadOnly, RepositoryRefused

log = logging.getLogger(__name__)

_BATCH_SECONDS = 0.5
_RETRY_SECONDS = 5
_SHUTDOWN_SECONDS = 30
_RENEW_SECONDS = 86400
_RENEW_RETRY_SECONDS = 600
_MOST_CLAIMS = 1000
"""Before they are merged into one. A server with many blobs waits longer, so the cost per claim stays flat."""
_TREES_AT_ONCE = 16
_WHOLE_EVERY = 200
"""Entries between those that hold the whole tree. A large tree waits longer, so the cost per entry stays flat."""


class Replicator:
    def __init__(self, context: Context, repository: RepositoryClient, deletion_lock: asyncio.Lock) -> None:
        self._context, self._lineage = context, context.lineage
        self._repository, self._deletion_lock, self._state = repository, deletion_lock, context.lineage.replication
        self._blobs, self._claims = context.worker.blobs, repository.claim_writer
        self._lock, self._hurry, self._progress = asyncio.Lock(), asyncio.Event(), asyncio.Condition()
        self._failures: dict[str, TreesearchError] = {}
        self._rounds_begun = self._rounds_done = 0
        self._renew_at, self._most_claims = 0.0, _MOST_CLAIMS
        self._stopped = False
        self._collecting = asyncio.Lock()
        """Uploads go on during a collection, but claims are not renewed: that would remove its sweep."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A wrong setting stops the start, and an outage only a cluster's. The next start uploads what is left."""
        connected = False
        try:
            await self._repository.connect()
            connected = True
            await self._repository.require_writes()
        except RepositoryReadOnly as error:
            if self._context.settings.ray:
                raise RepositoryReadOnly(f"a cluster must upload every step, and {error}") from error
            log.warning("Trees stay on this server alone: %s", error)
        except Unreachable as error:
            # Credentials that can only read may start. A cluster must tell its hosts which repository it has.
            if not connected and (isinstance(error, RepositoryRefused) or self._context.settings.ray):
                raise
            log.warning("Uploads will wait: %s", error)
        (background := BackgroundTasks()).supervise(self._run)
        try:
            yield
            with suppress(TimeoutError):
                await asyncio.wait_for(self._save_all(), 0 if self._failures else _SHUTDOWN_SECONDS)
        finally:
            await background.drain(cancel=True)
            self._stopped = True
            async with self._progress:
                self._progress.notify_all()

    async def wait(self, node: str, seconds: float) -> NodeRecord:
        """Until the repository has the node, and its tree as it is now."""
        tree = self._lineage.nodes.header(node).tree
        if not self._state.is_current(tree):
            # The round under way may have read the tree before its latest change, so only the next one counts.
            wanted = self._rounds_begun + 1
            self._hurry.set()

            def settled() -> bool:
                failure = self._failures.get(tree)
                return self._rounds_done >= wanted and (
                    not failure or isinstance(failure, Damaged | RepositoryReadOnly)
                )

            with suppress(TimeoutError):
                async with asyncio.timeout(seconds), self._progress:
                    await self._progress.wait_for(lambda: settled() or self._stopped)
            if failure := self._failures.get(tree):
                raise type(failure)(f"node {node} is not uploaded yet: {failure}")
            if not settled():
                raise Busy(f"node {node} is still uploading after {seconds:g} s; wait again")
        return self._lineage.nodes.get(node)

    async def collect(self) -> int:
        await self._save_all()
        async with self._collecting:
            try:
                await self._repository.require_writes()
            except RepositoryReadOnly:
                return 0
            async with self._lock:
                await self._renew()
            return await self._repository.call(self._repository.claims.collect, self._repository.in_trees)

    async def replenish(self) -> None:
        """Upload again whatever the repository has lost and this host still has."""
        with suppress(RepositoryReadOnly, Damaged):  # A map that cannot be read is reported by the check itself.
            await self._repository.connect()
            if needed := await self._needed_by(self._state.nodes()):
                await self._blobs.upload(needed)

    async def _run(self) -> None:
        while True:
            self._hurry.clear()
            await self._save_all()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), _RETRY_SECONDS if self._failures else _BATCH_SECONDS)

    async def _save_all(self) -> None:
        async with self._lock:
            due = self._claims.written > self._most_claims or time.monotonic() > self._renew_at
            if due and not self._collecting.locked():
                self._claims.written, self._renew_at = 0, time.monotonic() + _RENEW_RETRY_SECONDS
                with suppress(TreesearchError):
                    await self._repository.connect()
                    await self._renew()
            self._rounds_begun += 1
            trees, turns = self._state.behind(), asyncio.Semaphore(_TREES_AT_ONCE)
            outcomes = await asyncio.gather(*(self._try(tree, turns) for tree in trees))
            self._failures = {tree: failure for tree, failure in zip(trees, outcomes, strict=True) if failure}
            self._rounds_done = self._rounds_begun
            async with self._progress:
                self._progress.notify_all()

    async def _try(self, tree: str, turns: asyncio.Semaphore) -> TreesearchError | None:
        try:
            async with turns:
                await self._repository.require_writes()
                await self._save(tree)
        except Exception as error:
            if str(self._failures.get(tree)) != str(error):
                log.warning("Tree %s is not uploaded yet: %s", tree, error)
            self._failures[tree] = error if isinstance(error, TreesearchError) else TreesearchError(str(error))
            return self._failures[tree]
        return None

    async def _save(self, tree: str) -> None:
        name, _ = self._state.name_and_size(tree)
        if name and not self._state.find(tree):
            async with self._lineage.writing():
                self._state.begin(tree, tree, self._lineage.projects.name_of_tree(tree), name)
        while saved := self._state.find(tree):
            if not name:
                await self._delete(saved)
                continue
            entry = await self._prepare(saved)
            await self._lineage.durable()  # Or a power cut could leave the log ahead of the database.
            if await self._append(saved, entry):
                return await self._finish(saved, entry)
            await self._recover(saved)

    async def _prepare(self, saved: ReplicationRow) -> Changes:
        """The next entry, with all its blobs in the repository."""
        _, nodes = self._state.name_and_size(saved.tree)
        whole = not saved.entries or saved.entries - saved.whole_entry >= max(_WHOLE_EVERY, nodes // 10)
        entry = await in_thread(self._state.read, saved.tree, None if whole else saved.saved_cursor)
        assert entry.tree
        entry.tree |= {"id": saved.log, "name": saved.log_name}
        if entry.template:
            needed = await self._blobs.needed([read_manifest(entry.template["manifest"])])
            entry.blobs[entry.template["id"]] = sorted(needed)
        # An earlier entry names the blobs of the older nodes, so the repository has them.
        newer = self._state.newer_nodes(saved)
        digests = {each for node in newer for each in entry.blobs.get(node, ())} if saved.entries else entry.digests()
        unsent = digests - self._claims.uploaded_ahead
        self._claims.uploaded_ahead -= digests
        if not digests:  # Every entry follows a claim, by which a copy of this data directory sees that it is behind.
            await self._claims.add(set())
        lost = await self._blobs.upload(unsent) if unsent else set()
        if lost and self._context.settings.ray and await self._mark_lost(saved.tree, lost):
            return await self._prepare(saved)
        # Mostly a blob is gone because its node was pruned meanwhile. Otherwise see whether it matters.
        if lost and self._lineage.blobs.owners(lost):
            needed = await self._needed_by(self._lineage.nodes.ids(saved.tree))
            if lost := lost & needed:
                raise Damaged(f"layer sha256:{min(lost)} is missing or damaged; prune what `treesearch check` lists")
        for node in entry.ready() - self._lineage.nodes.ready_among(entry.nodes):
            entry.nodes[node]["state"] = "pruned"
        return entry

    async def _mark_lost(self, tree: str, lost: set[str]) -> bool:
        """In a cluster, blobs that no one has went down with their host. Say so on the nodes that need them."""

        def subtrees(nodes: set[str]) -> set[str]:
            return set[str]().union(*map(self._lineage.graph.subtree, nodes))

        below, hit = subtrees(self._lineage.blobs.owners(lost)), set()
        for node in self._lineage.nodes.ready_among(below):
            with suppress(Damaged):  # Its maps may be among them.
                if self._lineage.nodes.header(node).tree != tree or not lost & await self._needed_by([node]):
                    continue
            hit.add(node)
        async with self._lineage.writing():
            if hit := self._lineage.nodes.ready_among(hit | subtrees(hit) - below):  # Children may have come meanwhile.
                self._lineage.nodes.drop_snapshots(tree, hit, lost=True)
                log.warning("%d nodes of tree %s were lost with their host before they were uploaded", len(hit), tree)
        return bool(hit)

    async def _needed_by(self, nodes: Iterable[str]) -> set[str]:
        async with self._deletion_lock:
            manifests = self._lineage.nodes.manifests(self._lineage.nodes.ready_among(nodes))
            return await self._blobs.needed(list(manifests.values()))

    async def _append(self, saved: ReplicationRow, entry: Changes) -> bool:
        logs, number = self._repository.logs, saved.entries
        return await self._repository.call(lambda: logs.append(saved.log, number, entry.dump()))

    async def _finish(self, saved: ReplicationRow, entry: Changes) -> None:
        with suppress(NotFound):  # It was deleted meanwhile.
            record = self._lineage.trees.get(saved.tree).model_copy(update={"id": saved.log, "name": saved.log_name})
            summary = record.model_dump_json().encode()
            await self._repository.call(self._repository.summarize, saved, summary)
        async with self._lineage.writing():
            self._state.advance(saved.tree, saved.entries, bool(entry.template), entry.position)
        if entry.template and saved.entries:
            await self._repository.call(self._repository.logs.trim, saved.log, saved.entries)

    async def _recover(self, saved: ReplicationRow) -> None:
        """The entry's number was taken: by an attempt of ours whose reply was lost, or by another server."""
        found = await self._repository.call(self._repository.entry, saved.log, saved.entries)
        alive = bool(await self._repository.call(self._repository.history, saved.log))
        if found and found.position.server == self._state.server and alive:
            return await self._finish(saved, found)
        async with self._lineage.writing():
            if not self._state.name_and_size(saved.tree)[0]:
                self._state.end(saved.tree)
            else:
                self._state.begin_new_log(saved, rename=alive)
                log.warning("Another server changed tree %r. This copy goes on as a tree apart", saved.log_name)

    async def _delete(self, saved: ReplicationRow) -> None:
        """Unless another server has written to the log: its work stays."""
        ended = await self._append(saved, Changes(tree=None, position=Position(server=self._state.server)))
        if ended or not await self._repository.call(self._repository.history, saved.log):
            await self._repository.call(self._repository.summarize, saved, None)
            await self._repository.call(self._repository.logs.trim, saved.log, saved.entries + 1)
        await self._recover(saved)

    async def _renew(self) -> None:
        async with self._repository.opening, self._claims.lock:
            # Pins first: a blob leaves those only for the lineage.
            digests = await self._blobs.pinned() | self._lineage.blobs.all()
            await self._claims.replace(digests)
        self._renew_at = time.monotonic() + _RENEW_SECONDS
        self._most_claims = max(_MOST_CLAIMS, len(digests) // 100)
