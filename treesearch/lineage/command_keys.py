"""The keys of a sandbox's commands. Each is stored with the node that first holds the command's effects."""

from dataclasses import dataclass

from treesearch.lineage.database import Database
from treesearch.lineage.graph import Graph

MAX_KEYS, MAX_RESULT_BYTES = 1000, 16 << 20
"""For each sandbox. The oldest go first."""


@dataclass
class KeyedCommand:
    key: str
    digest: str
    """Of its action."""
    finished: bool = False
    result: bytes | None = None
    """Its observation as compressed JSON, while that is kept."""


class CommandKeys:
    def __init__(self, db: Database, graph: Graph) -> None:
        self._db, self._graph = db, graph

    def find(self, sandbox: str, key: str, node: str) -> KeyedCommand | None:
        """Only if `node` has its effects, so a rollback hides a key, and a rollback forward brings it back."""
        sql = "select seq, node from command_keys where sandbox = ? and key = ? order by seq desc"
        rows = self._db.rows(sql, sandbox, key)
        path = set(self._graph.path(node) if rows else ())
        seq = next((row["seq"] for row in rows if row["node"] in path), None)
        found = self._db.row("select key, digest, finished, result from command_keys where seq = ?", seq)
        return KeyedCommand(**found) if found else None

    def add(self, sandbox: str, node: str, commands: list[KeyedCommand]) -> None:
        new = [each for each in commands if each.finished or not self.find(sandbox, each.key, node)]
        for command in new:
            self._db.insert("command_keys", sandbox=sandbox, node=node, **vars(command))
        if new:
            latest = """select seq, count(*) over newer as place, total(length(result)) over newer as size
                from command_keys where sandbox = ? window newer as (order by seq desc)"""
            beyond = f"seq in (select seq from ({latest}) where"
            self._db.run(f"delete from command_keys where {beyond} place > ?)", sandbox, MAX_KEYS)
            sql = f"update command_keys set result = null where result is not null and {beyond} size > ?)"
            self._db.run(sql, sandbox, MAX_RESULT_BYTES)
