"""A worker owns VMs and the blobs of their snapshots. `protocol.py` has the contract, and the rest is one host's."""

from treesearch.worker.features import Feature
from treesearch.worker.protocol import Allowance, BlobStore, Capture, VmManager, Worker

__all__ = ["Allowance", "BlobStore", "Capture", "Feature", "VmManager", "Worker"]
