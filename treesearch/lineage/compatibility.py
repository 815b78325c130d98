"""Which monitors a data directory's snapshots need. Only their manifests record that."""

from contextlib import suppress

from treesearch.errors import TreesearchError
from treesearch.lineage.database import Database
from treesearch.lineage.nodes import read_manifest
from treesearch.lineage.templates import HIDDEN
from vmm.compatibility import Compatibility
from vmm.probe.choice import StoredSnapshots

# A tree's newest snapshot stands for it, which keeps this quick however many nodes there are. The server makes
# `base` and the build cache again by itself, so they bind it to nothing.
_NEEDED = """
select manifest, count(*) as count from (
    select manifest from trees join node_payloads
    on seq = (select seq from nodes where tree = trees.id and state = 'ready' order by seq desc limit 1)
    where instr(name, ?1) != 1
    union all
    select manifest from templates where current and name != 'base' and instr(name, ?1) != 1
) where json_valid(manifest) group by json_extract(manifest, '$.signature')
"""


def stored(db: Database) -> StoredSnapshots:
    counted = [(_compatibility(row["manifest"]), row["count"]) for row in db.rows(_NEEDED, HIDDEN)]
    base = db.value("select manifest from templates where current and name = 'base'")
    return StoredSnapshots(
        [(compatibility, count) for compatibility, count in counted if compatibility], _compatibility(base or "")
    )


def _compatibility(manifest: str) -> Compatibility | None:
    with suppress(TreesearchError):  # A damaged one is for `treesearch check` to report, and must not stop a start.
        return read_manifest(manifest).compatibility
    return None
