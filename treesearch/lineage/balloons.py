"""The templates and trees whose guests have a balloon that is open to CVE-2026-122192."""

import sqlite3
from contextlib import closing
from pathlib import Path

from treesearch.lineage.nodes import read_manifest
from treesearch.lineage.templates import HIDDEN

# One manifest of each kind. The build cache is left out, since only its disks are ever used again.
_KINDS = """select name, manifest from ({}) where instr(name, ?) != 1
    group by name, json_extract(manifest, '$.signature.monitor', '$.signature.version', '$.balloon')"""
# The server renews the templates that are not `derived`.
_TEMPLATES = "select name, manifest from templates where current and derived"
# A sandbox that was rebooted has left its tree's balloon behind, but a clean grader starts from the template.
_TREES = """select name, manifest from trees join nodes on tree = trees.id join node_payloads using (seq)
    where state = 'ready'
    union all select trees.name, manifest from trees join templates on templates.id = template"""


def with_unsafe_balloons(database: Path) -> tuple[list[str], list[str]]:
    """The names of the templates, and of the trees. It writes nothing, and a server may be running."""
    # With no server there is no log, and SQLite would leave a new one behind even to read.
    mode = "mode=ro" if database.with_name(f"{database.name}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{database.absolute().as_uri()}?{mode}", uri=True)) as db:

        def names(rows: str) -> list[str]:
            kinds = db.execute(_KINDS.format(rows), [HIDDEN])
            return sorted({name for name, manifest in kinds if read_manifest(manifest).has_unsafe_balloon})

        return names(_TEMPLATES), names(_TREES)
