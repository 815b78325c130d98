"""What routes call. It joins the lineage, which records what exists, to the Worker, which runs VMs and holds blobs."""

from treesearch.service.service import Service

__all__ = ["Service"]
