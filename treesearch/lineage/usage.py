"""Who stores what. These read whole tables, so a thread makes them, on a connection of its own."""

import sqlite3
from contextlib import closing
from pathlib import Path

from treesearch.lineage.projects import KEPT_BY_TEMPLATE
from treesearch.lineage.templates import HIDDEN
from treesearch.models.usage import StoredItem

_MAX_LISTED = 20


class UsageReader:
    def __init__(self, database: Path) -> None:
        self._database = database

    def stored_by_trees(self, hidden: bool) -> set[str]:
        """The blobs that the nodes of users' trees stored, or those of builds' trees."""
        sql = """select digest from blobs join nodes on nodes.id = owner
            where tree in (select id from trees where (name glob ?) = ?)"""
        with closing(self._connect()) as db:
            return {digest for (digest,) in db.execute(sql, (f"{HIDDEN}*", hidden))}

    def tree_bytes(self, hidden: bool) -> dict[str, int]:
        """By project."""
        sql = "select project, sum(bytes) from trees where (name glob ?) = ? group by project"
        with closing(self._connect()) as db:
            return dict(db.execute(sql, (f"{HIDDEN}*", hidden)))

    def largest(self, project: str | None) -> list[StoredItem]:
        """Of one project, or of all."""
        sql = f"""select * from (select project, 'tree', name, bytes from trees
            union all select project, 'template', name, {KEPT_BY_TEMPLATE} from templates where current)
            where project = coalesce(?, project) and project != '' and name not glob ? order by bytes desc limit ?"""
        with closing(self._connect()) as db:
            rows = db.execute(sql, (project, f"{HIDDEN}*", _MAX_LISTED))
            return [StoredItem(**dict(zip(StoredItem.model_fields, row, strict=True))) for row in rows]

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(f"{self._database.as_uri()}?mode=ro", uri=True)
