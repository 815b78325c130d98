"""A worker owns VMs and the blobs of their snapshots. `protocol.py` has the contract, and the rest is one host's."""

from treesearch.worker.protocol import BlobStore, Capture, VmManager, Worker

__all__ = ["BlobStore", "Capture", "VmManager", "Worker"]
