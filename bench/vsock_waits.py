"""How often the host waits for a timer to reach envd, over steps on Firecracker. test_firecracker.py runs this."""

import asyncio
import json
import logging
import sys
import tempfile
from logging.handlers import BufferingHandler
from pathlib import Path

from treesearch.models.actions import Run
from treesearch.settings import Settings
from treesearch.worker.host_store import HostStore
from treesearch.worker.host_vms import HostVms

STEPS = int(sys.argv[1])


async def take_steps(vms, waits):
    """In every five, three follow a restore, one a bare pause and one a capture."""
    manifest = (await vms.base()).manifest
    waits.buffer.clear()  # A guest that is still booting turns every connection down.
    for done in range(0, STEPS, 5):
        print(f"{done} steps, {len(waits.buffer)} waits", flush=True)
        for _ in range(2):
            manifest = (await vms.step(manifest, Run(run=["true"]))).manifest
        vm = await vms.open(manifest)
        await vms.run(vm, Run(run=["true"]))
        await vms.pause(vm)
        await vms.resume(vm)
        await vms.run(vm, Run(run=["true"]))
        manifest = (await vms.capture(vm)).manifest
        await vms.run(vm, Run(run=["true"]))
        await vms.close(vm)


async def main(folder):
    waits = BufferingHandler(1 << 20)
    for name in ("envd.client", "vmm.monitors.firecracker.vsock"):  # Each logs a line for a wait, and nothing else.
        logging.getLogger(name).setLevel(logging.DEBUG)
        logging.getLogger(name).addHandler(waits)
    settings = Settings(data_dir=folder, monitor="firecracker", hot_memory_mib=0)
    vms = HostVms(settings, HostStore(settings))
    try:
        await vms.start()
        await take_steps(vms, waits)
    finally:
        await vms.stop()
    print("figures", json.dumps({"steps": STEPS, "waits": [record.getMessage() for record in waits.buffer]}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
