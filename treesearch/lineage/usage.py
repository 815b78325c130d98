"""Who stores what. These go through whole tables, so they are for `Lineage.read`."""

from treesearch.lineage.database import Database
from treesearch.lineage.projects import KEPT_BY_TEMPLATE
from treesearch.lineage.templates import FORM_OF, HIDDEN
from treesearch.models.projects import ProjectRecord
from treesearch.models.usage import ProjectUsage, StoredItem

_MAX_LISTED = 20


class UsageQueries:
    def __init__(self, db: Database) -> None:
        self._db = db

    def stored_by_trees(self, hidden: bool) -> set[str]:
        """The blobs that the nodes of users' trees stored, or those of builds' trees."""
        sql = """select digest from blobs join nodes on nodes.id = owner
            where tree in (select id from trees where (name glob ?) = ?)"""
        return set(self._db.values(sql, f"{HIDDEN}*", hidden))

    def of_project(self, project: ProjectRecord) -> ProjectUsage:
        sql = "select coalesce(sum(bytes), 0) from trees where project = ? and (name glob ?) = ?"
        trees, builds = (self._db.value(sql, project.name, f"{HIDDEN}*", hidden) for hidden in (False, True))
        rest = project.bytes - trees - builds
        return ProjectUsage(**dict(project), tree_bytes=trees, build_cache_bytes=builds, template_bytes=rest)

    def largest(self, project: str | None) -> list[StoredItem]:
        """Of one project, or of all."""
        sql = f"""select * from (select project, 'tree' as kind, name, bytes from trees
            union all select project, 'template', name, ({KEPT_BY_TEMPLATE})
                + (select coalesce(sum(stored), 0) from templates where project = own.project and {FORM_OF} = own.id)
            from templates as own where current)
            where project = coalesce(?, project) and project != '' and name not glob ? order by bytes desc limit ?"""
        return [StoredItem(**row) for row in self._db.rows(sql, project, f"{HIDDEN}*", _MAX_LISTED)]
