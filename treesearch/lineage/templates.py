"""The templates' records. A name leads to its current version; a tree keeps the version that it began with.

A template's form for another runtime is a row with the template's name and metadata that is never `current`. Its
`version` is the template's id, a slash and the runtime.
"""

import json
import time
from dataclasses import dataclass
from typing import Any

from treesearch.errors import Conflict, NotFound
from treesearch.lineage.blobs import BlobTable
from treesearch.lineage.database import Database, Row, new_id, remembered
from treesearch.lineage.nodes import read_manifest
from vmm.manifest import Manifest

HIDDEN = ".build/"
"""The names of the templates and trees that builds keep for themselves start with this."""
BUILT_IN = ""
"""In place of a project, for the templates that the server makes. Every project sees those, behind its own."""
FORM_OF = "substr(version, 1, instr(version, '/') - 1)"
"""The id of the template that a row is a form of, or else nothing."""
_IS_FORM = f"{FORM_OF} in (select id from templates where current)"
_IS_IDLE = "not current and not exists (select 1 from trees where template = templates.id)"


@dataclass(frozen=True)
class TemplateRow:
    id: str
    name: str
    version: str
    manifest: Manifest
    metadata: dict[str, Any]
    created: float
    project: str
    node: str | None
    """The one that it was saved from, or its build's last step."""

    @property
    def is_of_node(self) -> bool:
        return self.metadata.get("source") == f"node {self.node}"


class TemplateTable:
    def __init__(self, db: Database, blobs: BlobTable) -> None:
        self._db, self._blobs = db, blobs

    def find(self, name: str, project: str = BUILT_IN) -> TemplateRow | None:
        sql = "select * from templates where project in (?, ?) and name = ? and current order by project desc"
        row = self._db.row(sql, project, BUILT_IN, name)
        return _template(row) if row else None

    def get(self, name: str, project: str = BUILT_IN) -> TemplateRow:
        if template := self.find(name, project):
            return template
        known = ", ".join(self.names(project)[:20])
        raise NotFound(f"there is no template {name!r}; there are: {known}")

    def require_current(self, template: TemplateRow) -> None:
        if not self._db.value("select current from templates where id = ?", template.id):
            raise Conflict(f"the template {template.name!r} was rebuilt or removed meanwhile; try again")

    def form(self, template: TemplateRow, runtime: str) -> TemplateRow | None:
        sql = "select * from templates where project = ? and version = ?"
        row = self._db.row(sql, template.project, f"{template.id}/{runtime}")
        return _template(row) if row else None

    def with_forms(self) -> list[TemplateRow]:
        """The current ones of every project, and their forms."""
        return [_template(row) for row in self._db.rows(f"select * from templates where current or {_IS_FORM}")]

    def current(self) -> list[TemplateRow]:
        """Of every project."""
        return [_template(row) for row in self._db.rows("select * from templates where current order by name")]

    def names(self, project: str) -> list[str]:
        """Those that the project sees, but for the hidden ones."""
        sql = "select distinct name from templates where project in (?, ?) and current and name not glob ? order by 1"
        return self._db.values(sql, project, BUILT_IN, f"{HIDDEN}*")

    def of_tree(self, tree: str) -> TemplateRow:
        """The version that a tree began with."""
        sql = "select * from templates where id = (select template from trees where id = ?)"
        return _template(self._db.rows(sql, tree)[0])

    @remembered
    def programs(self, tree: str) -> list[str] | None:
        sql = """select json_extract(metadata, '$.programs') from templates
            where id = (select template from trees where id = ?)"""
        allowed: list[str] | None = json.loads(self._db.value(sql, tree) or "null")
        return allowed

    def manifests(self, only_derived: bool = False) -> dict[str, Manifest]:
        rows = self._db.rows("select id, manifest from templates where derived or not ?", only_derived)
        return {row["id"]: read_manifest(row["manifest"]) for row in rows}

    def add(
        self,
        name: str,
        version: str,
        manifest: Manifest,
        blobs: list[str],
        derived: bool = True,
        metadata: dict[str, Any] | None = None,
        project: str = BUILT_IN,
        node: str | None = None,
        stored: int = 0,
    ) -> None:
        """`blobs` are those that it `stored` itself, on top of `node`. Unless it is `derived`, it needs no others."""
        sql = """with recursive up(parent, stored) as (select parent, stored from nodes where id = ?
            union all select nodes.parent, nodes.stored from nodes join up on nodes.id = up.parent)
            select coalesce(sum(stored), 0) from up"""
        self.retire(name, project)
        self._db.insert(
            "templates",
            id=(template := new_id()),
            project=project,
            name=name,
            current=True,
            version=version,
            manifest=manifest.model_dump_json(),
            derived=derived,
            metadata=json.dumps(metadata or {}),
            created=time.time(),
            node=node,
            stored=stored,
            inherited=self._db.value(sql, node),
        )
        self._blobs.add(template, blobs)

    def add_form(self, template: TemplateRow, manifest: Manifest, blobs: list[str], stored: int) -> None:
        """In place of any that it has for that runtime, which stays only for its trees."""
        self.require_current(template)
        version = f"{template.id}/{manifest.runtime}"
        self._db.run("update templates set version = id where version = ?", version)
        self.drop_unused()
        [row] = self._db.rows("select project, name, metadata from templates where id = ?", template.id)
        own = {"id": (form := new_id()), "current": False, "version": version, "derived": True, "stored": stored}
        self._db.insert("templates", **row | own, manifest=manifest.model_dump_json(), created=time.time())
        self._blobs.add(form, blobs)

    def alias(self, source: TemplateRow, name: str, project: str, metadata: dict[str, Any]) -> None:
        [row] = self._db.rows("select * from templates where id = ?", source.id)
        self.retire(name, project)
        own = {"id": new_id(), "project": project, "name": name, "derived": True, "created": time.time()}
        self._db.insert("templates", **row | own | {"metadata": json.dumps(metadata)})

    def count_imported(self, tree: str, project: str, stored: int) -> None:
        """Of the bytes that an archive `stored`, its template counts all that its tree does not count."""
        # Templates of one version count once, so it gets a version of its own.
        sql = """update templates set project = ?2, version = id,
            stored = max(0, ?3 - (select bytes - large_bytes from trees where id = ?1))
            where id = (select template from trees where id = ?1)"""
        self._db.run(sql, tree, project, stored)

    def retire(self, name: str, project: str) -> None:
        """Free the name. The version goes once no tree uses it, and its blobs at the next full collection."""
        self._db.run("update templates set current = false where project = ? and name = ? and current", project, name)
        self.drop_unused()

    def drop_unused(self) -> None:
        self._db.run(f"delete from templates where {_IS_IDLE} and not {_IS_FORM}")

    def drop_idle_forms(self, project: str) -> None:
        self._db.run(f"delete from templates where {_IS_IDLE} and project = ?", project)


def _template(row: Row) -> TemplateRow:
    manifest, metadata = read_manifest(row["manifest"]), json.loads(row["metadata"])
    plain = {name: row[name] for name in ("id", "name", "version", "created", "project", "node")}
    return TemplateRow(**plain, manifest=manifest, metadata=metadata)
