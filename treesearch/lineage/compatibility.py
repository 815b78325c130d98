"""What a data directory's snapshots ask of a host: their monitors and their balloons. Only manifests record that."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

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

# One manifest of each kind. The build cache is left out, since only its disks are ever used again.
_KINDS = """select name, manifest from ({}) where instr(name, ?) != 1
    group by name, json_extract(manifest, '$.signature.monitor', '$.signature.version', '$.balloon')"""
# The server renews the templates that are not `derived`.
_TEMPLATES = "select name, manifest from templates where current and derived"
# A sandbox that was rebooted has left its tree's balloon behind, but a clean grader starts from the template.
_TREES = """select name, manifest from trees join nodes on tree = trees.id join node_payloads using (seq)
    where state = 'ready'
    union all select trees.name, manifest from trees join templates on templates.id = template"""


def stored(db: Database) -> StoredSnapshots:
    counted = [(_compatibility(row["manifest"]), row["count"]) for row in db.rows(_NEEDED, HIDDEN)]
    base = db.value("select manifest from templates where current and name = 'base'")
    readable = [(compatibility, count) for compatibility, count in counted if compatibility]
    return StoredSnapshots(readable, _compatibility(base or ""))


def _compatibility(manifest: str) -> Compatibility | None:
    with suppress(TreesearchError):  # A damaged one is for `treesearch check` to report, and must not stop a start.
        return read_manifest(manifest).compatibility
    return None


def with_unsafe_balloons(database: Path) -> tuple[list[str], list[str]]:
    """The names of the templates, and of the trees. It writes nothing, and a server may be running."""
    # With no server there is no log, and SQLite would leave a new one behind even to read.
    mode = "mode=ro" if database.with_name(f"{database.name}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{database.absolute().as_uri()}?{mode}", uri=True)) as db:

        def names(rows: str) -> list[str]:
            kinds = db.execute(_KINDS.format(rows), [HIDDEN])
            return sorted({name for name, manifest in kinds if read_manifest(manifest).has_unsafe_balloon})

        return names(_TEMPLATES), names(_TREES)
