"""What a host gives the others, without Ray."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from storage.store import BlobPin
from treesearch.cluster.actor import WorkerActor
from treesearch.settings import Settings
from treesearch.worker.host_store import HostStore


async def test_a_blob_that_is_compressed_between_two_reads_is_served_the_same(tmp_path):
    blobs, data = HostStore(Settings(data_dir=tmp_path)), b"0123456789" * 9999
    with BlobPin(blobs.store) as pin:
        digest = pin.put([data])
    with ThreadPoolExecutor(1) as threads:
        host = SimpleNamespace(blobs=blobs, _peer_reads=threads)
        first = await WorkerActor.read_blob(host, digest, 0, 50_001)
        await blobs.compress()
        assert blobs.store.path(digest).stat().st_size < 4096
        assert await WorkerActor.stat_blob(host, digest) == (digest, len(data))
        assert first + await WorkerActor.read_blob(host, digest, 50_001, len(data) - 50_001) == data
        blobs.store.delete(digest)
        assert await WorkerActor.stat_blob(host, digest) is None
        with pytest.raises(FileNotFoundError):
            await WorkerActor.read_blob(host, digest, 0, 1)
