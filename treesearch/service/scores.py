"""What a search has learned: scores, visits and links."""

from itertools import pairwise

from treesearch.errors import Conflict, InvalidRequest
from treesearch.lineage import Lineage
from treesearch.lineage.database import AMONG, listed
from treesearch.lineage.nodes import NodeHeader
from treesearch.lineage.regrade import regrade
from treesearch.models.records import NodeRecord
from treesearch.models.requests import Backup, Regrade, UpdateNode


class Scores:
    def __init__(self, lineage: Lineage) -> None:
        self._lineage, self._db, self._nodes = lineage, lineage.db, lineage.nodes

    async def update(self, node: str, request: UpdateNode) -> NodeRecord:
        changes = request.model_dump(exclude_unset=True)
        if isinstance(request.terminal, bool):
            changes["terminal"] = "terminated" if request.terminal else None
        async with self._lineage.writing():
            place = self._nodes.header(node)
            if request.pinned:
                place.require_ready()
            self._nodes.update(place, changes)
            return self._nodes.get(node)

    def lease(self, node: str, seconds: float) -> str:
        return self._nodes.leases.take(self._lineage.graph.path(self._nodes.header(node).id), seconds)

    def end_lease(self, lease: str) -> None:
        self._nodes.leases.end(lease)

    async def backup(self, node: str, request: Backup) -> NodeRecord:
        """One visit, with its value, for the node and everything above it: all in one transaction, and once."""
        async with self._lineage.writing():
            place = self._nodes.header(node)
            path = self._checked(place, request.path) if request.path else self._lineage.graph.path(node)
            if self._is_first(place, request.key or request.lease, request.value):
                value = request.value
                for visited in reversed(path):
                    self._db.run("update nodes set visits = visits + 1, total = total + ? where id = ?", value, visited)
                    value *= request.discount
                details = request.model_dump(include={"value", "discount", "path"}, exclude_none=True)
                self._lineage.events.add(place.tree, "backup", node, **details)
            if request.lease:
                self._nodes.leases.end(request.lease)
            return self._nodes.get(node)

    async def link(self, node: str, to: str) -> NodeRecord:
        async with self._lineage.writing():
            self._link(self._nodes.header(node), self._nodes.header(to))
            return self._nodes.get(node)

    async def link_by_key(self, node: str, key: str) -> NodeRecord:
        """The first node to declare a key stands for that state. Later ones link to it."""
        async with self._lineage.writing():
            place = self._nodes.header(node)
            first = self._db.value("select id from nodes where tree = ? and state_key = ?", place.tree, key)
            if first is None:
                if self._db.value("select state_key from nodes where id = ?", node):
                    raise Conflict(f"node {node} already stands for another key; link to it by its id")
                self._db.update("nodes", "id", node, state_key=key)
            elif first != node:
                self._link(place, self._nodes.header(first))
            return self._nodes.get(node)

    async def regrade(self, tree: str, request: Regrade) -> None:
        await regrade(self._lineage, tree, request)

    def _link(self, node: NodeHeader, target: NodeHeader) -> None:
        if node.tree != target.tree:
            raise InvalidRequest(f"nodes {node.id} and {target.id} are in different trees")
        linked = self._db.value("select link from nodes where id = ?", node.id)
        if linked == target.id:
            return
        if linked:
            raise Conflict(f"node {node.id} is already linked to {linked}")
        if self._lineage.graph.connected(node.id, target.id):
            raise Conflict(f"linking {node.id} to {target.id} would close a cycle, since one leads to the other")
        self._db.update("nodes", "id", node.id, link=target.id)
        self._lineage.events.add(node.tree, "link", node.id, to=target.id)

    def _is_first(self, node: NodeHeader, key: str | None, value: float) -> bool:
        if key is None:
            return True
        earlier = self._db.row("select node, value from backups where tree = ? and key = ?", node.tree, key)
        visited = self._db.value("select visits from nodes where id = ?", node.id)
        if earlier is None or (earlier["node"] == node.id and not visited):  # A regrade may have taken the visit away.
            self._db.run("insert or replace into backups values (?, ?, ?, ?)", node.tree, key, node.id, value)
            return True
        if earlier != {"node": node.id, "value": value}:
            raise Conflict(f"key {key!r} already backed up {earlier['value']} from node {earlier['node']}")
        return False

    def _checked(self, node: NodeHeader, path: list[str]) -> list[str]:
        rows = self._db.rows(f"select id, parent, link from nodes where id {AMONG}", listed(path))
        edges = {(row["parent"], row["id"]) for row in rows} | {(row["id"], row["link"]) for row in rows}
        if path[-1] != node.id or len(rows) != len(path) or not edges.issuperset(pairwise(path)):
            raise InvalidRequest(f"`path` must lead to node {node.id}, each step going to a child or along a link")
        return path
