"""The nodes' records."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from storage.errors import NewerFormat
from treesearch.errors import Damaged, Incompatible, InvalidRequest, NodeLost, NodePruned, NotFound
from treesearch.lineage.blobs import BlobTable
from treesearch.lineage.database import AMONG, Database, Row, listed, new_id, remembered
from treesearch.lineage.events import EventLog
from treesearch.lineage.large_values import PACKED, LargeValues, packed_column, unpacked, whole
from treesearch.lineage.leases import LeaseTable
from treesearch.lineage.listing import Listing
from treesearch.lineage.requests import RequestDeltas
from treesearch.models.actions import ActionOptions, Observation
from treesearch.models.fields import MAX_METADATA, EncodedJson, encoded
from treesearch.models.records import NodeRecord, Size, Timings
from treesearch.models.sizes import json_size
from vmm.manifest import Manifest, newer_format

JOINED = "nodes join node_payloads using (seq) left join saved_trees using (tree)"
WHOLE = f"*, {PACKED} from {JOINED}"
SELECT_REQUEST = f"select parent, observation, {packed_column('observation')} from {JOINED} where id = ?"
PAGE_BYTES = 4 << 20
"""A page ends with the node that takes its JSON to this size."""
_ROW_BYTES = 600
"""About what a node's other fields take."""
_JSON = "action", "observation", "size", "timings", "scores", "metadata"
_SCORE = "coalesce(reward, total / nullif(visits, 0), estimate)"


@dataclass(frozen=True)
class NodeHeader:
    """All that the verbs need to know of a node, without the large parts of its record."""

    id: str
    tree: str
    depth: int
    state: str
    terminal: str | None

    def require_ready(self) -> None:
        if self.state == "lost":
            raise NodeLost(f"node {self.id} was lost with its host before it was uploaded; expand an ancestor again")
        if self.state != "ready":
            raise NodePruned(f"node {self.id} is pruned, so it has no snapshot; use another node")


@dataclass
class NewNode:
    manifest: Manifest
    blobs: list[str] = field(default_factory=list)
    size: Size = field(default_factory=Size)
    timings: Timings = field(default_factory=Timings)
    action: dict[str, Any] | None = None
    observation: Observation | None = None
    options: ActionOptions = field(default_factory=ActionOptions)


class NodeTable:
    def __init__(self, db: Database, events: EventLog, blobs: BlobTable) -> None:
        self._db, self._events, self._blobs = db, events, blobs
        self.leases, self.large = LeaseTable(), LargeValues(db)
        self._requests = RequestDeltas(lambda node: db.row(SELECT_REQUEST, node))

    @remembered
    def header(self, node: str) -> NodeHeader:
        return NodeHeader(**self._row("id, tree, depth, state, terminal from nodes", node))

    @remembered
    def manifest(self, node: str) -> Manifest:
        self.header(node).require_ready()
        return read_manifest(
            self._db.value("select manifest from nodes join node_payloads using (seq) where id = ?", node)
        )

    def manifests(self, nodes: Iterable[str]) -> dict[str, Manifest]:
        rows = self._db.rows(f"select id, manifest from {JOINED} where id {AMONG}", listed(nodes))
        return {row["id"]: read_manifest(row["manifest"]) for row in rows}

    def get(self, node: str, keep_encoded: bool = False, with_request: bool = True) -> NodeRecord:
        """With `keep_encoded`, its metadata is `EncodedJson`, which whoever sends the record on has to parse."""
        row = self._row(WHOLE, node)
        row = whole_row(row, self._requests) if with_request else row | whole(row)
        if not keep_encoded:
            return self._record(row)
        metadata = EncodedJson(row["metadata"].encode())
        return self._record(row | {"metadata": "{}"}).model_copy(update={"metadata": metadata})

    def children(self, node: str) -> Listing[NodeRecord]:
        """Oldest first."""
        children = self._db.values("select id from nodes where parent = ? order by seq", self.header(node).id)
        return Listing(self.get, children)

    def page(self, tree: str, after: int, limit: int) -> tuple[list[NodeRecord], int | None]:
        """Some of a tree's nodes, oldest first, and the `after` of the next page if there may be one."""
        nodes, room = [], PAGE_BYTES
        for row in self._db.each(f"select {WHOLE} where tree = ? and seq > ? order by seq", tree, after):
            nodes.append(self._record(row := whole_row(row, self._requests)))
            room -= _ROW_BYTES + sum(len(row[name].encode()) for name in _JSON)
            if room <= 0 or len(nodes) == limit:
                return nodes, row["seq"]
        return nodes, None

    def by_key(self, tree: str, key: str, keep_encoded: bool = False) -> NodeRecord | None:
        node = self._db.value("select id from nodes where tree = ? and key = ?", tree, key)
        return self.get(node, keep_encoded) if node else None

    def is_uploaded(self, node: str) -> bool:
        return bool(self._row("seq <= saved_seq as saved from nodes left join saved_trees using (tree)", node)["saved"])

    def ready(self) -> list[str]:
        return self._db.values("select id from nodes where state = 'ready'")

    def ready_among(self, nodes: Iterable[str]) -> set[str]:
        return set(self._db.values(f"select id from nodes where id {AMONG} and state = 'ready'", listed(nodes)))

    def ids(self, tree: str, only_ready: bool = False) -> set[str]:
        sql = "select id from nodes where tree = ? and (state = 'ready' or not ?)"
        return set(self._db.values(sql, tree, only_ready))

    def protected(self, tree: str) -> set[str]:
        """Those that are pinned, a sandbox's current node or a named snapshot."""
        sql = """select id from nodes where tree = ?1 and pinned
            union select node from sandboxes where tree = ?1 union select node from snapshots where tree = ?1"""
        return set(self._db.values(sql, tree))

    def best_first(self, tree: str, best: str | None) -> list[str]:
        """The ready nodes that have a score. Among equals, `best` comes first."""
        sql = f"""select id from nodes where tree = ? and state = 'ready' and {_SCORE} is not null
            order by {_SCORE} desc, id is ? desc, depth desc, seq"""
        return self._db.values(sql, tree, best)

    def sizes_worst_first(self, tree: str, records: bool = False) -> dict[str, int]:
        """The bytes that each ready node stored. Those without a score come first.

        With `records`, large values count too, and before all others come the nodes that have only a record left.
        """
        large = "(select total(length(data)) from large_values where seq = nodes.seq)" if records else "0"
        sql = f"""select id, stored * (state = 'ready') + {large} as size from nodes
            where tree = ? and (state = 'ready' or ?) order by state = 'ready', {_SCORE}, visits, seq"""
        return {row["id"]: int(row["size"]) for row in self._db.each(sql, tree, records)}

    def add(self, tree: str, parent: NodeHeader | None, new: NewNode, node: str | None = None) -> str:
        self._insert(tree, parent, new, node := node or new_id())
        self._count(tree, {node: (parent, new)})
        return node

    def add_children(self, children: list[tuple[NodeHeader, NewNode]]) -> list[NodeRecord]:
        """Their records, which keep metadata that came as `EncodedJson` so."""
        by_tree: dict[str, dict[str, tuple[NodeHeader | None, NewNode]]] = defaultdict(dict)
        records = []
        for parent, new in children:
            row = self._insert(parent.tree, parent, new, node := new_id())
            by_tree[parent.tree][node] = parent, new
            fields = {"action": new.action, "observation": new.observation, "size": new.size, "timings": new.timings}
            records.append(record := NodeRecord(**row, **fields, state="ready"))
            record.metadata = new.options.metadata or {}
        for tree, added in by_tree.items():
            self._count(tree, added)
        return records

    def _insert(self, tree: str, parent: NodeHeader | None, new: NewNode, node: str) -> Row:
        options = new.options
        row: Row = {
            "id": node,
            "tree": tree,
            "parent": parent and parent.id,
            "depth": parent.depth + 1 if parent else 0,
        }
        row |= {"key": options.key, "stored": new.size.stored, "prior": options.prior, "created": time.time()}
        seq = self._db.insert("nodes", **row)
        texts = {
            "action": json.dumps(new.action),
            "observation": self._requests.dump(tree, row["parent"], new.observation) if new.observation else "null",
            "metadata": encoded(options.metadata or {}).decode(),
        }
        self._db.insert(
            "node_payloads",
            seq=seq,
            manifest=new.manifest.model_dump_json(),
            size=new.size.model_dump_json(),
            timings=new.timings.model_dump_json(),
            **{name: self.large.put(tree, seq, name, text) for name, text in texts.items()},
        )
        self._blobs.add(node, new.blobs)
        return row

    def _count(self, tree: str, added: dict[str, tuple[NodeHeader | None, NewNode]]) -> None:
        """In the tree's totals and its events."""
        depths, made = [parent.depth + 1 for parent, _ in added.values() if parent], [new for _, new in added.values()]
        seconds = sum(new.timings.restore_ms + new.timings.run_ms + new.timings.capture_ms for new in made) / 1000
        stored, cost = sum(new.size.stored for new in made), sum(new.options.cost or 0 for new in made)
        sql = """update trees set nodes = nodes + ?, depth = max(depth, ?), seconds = seconds + ?, bytes = bytes + ?,
            cost = cost + ? where id = ?"""
        self._db.run(sql, len(depths), max(depths, default=0), seconds, stored, cost, tree)
        events = (("node", node, json.dumps({"parent": parent and parent.id})) for node, (parent, _) in added.items())
        self._events.add_many(tree, events)

    def update(self, node: NodeHeader, changes: dict[str, Any]) -> None:
        """`scores` and `metadata` are merged, or cleared by None. The rest replace their columns."""
        columns = dict(changes)
        if "scores" in changes:
            row = self._row(f"seq, scores from {JOINED}", node.id)
            self._db.update("node_payloads", "seq", row["seq"], scores=merged(row["scores"], columns.pop("scores")))
        if "metadata" in changes:
            row = self._row(f"seq, metadata, {packed_column('metadata')} from {JOINED}", node.id)
            text = merged(unpacked(row["packed_metadata"], row["metadata"]), columns.pop("metadata"))
            held = self.large.replace(node.tree, row["seq"], "metadata", text)
            self._db.update("node_payloads", "seq", row["seq"], metadata=held)
        self._db.update("nodes", "id", node.id, **columns)
        self._events.add(node.tree, "update", node.id, **columns, changed=sorted(changes))

    def drop_snapshots(self, tree: str, nodes: set[str], lost: bool = False) -> int:
        """Returns the bytes that they had stored, which the tree no longer counts. A lost node frees its key."""
        stored = self._db.value(f"select total(stored) from nodes where id {AMONG}", listed(nodes))
        self._db.run("update trees set bytes = max(0, bytes - ?) where id = ?", int(stored), tree)
        change = "state = 'lost', key = null" if lost else "state = 'pruned'"
        self._db.run(f"update nodes set {change} where id {AMONG}", listed(nodes))
        self._events.add(tree, "lost" if lost else "prune", nodes=sorted(nodes))
        return int(stored)

    def purge(self, tree: str, nodes: set[str]) -> int:
        """Returns the bytes of their large values, which the tree no longer counts."""
        self._db.run(f"update nodes set link = null where link {AMONG}", listed(nodes))
        size = self.large.uncount(tree, nodes)
        self._db.run(f"delete from nodes where id {AMONG}", listed(nodes))
        self._events.add(tree, "purge", nodes=sorted(nodes))
        return size

    def _row(self, columns_from: str, node: str) -> Row:
        # The rows of a large tree outlast it for a moment.
        if row := self._db.row(f"select {columns_from} where id = ? and tree in (select id from trees)", node):
            return row
        raise NotFound(f"there is no node {node!r}")

    def _record(self, row: Row) -> NodeRecord:
        return NodeRecord(**record_fields(row), pending=self.leases.pending(row["id"]))


def whole_row(row: Row, requests: RequestDeltas) -> Row:
    """A row of `WHOLE`, with all of each field's JSON."""
    row = row | whole(row)
    return row | {"observation": requests.whole(row)}


def record_fields(row: Row) -> Row:
    """From a row of `JOINED`. Without `whole_row` on top of it, a large value is only its summary."""
    value = row["total"] / row["visits"] if row["visits"] else None
    parsed = {name: json.loads(row[name]) for name in _JSON}
    return row | parsed | {"value": value, "uploaded": row["seq"] <= (row["saved_seq"] or 0)}


def read_manifest(text: str) -> Manifest:
    try:
        return Manifest.model_validate_json(text)
    except ValidationError as error:
        if found := newer_format(error):
            raise Incompatible(str(NewerFormat("a snapshot", found))) from None
        raise Damaged("a snapshot's manifest in the database is malformed; restore the data directory") from error


def merged(stored: str, changes: dict[str, Any] | None) -> str:
    whole = {} if changes is None else json.loads(stored) | changes
    if json_size(whole) > MAX_METADATA:
        raise InvalidRequest(f"metadata is limited to {MAX_METADATA >> 20} MiB of JSON in all; clear some first")
    return to_json(whole).decode()
