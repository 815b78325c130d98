"""What builds keep: their steps, as the nodes of hidden trees, and the templates that were made with `cached`."""

from treesearch.lineage.database import Database, Row
from treesearch.lineage.templates import FORM_OF, HIDDEN

_CACHED = "json_extract(metadata, '$.cached')"


class BuildCacheTable:
    """Of one project. A cache that all shared would tell each what the others have built."""

    def __init__(self, db: Database, project: str) -> None:
        self._db, self._project = db, project

    def trees(self) -> dict[str, bool]:
        """Each hidden tree, and whether it began with a cached template that has since lost its name."""
        sql = f"""select trees.id, not current and {_CACHED} as orphaned
            from trees join templates on templates.id = trees.template where trees.project = ? and trees.name glob ?"""
        return {row["id"]: bool(row["orphaned"]) for row in self._db.rows(sql, self._project, f"{HIDDEN}*")}

    def steps(self) -> list[Row]:
        """The `id` and `tree` of each, and whether a `cached` build made it. Newest first."""
        sql = f"""select id, tree, {_CACHED} as cached from nodes join node_payloads using (seq)
            where tree in (select id from trees where project = ? and name glob ?) order by seq desc"""
        return self._db.rows(sql, self._project, f"{HIDDEN}*")

    def steps_of_templates(self) -> list[str]:
        sql = "select value from templates, json_each(metadata, '$.steps') where project = ? and current"
        return self._db.values(sql, self._project)

    def free_key(self, tree: str, key: str) -> None:
        self._db.run("update nodes set key = null where tree = ? and key = ?", tree, key)

    def versions(self) -> set[str]:
        """The ids of the cached templates, with or without a name."""
        return set(self._db.values(f"select id from templates where project = ? and {_CACHED}", self._project))

    def last_used(self) -> dict[str, float]:
        """By name, when each cached template was made or a tree of it last changed."""
        sql = f"""select name, max(created, coalesce((select max(updated) from trees where template in
                (select id from templates where project = ?1 and own.id in (id, {FORM_OF}))), 0))
            as used from templates as own where project = ?1 and current and {_CACHED}"""
        return {row["name"]: row["used"] for row in self._db.rows(sql, self._project)}
