"""The lineage database: what every tree, node, sandbox and template is. It never touches a VM or a layer."""

from treesearch.lineage.lineage import Lineage

__all__ = ["Lineage"]
