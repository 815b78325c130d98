"""`treesearch`, with hosts whose steps take no time and store nothing. Ray, SQLite, claims and logs are real."""

import secrets
import sys
from functools import partial

import treesearch.cluster
from api.cli import main
from treesearch.cluster.actor import WorkerActor
from treesearch.models.actions import Observation
from treesearch.models.records import Size, Timings
from treesearch.worker import Capture

BLOBS = 3
"""As many as a small step stores: device state, a memory layer and its map."""


class StubWorkerActor(WorkerActor):
    async def step(self, manifest, action, network=None):
        blobs = [secrets.token_hex(32) for _ in range(BLOBS)]
        seen = Observation(stdout="", stderr="", exit_code=0, timed_out=False, truncated=False, duration_ms=0)
        return Capture(
            manifest.model_copy(update={"state": blobs[0]}), f"stub {blobs[0]}", blobs, Size(), Timings(), seen
        )

    async def secure(self, captures):
        real = [(lease, digests) for lease, digests in captures if not lease.startswith("stub")]
        return await super().secure(real) if real else set()


treesearch.cluster.Cluster = partial(treesearch.cluster.Cluster, actor=StubWorkerActor)
del sys.argv[1]  # The command that this stands in for.
main()
