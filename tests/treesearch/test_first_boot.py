"""A first boot is cached and forked for good, so one that went wrong must not be kept."""

import pytest

from storage.store import BlobPin
from treesearch.service import Service
from treesearch.settings import Settings
from treesearch.worker import base_template
from vmm import x86
from vmm.machine import MachineConfig


@pytest.mark.slow
async def test_a_guest_that_boots_without_its_timer_is_booted_again(tmp_path, monkeypatch):
    async with Service.open(Settings(data_dir=tmp_path, monitor="qemu")) as service:
        worker, usual, extras = service.context.worker, x86.kernel_arguments, ["", " noapictimer"]
        monkeypatch.setattr(x86, "kernel_arguments", lambda *host: usual(*host) + extras.pop())
        with BlobPin(worker.blobs.store) as lease:
            vm = await worker.vms.open(
                await base_template._boot(worker.vms.pool, lease, worker.vms._files, MachineConfig(), "")
            )
            timer = await worker.vms.call(vm, "read", 60, path=base_template._TIMER)
            await worker.vms.close(vm)
        assert timer["data"].startswith(b"lapic") and not extras
