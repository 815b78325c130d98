"""envd's /files route: downloads and uploads, a chunk at a time."""

import asyncio
import posixpath
import re
import zlib
from collections.abc import AsyncIterator
from functools import partial
from urllib.parse import quote, unquote

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from api.e2b.common import Json
from api.e2b.dataplane.session import SandboxSession
from api.exchange import Exchange
from treesearch.errors import InvalidRequest
from treesearch.guest.files import CHUNK
from treesearch.sandboxes.files import write_file

_MAX_METADATA = 3500
"""With their names, ext4 keeps all of a file's extended attributes in one block."""
_MAX_PART_HEADERS = 1 << 16
_INFLATED = 1 << 16
_INCOMPLETE_FORM = "the upload was cut short, or has no part named `file`"

_Content = AsyncIterator[bytes]


async def download(exchange: Exchange, session: SandboxSession) -> None:
    path = (await session.user(exchange.query_params.get("username"))).resolve(exchange.query_params.get("path", ""))
    headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(posixpath.basename(path), safe='')}"}
    start, end, status = 0, 1 << 63, 200
    if wanted := re.fullmatch(r"bytes=(\d{0,18})-(\d{0,18})", exchange.headers.get("range", "")):
        size, first, last = await session.guest.files.size(path, "root"), wanted[1], wanted[2]
        start = int(first) if first else max(size - int(last or 0), 0)
        end, status = min(int(last) + 1, size) if first and last else size, 206
        if start >= end:
            return await exchange.send_json({"code": 416, "message": f"{path} has {size} bytes"}, 416)
        headers["content-range"] = f"bytes {start}-{end - 1}/{size}"
    async for data in session.guest.files.read(path, "root", start, end):
        if not exchange.started:
            if len(data) < CHUNK or len(data) == end - start:  # The first chunk is the only one.
                headers["content-length"] = str(len(data))
            await exchange.start("application/octet-stream", status, headers.items())
        await exchange.write(data)
    await exchange.write(b"", last=True)


async def upload(exchange: Exchange, session: SandboxSession) -> None:
    """A path in the query takes the place of a part's filename, so that a signed address writes nothing else."""
    user, attributes = await session.user(exchange.query_params.get("username")), _attributes(exchange)

    async def write(path: str, content: _Content) -> Json:
        if not path:
            raise InvalidRequest("name the file, in the query's `path` or as the part's filename")
        info = await write_file(session.guest, session.history, user.resolve(path), content, user.user, attributes)
        return {"name": info.name, "type": "file", "path": info.path, "metadata": info.metadata}

    kind, options = parse_options_header(exchange.headers.get("content-type"))
    path, written = exchange.query_params.get("path", ""), list[Json]()
    try:
        if kind.lower() == b"multipart/form-data":
            async for filename, content in _form_files(_form_events(_decoded(exchange), options.get(b"boundary", b""))):
                if path and written:
                    raise InvalidRequest("with `path` in the query, send one file")
                written.append(await write(path or filename, content))
        else:
            written.append(await write(path, _decoded(exchange)))
    except (FormParserError, zlib.error) as error:
        raise InvalidRequest(f"the upload is malformed: {error}") from None
    if not written:
        raise InvalidRequest(_INCOMPLETE_FORM)
    await exchange.send_json(written)


async def _form_events(body: _Content, boundary: bytes) -> AsyncIterator[tuple[str, bytes]]:
    """The multipart parser's callbacks, as a stream that can be read at the guest's pace."""
    events: list[tuple[str, bytes]] = []

    def note(kind: str, data: bytes = b"", start: int = 0, end: int = 0) -> None:
        events.append((kind, data[start:end]))

    kinds = "header_field", "header_value", "header_end", "headers_finished", "part_data", "part_end", "end"
    parser = MultipartParser(boundary, {f"on_{kind}": partial(note, kind) for kind in kinds})  # type: ignore[arg-type]
    ended = False
    async for piece in body:
        parser.write(piece)
        for kind, data in events:
            ended |= kind == "end"
            yield kind, data
        events.clear()
    if not ended:
        raise InvalidRequest(_INCOMPLETE_FORM)


async def _form_files(events: AsyncIterator[tuple[str, bytes]]) -> AsyncIterator[tuple[str, _Content]]:
    """The filename and content of each part named `file`. Read one to its end before taking the next."""

    async def content() -> _Content:
        while (event := await anext(events))[0] == "part_data":
            yield event[1]

    headers = b""
    async for kind, data in events:
        if kind == "headers_finished":
            filename, headers = _filename(headers), b""
            if filename is not None:
                yield filename, content()
        elif kind.startswith("header"):
            headers += b"\n" if kind == "header_end" else data
            if len(headers) > _MAX_PART_HEADERS:
                raise InvalidRequest(f"a part's headers are limited to {_MAX_PART_HEADERS >> 10} KiB")


def _filename(headers: bytes) -> str | None:
    """None if the part is not named `file`. `headers` has a line for each: its name and then its value."""
    found = re.search(rb"(?im)^content-disposition(.*)$", headers)
    _, options = parse_options_header(found[1] if found else None)
    if options.get(b"name") != b"file":
        return None
    name = options.get(b"filename", b"").decode(errors="replace")
    return re.sub("%(22|0A|0D)", lambda escape: unquote(escape[0]), name)  # As forms escape them.


async def _decoded(exchange: Exchange) -> _Content:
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
            yield inflater.decompress(piece, _INFLATED)
            await asyncio.sleep(0)  # One piece may inflate a thousandfold, into parts that nothing waits on.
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
