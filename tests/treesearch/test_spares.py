"""Processes that are started ahead of need, counted inside a real service."""

import asyncio

import pytest

from treesearch.models.actions import Run
from treesearch.models.requests import OpenTree
from treesearch.service import Service
from treesearch.settings import Settings
from vmm.prewarm import PrewarmPool


@pytest.mark.slow
async def test_after_a_pause_a_wide_expand_finds_a_monitor_for_each_fork(tmp_path, monkeypatch):
    found, take = [], PrewarmPool.take

    def counting(self, image, monitor):
        found.append(self.has_spare(image))
        return take(self, image, monitor)

    monkeypatch.setattr(PrewarmPool, "take", counting)
    for name in ("_AT_ONCE_SECONDS", "REMEMBERED_SECONDS"):  # However busy this host is.
        monkeypatch.setattr(f"vmm.fan_out.{name}", 900)
    monkeypatch.setattr("vmm.pool.REMEMBERED_SECONDS", 900)
    async with Service.open(Settings(data_dir=tmp_path, runtime="vm")) as service:
        pool, root = service.context.worker.vms.pool, (await service.trees.open("default", OpenTree())).root

        async def expand(node, forks):
            found.clear()
            children = await service.expander.expand(node, [Run(run="true")] * forks)
            await asyncio.wait([pool._widening])
            return children

        children = await expand(root, 6)
        assert not all(found)
        await expand(children[0].id, 2)  # A narrow one leaves them for the next wide one.
        await expand(children[1].id, 7)
        assert found == [True] * 6  # The seventh was hot.
        await expand(root, 6)
        assert found == [True] * 6

        prewarm = pool.runtimes["vm"].prewarm
        assert max(map(len, prewarm._waiting.values())) == 6
        monkeypatch.setattr("vmm.pool.REMEMBERED_SECONDS", 0)
        await expand(root, 1)
        await asyncio.sleep(0.001)  # Timers fire in order.
        assert max(map(len, prewarm._waiting.values())) == prewarm.per_image

        # Monitors on an image that is far from a large step's child would be ended and started again for ever.
        far = service.lineage.nodes.manifest(root).model_copy(update={"cumulative_dirty_bytes": 1 << 40})
        assert prewarm.nearest_idle(far) and not prewarm.add_spare(far, 6)
