"""The Worker owns one host's VMs and layers. It deals in plain values, and knows nothing of trees."""

from treesearch.worker.local import Capture, Worker

__all__ = ["Capture", "Worker"]
