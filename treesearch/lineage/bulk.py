"""Adding and deleting a large tree a batch at a time, since a transaction holds up the event loop.

Its row in `trees` comes last and goes first, so the tree itself still appears and vanishes at once. Without it, its
other rows are orphans, which nobody can look up. Hold the deletion lock, or `gc` takes them for a crash's.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

from treesearch.lineage import changes
from treesearch.lineage.changes import Changes
from treesearch.lineage.database import AMONG, Database, Row, listed, new_id
from treesearch.lineage.large_values import LargeValues, Packed
from treesearch.lineage.nodes import read_manifest
from vmm.manifest import Manifest

T = TypeVar("T")

BATCH = 1000
"""The rows that one transaction changes."""
_ROW_BYTES = 8 << 10
"""So much of a large value counts as one more row."""
_LARGE_TABLES = {"events": "cursor", "backups": "key", "nodes": "seq"}
"""With their keys. Nodes go last, since orphans are found by them."""
_ROWS = "purged", "nodes", "payloads", "blobs", "backups", "events"
"""The fields of `Changes` that grow with a tree, in the order that they are applied in."""


class BulkRows:
    def __init__(self, db: Database, path: Path) -> None:
        self._db, self._path = db, path

    def is_large(self, tree: str) -> bool:
        return bool(self._db.value("select nodes > ? from trees where id = ?", BATCH, tree))

    def orphaned_trees(self) -> list[str]:
        return self._db.values("select tree from nodes except select id from trees")

    def newest_first(self, nodes: Iterable[str]) -> list[str]:
        """So a child comes before its parent."""
        return self._db.values(f"select id from nodes where id {AMONG} order by seq desc", listed(nodes))

    def in_tree(self, tree: str, nodes: Iterable[str]) -> set[str]:
        """The `+` keeps SQLite from walking the whole tree by its index."""
        return set(self._db.values(f"select id from nodes where id {AMONG} and +tree = ?", listed(nodes), tree))

    def snapshots_from_now_on(self) -> Callable[[], list[Manifest]]:
        """A function that lists those of the nodes and templates that have been added since this call."""
        seq, known = self._db.value("select max(seq) from nodes") or 0, self._db.values("select id from templates")
        sql = f"""select manifest from nodes join node_payloads using (seq) where seq > ? and state = 'ready'
            union all select manifest from templates where id not {AMONG}"""
        return lambda: [*map(read_manifest, self._db.values(sql, seq, listed(known)))]

    async def orphan(self, tree: str) -> None:
        """Delete a tree, but for the rows that are left to `delete_orphans`."""
        sql = """select t.name, k."from" as owner from sqlite_master as t, pragma_foreign_key_list(t.name) as k
            where t.type = 'table' and k."table" = 'trees'"""
        with self._without_cascades() as db:
            async with db.writing():
                for table in db.rows(sql):
                    if table["name"] not in _LARGE_TABLES:
                        db.run(f"delete from {table['name']} where {table['owner']} = ?", tree)
                db.run("delete from trees where id = ?", tree)

    async def delete_orphans(self, tree: str) -> None:
        if self._db.value("select 1 from trees where id = ?", tree):
            return
        for table, key in _LARGE_TABLES.items():
            batch = f"select {key} from {table} where tree = ?1 limit {BATCH}"
            while self._db.values(batch, tree):
                async with self._db.writing():
                    self._db.run(f"delete from {table} where tree = ?1 and {key} in ({batch})", tree)

    async def preload(self, tree: str, project: str, log: list[Changes]) -> tuple[list[Changes], int]:
        """Add a large tree's rows as orphans. Returns the entries that do the rest, and the bytes of large values."""
        await self.delete_orphans(tree)
        if sum(map(_size, log)) <= BATCH:
            return log, 0
        large_bytes = 0
        with self._without_cascades() as db:
            for run in runs(enumerate(piece for entry in log for piece in _pieces(entry))):
                async with db.writing():
                    for _, piece in run:
                        _apply_without_cascades(db, tree, project, piece)
                    large_bytes += LargeValues(db).of_tree(tree)
                    db.run("delete from trees where id = ?", tree)
        payload = next(entry.tree_payload for entry in reversed(log) if entry.tree_payload)
        return [Changes(tree=log[-1].tree, template=log[0].template, tree_payload=payload)], large_bytes

    def finish(self, tree: str, project: str, name: str, entries: list[Changes], large_bytes: int) -> None:
        """Make the tree appear, given what `preload` returned."""
        for entry in entries:
            changes.apply(self._db, tree, project, name, entry)
        LargeValues(self._db).count(tree, large_bytes)

    @contextmanager
    def _without_cascades(self) -> Iterator[Database]:
        with closing(Database(self._path, second=True)) as db:
            db.run("pragma foreign_keys = off")
            yield db


def batches(items: Iterable[T], weight: int = 1) -> Iterator[list[T]]:
    each = iter(items)
    return iter(lambda: list(islice(each, max(1, BATCH // weight))), [])


def runs(entries: Iterable[tuple[int, Changes]]) -> Iterator[list[tuple[int, Changes]]]:
    """Successive entries that together make about a batch."""
    run, size = [], 0
    for number, entry in entries:
        run.append((number, entry))
        if (size := size + 1 + _size(entry)) >= BATCH:
            yield run
            run, size = [], 0
    if run:
        yield run


def _apply_without_cascades(db: Database, tree: str, project: str, piece: Changes) -> None:
    purged = db.values(f"select seq from nodes where id {AMONG} and +tree = ?", listed(piece.purged), tree)
    changes.apply(db, tree, project, new_id(), piece)
    for table in ("node_payloads", "large_values") if purged else ():
        db.run(f"delete from {table} where seq {AMONG}", listed(purged))


def _size(entry: Changes) -> int:
    return sum(len(getattr(entry, field)) for field in _ROWS) + sum(map(_extra_rows, entry.payloads.values()))


def _extra_rows(payload: Row) -> int:
    return sum(len(value.data) for value in payload.values() if isinstance(value, Packed)) // _ROW_BYTES


def _pieces(entry: Changes) -> Iterator[Changes]:
    for field in _ROWS:
        rows = getattr(entry, field)
        heaviest = 1 + max(map(_extra_rows, rows.values() if field == "payloads" else ()), default=0)
        for batch in batches(rows.items() if isinstance(rows, dict) else rows, heaviest):
            yield Changes.model_validate({"tree": entry.tree, field: type(rows)(batch)})
