"""The verbs. Each one joins the lineage, which knows what exists, to the Worker, which makes it happen."""

from treesearch.service.service import Service

__all__ = ["Service"]
