"""Who stored each blob, so that a prune looks only at what the pruned nodes stored and at who may still need it.

A node that borrows a layer counts as having stored it too.
"""

from collections.abc import Iterable

from treesearch.lineage.database import AMONG, Database, listed

_OWNER_IS_LIVE = """(exists (select 1 from nodes where id = owner and state = 'ready')
    or exists (select 1 from templates where id = owner))"""


class BlobTable:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, owner: str, digests: Iterable[str]) -> None:
        self._db.run("insert or ignore into blobs select ?, value from json_each(?)", owner, listed(digests))

    def all(self) -> set[str]:
        return set(self._db.values("select distinct digest from blobs"))

    def of(self, owners: Iterable[str]) -> set[str]:
        return set(self._db.values(f"select digest from blobs where owner {AMONG}", listed(owners)))

    def owners(self, digests: Iterable[str]) -> set[str]:
        return set(self._db.values(f"select owner from blobs where digest {AMONG}", listed(digests)))

    def unowned(self, digests: set[str], doomed: Iterable[str] = ()) -> set[str]:
        """Those that no ready node and no template stored, apart from the `doomed`."""
        # One live owner is enough, and a layer may have thousands.
        sql = f"""select wanted.value from json_each(?) as wanted where not exists (
            select 1 from blobs where digest = wanted.value and owner not {AMONG} and {_OWNER_IS_LIVE})"""
        return set(self._db.values(sql, listed(digests), listed(doomed)))

    def remove(self, digests: Iterable[str]) -> None:
        """Forget blobs that were deleted. One that a new node has stored again since stays that node's."""
        self._db.run(f"delete from blobs where digest {AMONG} and not {_OWNER_IS_LIVE}", listed(digests))
