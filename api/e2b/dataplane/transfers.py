"""envd's /files route: downloads and uploads, a chunk at a time."""

import posixpath
import re
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from urllib.parse import quote, unquote

from pydantic import BaseModel, Field
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from api.e2b.common import Json
from api.e2b.dataplane.exchange import Exchange
from api.e2b.dataplane.filesystem import Entry
from api.e2b.dataplane.session import GuestUser, SandboxSession
from treesearch.errors import InvalidRequest, TreesearchError
from treesearch.models.actions import Observation
from treesearch.sandboxes import RecordedAction, recording

_CHUNK = 1 << 20
_MAX_METADATA = 3500
"""With their names, ext4 keeps all of a file's extended attributes in one block."""
_MAX_PART_HEADERS = 1 << 16


class _Chunk(BaseModel):
    data: bytes = Field(max_length=_CHUNK)
    size: int = Field(ge=0)


class _Begun(BaseModel):
    upload: int


async def download(exchange: Exchange, session: SandboxSession) -> None:
    path = (await session.user(exchange.query_params.get("username"))).resolve(exchange.query_params.get("path", ""))
    read = partial(session.ask, _Chunk, "read", path=path, user="root")
    headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(posixpath.basename(path), safe='')}"}
    offset, end, status = 0, 1 << 63, 200
    if wanted := re.fullmatch(r"bytes=(\d{0,18})-(\d{0,18})", exchange.headers.get("range", "")):
        size, first, last = (await read(size=0)).size, wanted[1], wanted[2]
        offset = int(first) if first else max(size - int(last or 0), 0)
        end, status = min(int(last) + 1, size) if first and last else size, 206
        if offset >= end:
            return await exchange.send_json({"code": 416, "message": f"{path} has {size} bytes"}, 416)
        headers["content-range"] = f"bytes {offset}-{end - 1}/{size}"
    while True:
        data = (await read(offset=offset, size=min(_CHUNK, end - offset))).data
        offset += len(data)
        done = len(data) < _CHUNK or offset >= end
        if not exchange.started:
            length = {"content-length": str(len(data))} if done else {}
            await exchange.start("application/octet-stream", status, (headers | length).items())
        await exchange.write(data, last=done)
        if done:
            return


class _Upload:
    """Writes one file after another. Until it is committed, a file's old contents stand."""

    def __init__(self, exchange: Exchange, session: SandboxSession, user: GuestUser) -> None:
        self._target, self._user, self._attributes = session, user, _attributes(exchange)
        self._unsent = bytearray()
        self._number: int | None = None
        self.path = ""
        self.written: list[Json] = []

    async def add(self, data: bytes) -> None:
        self._unsent += data
        if len(self._unsent) >= _CHUNK:
            self._number = (await self._target.ask(_Begun, "write", **self._take(), last=False)).upload

    async def commit(self) -> None:
        last = self._take()
        entry = await self._target.ask(Entry, "write", **last, attributes=self._attributes)
        whole = bytes(last["data"]) if self._number is None else None
        action = recording.upload(last["path"], whole, entry.size, self._user.user)
        self._target.history.begin(RecordedAction(action, Observation()))
        self._number = None
        self.written.append({"name": entry.name, "type": "file", "path": entry.path, "metadata": entry.metadata})

    async def abandon(self) -> None:
        if self._number is not None:
            with suppress(TreesearchError):
                await self._target.guest.call("abandon", upload=self._number)

    def _take(self) -> Json:
        if not self.path:
            raise InvalidRequest("name the file, in the query's `path` or as the part's filename")
        data, self._unsent = self._unsent, bytearray()
        path = self._user.resolve(self.path)
        return {"path": path, "data": data, "upload": self._number, "user": "root", "owner": self._user.user}


async def upload(exchange: Exchange, session: SandboxSession) -> None:
    files = _Upload(exchange, session, await session.user(exchange.query_params.get("username")))
    kind, options = parse_options_header(exchange.headers.get("content-type"))
    files.path = exchange.query_params.get("path", "")
    try:
        if kind.lower() == b"multipart/form-data":
            await _write_parts(files, _decoded(exchange), options.get(b"boundary", b""))
        else:
            async for piece in _decoded(exchange):
                await files.add(piece)
            await files.commit()
    except (FormParserError, zlib.error) as error:
        raise InvalidRequest(f"the upload is malformed: {error}") from None
    finally:
        await files.abandon()
    await exchange.send_json(files.written)


async def _write_parts(files: _Upload, body: AsyncIterator[bytes], boundary: bytes) -> None:
    """A path in the query stands for the filename, so that a signed address writes nothing else."""
    events: list[tuple[str, bytes]] = []

    def note(kind: str, data: bytes = b"", start: int = 0, end: int = 0) -> None:
        events.append((kind, data[start:end]))

    kinds = "header_field", "header_value", "header_end", "headers_finished", "part_data", "part_end", "end"
    parser = MultipartParser(boundary, {f"on_{kind}": partial(note, kind) for kind in kinds})  # type: ignore[arg-type]
    fixed_path, headers, is_file, ended = files.path, b"", False, False
    async for piece in body:
        parser.write(piece)
        for kind, data in events:
            if kind == "headers_finished":
                filename, headers = _filename(headers), b""
                is_file, files.path = filename is not None, fixed_path or filename or ""
                if is_file and fixed_path and files.written:
                    raise InvalidRequest("with `path` in the query, send one file")
            elif kind.startswith("header"):
                headers += b"\n" if kind == "header_end" else data
                if len(headers) > _MAX_PART_HEADERS:
                    raise InvalidRequest(f"a part's headers are limited to {_MAX_PART_HEADERS >> 10} KiB")
            elif kind == "end":
                ended = True
            elif is_file:
                await (files.add(data) if kind == "part_data" else files.commit())
        events.clear()
    if not (ended and files.written):
        raise InvalidRequest("the upload was cut short, or has no part named `file`")


def _filename(headers: bytes) -> str | None:
    """None if the part is not named `file`. `headers` has a line for each: its name and then its value."""
    found = re.search(rb"(?im)^content-disposition(.*)$", headers)
    _, options = parse_options_header(found[1] if found else None)
    if options.get(b"name") != b"file":
        return None
    name = options.get(b"filename", b"").decode(errors="replace")
    return re.sub("%(22|0A|0D)", lambda escape: unquote(escape[0]), name)  # As forms escape them.


async def _decoded(exchange: Exchange) -> AsyncIterator[bytes]:
    encoding = exchange.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise InvalidRequest("the Content-Encoding must be gzip or identity")
    inflater = zlib.decompressobj(31)
    async for piece in exchange.stream():
        if encoding == "identity":
            yield piece
            continue
        while piece:
            if inflater.eof:
                inflater = zlib.decompressobj(31)
            yield inflater.decompress(piece, _CHUNK)
            piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if encoding == "gzip" and not inflater.eof:
        raise InvalidRequest("the upload's gzip stream was cut short")


def _attributes(exchange: Exchange) -> dict[str, bytes]:
    named = {name: value for name, value in exchange.headers.items() if name.startswith("x-metadata-")}
    attributes = {name.replace("x-metadata-", "user.e2b.", 1): value.encode("latin-1") for name, value in named.items()}
    sizes = [len(name) + len(value) + 20 for name, value in attributes.items()]
    if sum(sizes) > _MAX_METADATA or any(len(name) > 255 for name in attributes):
        raise InvalidRequest(f"a file's metadata is limited to about {_MAX_METADATA} bytes, and a key to 246")
    return attributes
