"""The memory that a sandbox gives back unasked, once its file cache is cold. test_firecracker.py runs this."""

import asyncio
import json
import tempfile
from pathlib import Path

from treesearch.models.actions import Run
from treesearch.models.requests import OpenTree
from treesearch.service import Service
from treesearch.settings import Settings

FILE_MIB, MINUTES = 200, 6


async def main(folder):
    async with Service.open(Settings(data_dir=folder, monitor="firecracker")) as service:
        worker, sandboxes = service.context.worker, service.sandboxes
        [box] = await sandboxes.branch((await service.trees.open("default", OpenTree())).root, 1)
        # This guest is ours, so any release will do. It gets its balloon by a reboot, and is then restored as usual.
        worker.vms.pool.host.monitor.gives_balloon = True
        for reboot in (True, False):
            await sandboxes.pause(box.id)
            await sandboxes.resume(box.id, reboot=reboot)

        async def resident_mib():
            [instance] = worker.vms.instances.values()
            return await asyncio.to_thread(instance.machine.resident_bytes) >> 20

        async def run(line):
            assert (await sandboxes.run(box.id, Run(run=line, timeout=900))).exit_code == 0

        await run("true")
        figures = {"file_mib": FILE_MIB, "mib_before": await resident_mib(), "mib_each_minute": []}
        await run(f"yes | head -c {FILE_MIB}M > /file")
        for _ in range(MINUTES + 1):
            await asyncio.sleep(60 if figures["mib_each_minute"] else 0)
            figures["mib_each_minute"].append(await resident_mib())
            print(figures, flush=True)
        await run(f"yes | head -c {FILE_MIB}M | cmp - /file")
        await sandboxes.delete(box.id)
    print("figures", json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
