"""The projects' records, their keys, and which of them owns what."""

import hashlib
import secrets
import time
from dataclasses import dataclass

from treesearch.errors import Conflict, NotFound
from treesearch.lineage.database import Database, listed, new_id, remembered
from treesearch.lineage.templates import HIDDEN
from treesearch.models.projects import KeyRecord, NewKey, NewProject, ProjectRecord, Quotas
from treesearch.models.records import TreeRecord

# A template keeps what its node needed. That counts here once the node, whose tree counted it, is gone.
KEPT_BY_TEMPLATE = "stored + inherited * not exists (select 1 from nodes where id = node)"
_SELECT = f"""select *, tree_bytes + (select coalesce(sum(kept), 0) from (
        select max({KEPT_BY_TEMPLATE}) as kept
        from templates where project = projects.name group by version
    )) as bytes from projects"""


@dataclass(frozen=True)
class AccessScope:
    """What a caller may reach: a project, or only one tree or one run of it."""

    project: str
    tree: str | None = None
    run: str | None = None

    @property
    def limited(self) -> bool:
        return (self.tree, self.run) != (None, None)

    def lists(self, tree: TreeRecord) -> bool:
        """For a tree of the project."""
        return self.tree in (None, tree.id) and self.run in (None, tree.metadata.get("run"))


class ProjectTable:
    def __init__(self, db: Database) -> None:
        self._db = db

    def get(self, name: str) -> ProjectRecord:
        if row := self._db.row(f"{_SELECT} where name = ?", name):
            return ProjectRecord(**row)
        raise NotFound(f"there is no project {name!r}; `treesearch project list` has their names")

    def all(self) -> list[ProjectRecord]:
        return [ProjectRecord(**row) for row in self._db.rows(f"{_SELECT} order by name")]

    @remembered
    def name_of_tree(self, tree: str) -> str:
        if name := self._db.value("select project from trees where id = ?", tree):
            return str(name)
        raise NotFound(f"there is no tree {tree!r}")

    def of_tree(self, tree: str) -> ProjectRecord:
        return self.get(self.name_of_tree(tree))

    @remembered
    def max_vms(self, name: str) -> int | None:
        most: int | None = self._db.value("select max_vms from projects where name = ?", name)
        return most

    @remembered
    def with_byte_quota(self, name: str) -> ProjectRecord | None:
        """None if it has no such quota, which is quicker to find than what it stores."""
        return None if self._db.value("select max_bytes from projects where name = ?", name) is None else self.get(name)

    def add(self, project: NewProject) -> None:
        if self._db.value("select 1 from projects where name = ?", project.name):
            raise Conflict(f"project {project.name!r} exists; choose another name")
        self._db.insert("projects", **dict(project), created=time.time())

    def update(self, name: str, quotas: Quotas) -> None:
        self._db.update("projects", "name", name, **quotas.model_dump(exclude_unset=True))

    def delete(self, name: str) -> None:
        """Its keys and templates too."""
        if self._db.value("select 1 from trees where project = ?", name):
            raise Conflict(f"project {name!r} was given a tree meanwhile; delete it again")
        self._db.run("delete from templates where project = ?", name)
        self._db.run("delete from projects where name = ?", name)

    def covers(self, scope: AccessScope, tree: str) -> bool:
        sql = """select 1 from trees where id = ?1 and project = ?2 and (?3 is null or id = ?3) and (?4 is null
            or ?4 = (select json_extract(metadata, '$.run') from tree_payloads where tree = ?1))"""
        return bool(self._db.value(sql, tree, scope.project, scope.tree, scope.run))

    def require_node(self, scope: AccessScope, node: str) -> None:
        """What lies outside the scope gets the very error of what does not exist."""
        if not self.covers(scope, self._db.value("select tree from nodes where id = ?", node)):
            raise NotFound(f"there is no node {node!r}")

    def trees_of_nodes(self, project: str, nodes: list[str]) -> list[str]:
        """One for each of the nodes that is the project's, repeats included."""
        sql = """select tree from json_each(?) cross join nodes on nodes.id = value
            cross join trees on trees.id = tree where project = ?"""
        return self._db.values(sql, listed(nodes), project)

    def node_ids(self, project: str, prefix: str, limit: int) -> list[str]:
        """Those that start with `prefix`, but for builds' own."""
        sql = """select nodes.id from nodes cross join trees on trees.id = nodes.tree
            where nodes.id >= ?2 and nodes.id < ?2 || '~' and project = ?1 and name not glob ?3 order by 1 limit ?4"""
        return self._db.values(sql, project, prefix, f"{HIDDEN}*", limit)

    def require_sandbox(self, scope: AccessScope, sandbox: str) -> None:
        if not self.covers(scope, self._db.value("select tree from sandboxes where id = ?", sandbox)):
            raise NotFound(f"there is no sandbox {sandbox!r}")


class KeyTable:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, project: str, request: NewKey) -> KeyRecord:
        made = KeyRecord(
            id=new_id(), project=project, read_only=request.read_only, label=request.label or "", created=time.time()
        )
        self._db.insert("api_keys", **made.model_dump(exclude={"key"}), digest=_digest(key := new_key()))
        return made.model_copy(update={"key": key})

    def all(self, project: str) -> list[KeyRecord]:
        return self._select("project = ? order by created", project)

    def find(self, id: str) -> KeyRecord | None:
        return next(iter(self._select("id = ?", id)), None)

    def matching(self, offered: str) -> KeyRecord | None:
        return next(iter(self._select("digest = ?", _digest(offered))), None)

    def delete(self, project: str, id: str) -> None:
        if not self._db.run("delete from api_keys where project = ? and id = ?", project, id):
            raise NotFound(f"project {project!r} has no key with that id; `treesearch key list {project}` has the ids")

    def _select(self, where: str, *parameters: object) -> list[KeyRecord]:
        return [KeyRecord(**row) for row in self._db.rows(f"select * from api_keys where {where}", *parameters)]


def new_key() -> str:
    return f"e2b_{secrets.token_hex(20)}"  # Some E2B SDKs accept no other form.


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
