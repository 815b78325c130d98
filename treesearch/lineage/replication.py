"""How much of each tree the repository has."""

from dataclasses import dataclass

from treesearch.lineage.changes import Position
from treesearch.lineage.database import Database, new_id
from treesearch.lineage.templates import HIDDEN


@dataclass(frozen=True)
class ReplicationRow:
    tree: str
    log: str
    """The tree's id in the repository. It differs from `tree` once this copy has parted from another server's."""
    log_name: str
    entries: int
    whole_entry: int
    saved_seq: int
    saved_cursor: int


class ReplicationState:
    def __init__(self, db: Database) -> None:
        self._db = db

    def find(self, tree: str) -> ReplicationRow | None:
        row = self._db.row("select * from saved_trees where tree = ?", tree)
        return ReplicationRow(**row) if row else None

    def known(self) -> set[str]:
        """The ids in the repository that this server has a tree for, or has yet to delete."""
        return set(self._db.values("select log from saved_trees union select id from trees"))

    def behind(self) -> list[str]:
        """The trees that are new, changed or deleted since they were saved. Builds' caches stay on their host."""
        return self._db.values(
            """select id from trees where name not glob ? and id not in (select tree from saved_trees where entries)
            union select tree from saved_trees where tree not in (select id from trees)
            union select tree from unsaved""",
            f"{HIDDEN}*",
        )

    def is_current(self, tree: str) -> bool:
        sql = """select 1 from saved_trees where tree = ?1 and entries
            and not exists (select 1 from unsaved where tree = ?1)"""
        return bool(self._db.value(sql, tree))

    def begin(self, tree: str, log: str, name: str) -> None:
        self.end(tree)
        self._db.insert("saved_trees", tree=tree, log=log, log_name=name)

    def part(self, saved: ReplicationRow, rename: bool) -> None:
        """Go on in a new log."""
        log = new_id()
        self.begin(saved.tree, log, f"{saved.log_name[:190]}~{log[:6]}" if rename else saved.log_name)

    def advance(self, tree: str, entry: int, whole: bool, position: Position) -> None:
        reached = {"entries": entry + 1, "saved_seq": position.seq, "saved_cursor": position.cursor}
        self._db.update("saved_trees", "tree", tree, **reached | ({"whole_entry": entry} if whole else {}))
        self._db.run("delete from unsaved where tree = ? and mark <= ?", tree, position.mark)

    def end(self, tree: str) -> None:
        self._db.run("delete from saved_trees where tree = ?", tree)
        self._db.run("delete from unsaved where tree = ?", tree)
