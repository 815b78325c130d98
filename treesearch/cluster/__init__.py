"""Many hosts behind one Worker, on Ray. Nothing imports this unless the server has the `ray` setting."""

from treesearch.cluster.worker import Cluster

__all__ = ["Cluster"]
