"""The trees' records."""

import json
import time
from contextlib import suppress
from functools import lru_cache

from treesearch.errors import Conflict, NotFound, TreesearchError
from treesearch.lineage.database import Database, Row, new_id, remembered
from treesearch.lineage.nodes import NewNode, NodeTable, merged, read_manifest
from treesearch.lineage.templates import HIDDEN, TemplateRow
from treesearch.models.network import Network
from treesearch.models.records import Spent, TreeRecord
from treesearch.models.requests import TreeSettings

SELECT_TREES = """select trees.*, templates.name as template_name, templates.manifest, tree_payloads.metadata,
    best.id as best, best.reward
    from trees join templates on templates.id = trees.template join tree_payloads on tree_payloads.tree = trees.id
    left join nodes as best on best.seq =
        (select seq from nodes where tree = trees.id and reward is not null order by reward desc, seq limit 1)"""


class TreeTable:
    def __init__(self, db: Database, nodes: NodeTable) -> None:
        self._db, self._nodes = db, nodes

    def named(self, project: str, name: str) -> str | None:
        tree: str | None = self._db.value("select id from trees where project = ? and name = ?", project, name)
        return tree

    def find(self, project: str, id_or_name: str) -> str | None:
        tree: str | None = self._db.value("select id from trees where project = ? and id = ?", project, id_or_name)
        return tree or self.named(project, id_or_name)

    def resolve(self, tree: str) -> str:
        """The id, if there still is such a tree."""
        if self._db.value("select 1 from trees where id = ?", tree):
            return tree
        raise NotFound(f"there is no tree {tree!r}")

    def get(self, tree: str) -> TreeRecord:
        return tree_record(self._db.rows(f"{SELECT_TREES} where trees.id = ?", self.resolve(tree))[0])

    def last_changed(self, project: str) -> dict[str, float]:
        """When each of the project's trees did."""
        sql = "select id, updated from trees where project = ? and name not glob ?"
        return {row["id"]: row["updated"] for row in self._db.each(sql, project, f"{HIDDEN}*")}

    def is_empty(self) -> bool:
        return not self._db.value("select 1 from trees where name not glob ? limit 1", f"{HIDDEN}*")

    @remembered
    def allowance(self, tree: str) -> tuple[dict[str, float], Row]:
        """The budget, and what has been spent, by the same names."""
        [row] = self._db.rows("select * from trees where id = ?", tree)
        return json.loads(row["budget"]), row

    @remembered
    def network(self, tree: str) -> Network | None:
        stored = self._db.value("select network from trees where id = ?", tree)
        return None if stored == "null" else Network.model_validate_json(stored)

    def add(self, project: str, name: str | None, template: TemplateRow) -> str:
        tree, root, now = new_id(), new_id(), time.time()
        names = {"id": tree, "project": project, "name": name or tree}
        self._db.insert("trees", **names, root=root, origin=root, template=template.id, created=now, updated=now)
        self._db.insert("tree_payloads", tree=tree)
        self._nodes.add(tree, None, NewNode(template.manifest), root)
        return tree

    def update(self, tree: str, settings: TreeSettings, spend: float = 0) -> None:
        if budget := settings.budget:
            self._db.update("trees", "id", tree, budget=budget.model_dump_json(exclude_none=True))
        if (network := Network() if settings.network is True else settings.network) is not None:
            self._db.update("trees", "id", tree, network=network.model_dump_json() if network else "null")
        if metadata := settings.metadata:
            stored = self._db.value("select metadata from tree_payloads where tree = ?", tree)
            self._db.update("tree_payloads", "tree", tree, metadata=merged(stored, metadata))
        if spend:
            self._db.run("update trees set cost = cost + ? where id = ?", spend, tree)
        if metadata or spend:
            self._db.update("trees", "id", tree, updated=time.time())

    def add_bytes(self, tree: str, count: int) -> None:
        self._db.run("update trees set bytes = max(0, bytes + ?), updated = ? where id = ?", count, time.time(), tree)

    def reroot(self, tree: str, node: str) -> None:
        self._db.update("trees", "id", tree, root=node)

    def delete(self, tree: str) -> None:
        self._db.run("delete from trees where id = ?", tree)

    def trainer_state(self, tree: str) -> Row:
        [row] = self._db.rows("select state as data, state_version as version from tree_payloads where tree = ?", tree)
        return row

    def swap_trainer_state(self, tree: str, data: str, version: int) -> int:
        sql = "update tree_payloads set state = ?1, state_version = ?3 + 1 where tree = ?2 and state_version = ?3"
        if not self._db.run(sql, data, tree, version):
            found = self.trainer_state(tree)["version"]
            raise Conflict(f"the trainer state is at version {found}, not {version}; load it again")
        return version + 1


def tree_record(row: Row) -> TreeRecord:
    parsed = {name: json.loads(row[name]) for name in ("budget", "metadata", "network")}
    renamed = {"template": row["template_name"], "best_reward": row["reward"]}
    with suppress(TreesearchError):  # A tree whose manifest is damaged must still be listed, to be deleted.
        parsed["runtime"] = _runtime(row["manifest"])
    return TreeRecord(**row | parsed | renamed, spent=Spent(**row))


@lru_cache(256)
def _runtime(manifest: str) -> str:
    return read_manifest(manifest).runtime
