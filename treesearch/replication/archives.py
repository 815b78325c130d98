"""Taking work elsewhere: a tree as one file, and a node's disk as an image."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from storage.concurrency import in_thread, uncancellable
from treesearch.context import Context
from treesearch.errors import Conflict
from treesearch.lineage import Lineage, importing, new_id
from treesearch.lineage.nodes import read_manifest
from treesearch.models.actions import Run
from treesearch.models.records import TreeRecord
from treesearch.replication.barrier import UploadBarrier
from treesearch.worker.archives import Snapshots
from vmm.manifest import Manifest


class Archives:
    """An export is a file that lasts as long as its block. A prune meanwhile does it no harm."""

    def __init__(self, context: Context, deletion_lock: asyncio.Lock, barrier: UploadBarrier) -> None:
        self._context, self._lineage, self._blobs = context, context.lineage, context.worker.blobs
        self._deletion_lock, self._barrier = deletion_lock, barrier

    @asynccontextmanager
    async def archive(self, tree: str) -> AsyncIterator[Path]:
        def read(lineage: Lineage) -> tuple[Snapshots, bytes]:
            rows = lineage.replication.read(tree)
            assert rows.template
            owners = rows.payloads | {rows.template["id"]: rows.template}
            above = importing.nearest_ready_above(rows)
            snapshots = {owner: (read_manifest(owners[owner]["manifest"]), above[owner]) for owner in above}
            return snapshots, rows.dump(exclude=("position", "blobs"))

        async with self._scratch() as path:
            async with AsyncExitStack() as stack:
                async with self._deletion_lock:
                    snapshots, records = await self._lineage.read(read)
                    needed = await self._blobs.needed([manifest for manifest, _ in snapshots.values()])
                    stack.push_async_callback(self._blobs.release, await self._blobs.pin(needed))
                await self._blobs.write_archive(path, snapshots, records)
            yield path

    async def import_tree(self, project: str, archive: Path, name: str | None) -> TreeRecord:
        (snapshots, owned, records, stored), pin = await self._blobs.read_archive(archive)
        accepted = False

        def accept(tree: str) -> None:
            nonlocal accepted
            self._lineage.templates.count_imported(tree, project, stored)
            self._context.bytes.require_quota(project, 0)
            accepted = True

        try:
            rows = await in_thread(importing.parse, records)
            async with self._deletion_lock:
                tree = await importing.add_tree(self._lineage, rows, project, name, snapshots, owned, accept)
            await self._barrier.wait((record := self._lineage.trees.get(tree)).origin)
            return record
        finally:
            await self._blobs.release(pin, abandon=not accepted)

    @asynccontextmanager
    async def image(self, node: str) -> AsyncIterator[Path]:
        async def capture_disk(vm: str) -> Manifest:
            capture = await self._context.worker.vms.capture(vm)
            holds.push_async_callback(self._blobs.release, capture.pin, abandon=True)
            return capture.manifest

        self._context.require_features(self._lineage.nodes.header(node).tree, ["image"])
        async with self._scratch() as path:
            # A node's latest writes may be only in its memory, so it is a synced fork's disk that goes out.
            async with AsyncExitStack() as holds:
                holds.enter_context(self._context.protect(node))
                holds.enter_context(self._context.use(node))
                async with self._context.fork(node) as guest:
                    defaults = await guest.configure()
                    if (await guest.run(Run(run=["sync"], user="root", timeout=600))).exit_code != 0:
                        raise Conflict(f"`sync` failed in node {node}, so its disk may lack its latest writes")
                    manifest = await uncancellable(capture_disk(guest.vm))
                env = [f"{name}={value}" for name, value in defaults.env.items()]
                config = {"Env": env, "WorkingDir": defaults.cwd or "", "User": str(defaults.user or "")}
                await self._blobs.write_image(path, manifest, config)
            yield path

    @asynccontextmanager
    async def _scratch(self) -> AsyncIterator[Path]:
        path = self._context.settings.data_dir / "uploads" / new_id()  # Emptied at every start.
        try:
            yield path
        finally:
            await in_thread(lambda: path.unlink(missing_ok=True))
