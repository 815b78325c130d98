"""Who this server is to the repository, and how much of each tree the repository has."""

from dataclasses import dataclass

from treesearch.lineage import changes
from treesearch.lineage.bulk import BATCH
from treesearch.lineage.changes import Changes, Position
from treesearch.lineage.database import Database, new_id, remembered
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
    project: str


class ReplicationState:
    def __init__(self, db: Database) -> None:
        self._db = db

    @property
    def server(self) -> str:
        """The random name that this data directory goes by."""
        return str(self._db.value("select server from identity"))

    def rename_server(self) -> None:
        self._db.run("update identity set server = ?", new_id())

    @property
    def repository(self) -> str | None:
        """The id of the one that this data directory is bound to."""
        return self._db.value("select repository from identity") or None

    def bind(self, repository: str) -> None:
        self._db.run("update identity set repository = ?", repository)

    def read(self, tree: str, after_cursor: int | None = None) -> Changes:
        """It takes many queries, so call it inside `Lineage.read`."""
        return changes.read(self._db, tree, after_cursor)

    def apply(self, tree: str, project: str, name: str, number: int, entry: Changes) -> None:
        """Follow an entry of the tree's log."""
        changes.apply(self._db, tree, project, name, entry)
        self.reach(tree, number, bool(entry.template))

    def reach(self, tree: str, entry: int, whole: bool) -> None:
        """Note that the tree is as that entry of its log leaves it."""
        self.advance(tree, entry, whole, changes.position(self._db, tree))

    def name_and_size(self, tree: str) -> tuple[str | None, int]:
        """A deleted tree has no name. The size is in nodes."""
        row = self._db.row("select name, nodes from trees where id = ?", tree)
        return (row["name"], row["nodes"]) if row else (None, 0)

    def is_deleted(self, tree: str) -> bool:
        return not self._db.value("select 1 from trees where id = ?", tree)

    def nodes(self) -> list[str]:
        """Of every tree that has a log."""
        return self._db.values("select id from nodes join saved_trees using (tree)")

    def newer_nodes(self, saved: ReplicationRow) -> list[str]:
        return self._db.values("select id from nodes where tree = ? and seq > ?", saved.tree, saved.saved_seq)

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

    def is_behind(self, tree: str) -> bool:
        """Whether `behind` lists it."""
        name, _ = self.name_and_size(tree)
        return not (name.startswith(HIDDEN) or self.is_current(tree)) if name else bool(self.find(tree))

    @remembered
    def is_current(self, tree: str) -> bool:
        sql = """select 1 from saved_trees where tree = ?1 and entries
            and not exists (select 1 from unsaved where tree = ?1)"""
        return bool(self._db.value(sql, tree))

    def has_many_changes(self, saved: ReplicationRow) -> bool:
        """Whether reading them would hold up the event loop. For a few, a thread and its connection cost far more."""
        rows = "select id from unsaved where tree = ?1 limit ?3"
        sql = f"""select (select count(*) from ({rows}))
            + (select count(*) from (select 1 from events where tree = ?1 and cursor > ?2 limit ?3))
            + (select total(length(data)) / 8192 from ({rows})
                cross join nodes using (id) cross join large_values using (seq)) >= ?3"""
        return bool(self._db.value(sql, saved.tree, saved.saved_cursor, BATCH))

    def begin(self, tree: str, log: str, project: str, name: str) -> None:
        self.end(tree)
        self._db.insert("saved_trees", tree=tree, log=log, project=project, log_name=name)

    def begin_new_log(self, saved: ReplicationRow, rename: bool) -> None:
        """For a tree whose log another server has changed or deleted."""
        log = new_id()
        self.begin(saved.tree, log, saved.project, f"{saved.log_name[:190]}~{log[:6]}" if rename else saved.log_name)

    def advance(self, tree: str, entry: int, whole: bool, position: Position) -> None:
        reached = {"entries": entry + 1, "saved_seq": position.seq, "saved_cursor": position.cursor}
        self._db.update("saved_trees", "tree", tree, **reached | ({"whole_entry": entry} if whole else {}))
        self._db.run("delete from unsaved where tree = ? and mark <= ?", tree, position.mark)

    def end(self, tree: str) -> None:
        self._db.run("delete from saved_trees where tree = ?", tree)
        self._db.run("delete from unsaved where tree = ?", tree)
