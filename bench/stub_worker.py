"""`treesearch`, with hosts whose steps take no time and store nothing. SQLite, Ray, claims and logs are real."""

import secrets
import sys

from api.cli import main
from treesearch.cluster import membership
from treesearch.cluster.actor import WorkerActor
from treesearch.models.actions import Observation
from treesearch.models.records import Size, Timings
from treesearch.worker import Capture
from treesearch.worker.host_vms import HostVms

BLOBS = 3
"""As many as a small step stores: device state, a memory layer and its map."""
MARK = "0" * 16


async def step(manifest, *_, **__):
    blobs = [MARK + secrets.token_hex(24) for _ in range(BLOBS)]
    seen = Observation(stdout="", stderr="", exit_code=0, timed_out=False, truncated=False, duration_ms=0)
    return Capture(manifest.model_copy(update={"state": blobs[0]}), blobs[0], blobs, Size(), Timings(), seen)


class StubWorkerActor(WorkerActor):
    def __init__(self, host, config):
        super().__init__(host, config)
        self.vms.step = step

    async def send(self, digests, pins):
        return await super().send({digest for digest in digests if not digest.startswith(MARK)}, pins)


membership.WorkerActor = StubWorkerActor
HostVms.step = staticmethod(step)
del sys.argv[1]  # The command that this stands in for.
main()
