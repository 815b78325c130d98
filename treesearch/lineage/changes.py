"""A tree's rows as a value that can leave this database and enter another: all of them, or those that changed."""

import json
from collections import defaultdict
from collections.abc import Iterator
from io import BufferedReader, BytesIO
from typing import Self

import zstandard
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from treesearch.errors import Conflict, NotFound
from treesearch.lineage.blobs import BlobTable
from treesearch.lineage.database import AMONG, Database, Row, listed
from treesearch.lineage.large_values import FIELDS, PACKED, LargeValues, Packed, packed, unpacked

_PAYLOADS = TypeAdapter(dict[str, Row])
_OPENING, _CLOSING = b',"payloads":{\n', b"}}"
_TEMPLATE = "id, name, current, version, manifest, derived, metadata, created"


class Position(BaseModel):
    """How far some changes reach in the database that they came from."""

    server: str = ""
    mark: int = 0
    seq: int = 0
    cursor: int = 0


class Changes(BaseModel):
    tree: Row | None
    """None once it is deleted."""
    position: Position = Position()
    template: Row | None = None
    """Present when these are all of the tree's rows, and not only the changed ones."""
    tree_payload: Row | None = None
    nodes: dict[str, Row] = {}
    """Parents first."""
    purged: list[str] = []
    payloads: dict[str, Row] = {}
    """Large values are `Packed` here, and whole in the JSON."""
    blobs: dict[str, list[str]] = {}
    backups: list[Row] = []
    events: list[Row] = []

    def digests(self) -> set[str]:
        return {digest for digests in self.blobs.values() for digest in digests}

    def ready(self) -> set[str]:
        return {node for node, row in self.nodes.items() if row["state"] == "ready"}

    def dump(self, exclude: tuple[str, ...] = ()) -> bytes:
        """As JSON in a zstd frame. Each payload has a line, so that neither this nor `load` holds them all unpacked."""
        fields = (
            b'"%s":%s' % (name.encode(), _json(value)) for name, value in self if name not in ("payloads", *exclude)
        )
        head = b"{%s%s" % (b",".join(fields), _OPENING)

        def lines() -> Iterator[bytes]:
            yield head
            for at, (node, row) in enumerate(self.payloads.items()):
                texts = {field: unpacked(*value) for field, value in row.items() if isinstance(value, Packed)}
                yield b"%s%s\n" % (b"," if at else b"", _PAYLOADS.dump_json({node: row | texts})[1:-1])
            yield _CLOSING

        # Earlier releases read only a frame that states its size.
        frame = zstandard.ZstdCompressor(write_checksum=True).compressobj(sum(map(len, lines())))
        return b"".join([*map(frame.compress, lines()), frame.flush()])

    @classmethod
    def load(cls, frame: bytes) -> Self:
        """Raises `ValueError` if it is malformed."""
        try:
            return cls._parse(BufferedReader(zstandard.ZstdDecompressor().stream_reader(BytesIO(frame))))
        except (zstandard.ZstdError, TypeError, RecursionError) as error:
            raise ValueError(error) from error

    @classmethod
    def _parse(cls, lines: BufferedReader) -> Self:
        if not (line := lines.readline()).endswith(_OPENING):  # Earlier releases wrote a single line.
            changes = cls.model_validate(_parsed(line + lines.read()))
            changes.payloads = _packed(changes.payloads)
            return changes
        changes = cls.model_validate(_parsed(line + _CLOSING))
        for line in lines:
            if line == _CLOSING:
                return changes
            changes.payloads |= _packed(_PAYLOADS.validate_json(b"{%s}" % line.removeprefix(b",")))
        raise ValueError("it is cut short")


def read(db: Database, tree: str, after_cursor: int | None = None) -> Changes:
    """All of a tree or, given the last event that is saved, what is not. The template's blobs are left out."""
    if not (row := db.row("select * from trees where id = ?", tree)):
        raise NotFound(f"there is no tree {tree!r}")
    changed: dict[str, list[str]] = defaultdict(list)
    if whole := after_cursor is None:
        changed["new"] = db.values("select id from nodes where tree = ?", tree)
        changed["backup"] = db.values("select key from backups where tree = ?", tree)
    else:
        for each in db.rows("select kind, id from unsaved where tree = ?", tree):
            changed[each["kind"]].append(each["id"])

    def of_nodes(columns: str, kind: str) -> Iterator[tuple[str, Row]]:
        sql = f"""select id, {columns} from nodes join node_payloads using (seq)
            where seq in (select seq from nodes where id {AMONG}) order by seq"""
        return ((each.pop("id"), _portable(each)) for each in db.each(sql, listed(changed["new"] + changed[kind])))

    def of_tree(table: str, condition: str = "", *parameters: object) -> list[Row]:
        return [*map(_portable, db.rows(f"select * from {table} where tree = ? {condition}", tree, *parameters))]

    nodes = dict(of_nodes("nodes.*", "node"))
    row["bytes"] = max(0, row["bytes"] - row.pop("large_bytes"))  # Whoever stores the values counts them.
    blobs: dict[str, list[str]] = {owner: [] for owner in changed["new"] + changed["blobs"]}
    for each in db.rows(f"select * from blobs where owner {AMONG}", listed(blobs)):
        blobs[each["owner"]].append(each["digest"])
    return Changes.model_construct(
        tree=_portable(row),
        position=position(db, tree),
        template=db.row(f"select {_TEMPLATE} from templates where id = ?", row["template"]) if whole else None,
        tree_payload=of_tree("tree_payloads")[0] if whole or changed["tree_payload"] else None,
        nodes=nodes,
        purged=[node for node in changed["node"] if node not in nodes],
        payloads={node: _payload(each) for node, each in of_nodes(f"node_payloads.*, {PACKED}", "payload")},
        blobs=blobs,
        backups=of_tree("backups", f"and key {AMONG}", listed(changed["backup"])),
        events=of_tree("events", "and cursor > ? order by cursor", after_cursor or 0),
    )


def position(db: Database, tree: str) -> Position:
    sql = """select server, (select coalesce(max(mark), 0) from unsaved) as mark,
        (select coalesce(max(seq), 0) from nodes where tree = ?1) as seq,
        (select coalesce(max(cursor), 0) from events where tree = ?1) as cursor from identity"""
    [row] = db.rows(sql, tree)
    return Position(**row)


def apply(db: Database, tree: str, project: str, name: str, changes: Changes) -> None:
    """Make or update the tree that has this id, project and name here. The rows themselves name no project."""
    assert changes.tree
    purged, events, large = changes.purged, changes.events, LargeValues(db)
    if changes.template and not db.value("select 1 from templates where id = ?", changes.template["id"]):
        template = {column: changes.template[column] for column in _TEMPLATE.split(", ")}
        db.insert("templates", **template | {"current": False, "derived": False})
    if changes.template and db.value("select 1 from trees where id = ?", tree):
        purged = [node for node in db.values("select id from nodes where tree = ?", tree) if node not in changes.nodes]
        events = events[db.value("select count(*) from events where tree = ?", tree) :]
    counted = {"bytes": changes.tree["bytes"] + large.of_tree(tree), "large_bytes": large.of_tree(tree)}
    _upsert(db, "trees", "id", [changes.tree | {"id": tree, "project": project, "name": name} | counted])
    _upsert(db, "tree_payloads", "tree", [row | {"tree": tree} for row in [changes.tree_payload] if row])
    if db.value(f"select 1 from nodes where id {AMONG} and tree != ?", listed(changes.nodes), tree):
        raise Conflict(f"tree {name!r} shares nodes with another tree here; open it on a server that lacks that one")
    large.uncount(tree, purged)
    db.run(f"delete from nodes where tree = ? and id {AMONG}", tree, listed(purged))
    _upsert(db, "nodes", "id", [row | {"id": node, "tree": tree} for node, row in changes.nodes.items()])

    def stored(node: str, row: Row) -> Row:
        seq = db.value("select seq from nodes where id = ?", node)
        return row | {"seq": seq} | {field: large.replace(tree, seq, field, row[field]) for field in FIELDS}

    _upsert(db, "node_payloads", "seq", [stored(node, row) for node, row in changes.payloads.items()])
    _upsert(db, "backups", "tree, key", [row | {"tree": tree} for row in changes.backups])
    _upsert(db, "events", "cursor", [row | {"tree": tree} for row in events])
    for owner, digests in changes.blobs.items():
        BlobTable(db).add(owner, digests)


def _json(value: object) -> bytes:
    """Row by row. One call for a large tree would hold the GIL, and so the event loop, for seconds."""
    if isinstance(value, dict):
        return b"{%s}" % b",".join(to_json({key: row}, inf_nan_mode="null")[1:-1] for key, row in value.items())
    if isinstance(value, list):
        return b"[%s]" % b",".join(to_json(row, inf_nan_mode="null") for row in value)
    return to_json(value)


def _parsed(text: bytes) -> object:
    """Other threads get a turn at each call of the hook, which pydantic's parser would not give them."""
    return json.loads(text, object_hook=lambda row: row)


def _portable(row: Row) -> Row:
    return {column: value for column, value in row.items() if column not in ("seq", "cursor", "tree", "project")}


def _payload(row: Row) -> Row:
    for field in FIELDS:
        data = row.pop(f"packed_{field}")
        row[field] = Packed(data, row[field]) if data else packed(field, row[field])
    return row


def _packed(payloads: dict[str, Row]) -> dict[str, Row]:
    return {node: row | {field: packed(field, row.get(field)) for field in FIELDS} for node, row in payloads.items()}


def _known(db: Database, table: str, row: Row) -> Row:
    """Column names go into SQL, so only the table's own are let through."""
    columns = db.values("select name from pragma_table_info(?)", table)
    return {column: row[column] for column in columns if column in row}


def _upsert(db: Database, table: str, key: str, rows: list[Row]) -> None:
    if rows:
        columns = list(_known(db, table, rows[0]))
        sql = f"""insert into {table} ({", ".join(columns)}) values ({", ".join("?" * len(columns))})
            on conflict ({key}) do update set {", ".join(f"{column} = excluded.{column}" for column in columns)}"""
        for row in rows:
            db.run(sql, *(row[column] for column in columns))
