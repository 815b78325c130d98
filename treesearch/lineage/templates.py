"""The templates' records. A name leads to its current version; a tree keeps the version that it began with."""

import json
import time
from dataclasses import dataclass
from typing import Any

from treesearch.errors import NotFound
from treesearch.lineage.blobs import BlobTable
from treesearch.lineage.database import Database, Row, new_id
from treesearch.lineage.nodes import read_manifest
from vmm.manifest import Manifest

HIDDEN = ".build/"
"""The names of the templates and trees that builds keep for themselves start with this."""


@dataclass(frozen=True)
class TemplateRow:
    id: str
    name: str
    version: str
    manifest: Manifest
    metadata: dict[str, Any]
    created: float


class TemplateTable:
    def __init__(self, db: Database, blobs: BlobTable) -> None:
        self._db, self._blobs = db, blobs

    def find(self, name: str) -> TemplateRow | None:
        row = self._db.row("select * from templates where name = ? and current", name)
        return _template(row) if row else None

    def get(self, name: str) -> TemplateRow:
        if template := self.find(name):
            return template
        known = ", ".join(template.name for template in self.listed()[:20])
        raise NotFound(f"there is no template {name!r}; there are: {known}")

    def current(self) -> list[TemplateRow]:
        return [_template(row) for row in self._db.rows("select * from templates where current order by name")]

    def names(self) -> list[str]:
        return self._db.values("select name from templates where current order by name")

    def listed(self) -> list[TemplateRow]:
        return [template for template in self.current() if not template.name.startswith(HIDDEN)]

    def of_tree(self, tree: str) -> TemplateRow:
        """The version that a tree began with."""
        sql = "select * from templates where id = (select template from trees where id = ?)"
        return _template(self._db.rows(sql, tree)[0])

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
    ) -> None:
        """`blobs` are those that it stored itself. Unless it is `derived`, they are all that it needs."""
        self.retire(name)
        self._db.insert(
            "templates",
            id=(template := new_id()),
            name=name,
            current=True,
            version=version,
            manifest=manifest.model_dump_json(),
            derived=derived,
            metadata=json.dumps(metadata or {}),
            created=time.time(),
        )
        self._blobs.add(template, blobs)

    def retire(self, name: str) -> None:
        """Free the name. The version goes once no tree uses it, and its blobs at the next full collection."""
        self._db.run("update templates set current = false where name = ?", name)
        self.drop_unused()

    def drop_unused(self) -> None:
        unused = "not exists (select 1 from trees where template = templates.id)"
        self._db.run(f"delete from templates where not current and {unused}")


def _template(row: Row) -> TemplateRow:
    manifest, metadata = read_manifest(row["manifest"]), json.loads(row["metadata"])
    return TemplateRow(row["id"], row["name"], row["version"], manifest, metadata, row["created"])
