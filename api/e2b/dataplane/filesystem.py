"""envd's `filesystem.Filesystem` service. As at E2B, it has root's rights: the user only owns what it makes."""

import posixpath
import stat
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import Field

from api.e2b.common import Body, Json
from api.e2b.dataplane.connect_rpc import RpcCall, RpcService
from treesearch.errors import Conflict, InvalidRequest, NotFound
from treesearch.guest.files import FileEvent, FileInfo, FolderWatcher
from treesearch.guest.scanner import GuestScanner

rpc = RpcService("filesystem.Filesystem")

_TYPE_BITS = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK, "other": 0}
_LAST_SECOND = 253402300799


class _PathRequest(Body):
    path: str = ""


class _ListDirRequest(_PathRequest):
    depth: int = Field(0, ge=0, lt=1 << 32)


class _MoveRequest(Body):
    source: str
    destination: str


class _WatchRequest(_PathRequest):
    recursive: bool = False
    include_entry: bool = False


class _WatcherRequest(Body):
    watcher_id: str


@rpc.method("Stat")
async def describe(call: RpcCall, request: _PathRequest) -> Json:
    return await _describe(call, (await call.user()).resolve(request.path))


@rpc.method("ListDir")
async def list_folder(call: RpcCall, request: _ListDirRequest) -> Json:
    path = (await call.user()).resolve(request.path)
    return {"entries": await _entries(call, await call.guest.files.list_folder(path, "root", request.depth or 1))}


@rpc.method("MakeDir")
async def make_folder(call: RpcCall, request: _PathRequest) -> Json:
    user = await call.user()
    path = user.resolve(request.path)
    if not await call.guest.files.make_folder(path, owner=user.user):
        raise Conflict(f"{path}: The folder exists")
    return await _describe(call, path)


@rpc.method("Move")
async def move(call: RpcCall, request: _MoveRequest) -> Json:
    user = await call.user()
    source, destination = user.resolve(request.source), user.resolve(request.destination)
    await _describe(call, source)  # Make no folders for a move that cannot happen.
    await call.guest.files.make_folder(posixpath.dirname(destination), owner=user.user)
    [entry] = await _entries(call, [await call.guest.files.move(source, destination, "root")])
    return {"entry": entry}


@rpc.method("Remove")
async def remove(call: RpcCall, request: _PathRequest) -> None:
    if not request.path:
        raise InvalidRequest("name the path to remove")
    with suppress(NotFound):
        await call.guest.files.remove((await call.user()).resolve(request.path), "root")


@rpc.method("WatchDir", streaming=True)
async def watch(call: RpcCall, request: _WatchRequest) -> None:
    watcher = await _watch(call, request, held=True)
    await call.emit({"start": {}})
    async with watcher, call.keeping_alive({"keepalive": {}}):
        while True:
            for event in await _events(call, await watcher.events(wait=True)):
                await call.emit({"filesystem": event})


@rpc.method("CreateWatcher")
async def create_watcher(call: RpcCall, request: _WatchRequest) -> Json:
    return {"watcherId": (await _watch(call, request, held=False)).name}


@rpc.method("GetWatcherEvents")
async def watcher_events(call: RpcCall, request: _WatcherRequest) -> Json:
    return {"events": await _events(call, await call.guest.files.watcher(request.watcher_id).events())}


@rpc.method("RemoveWatcher")
async def remove_watcher(call: RpcCall, request: _WatcherRequest) -> None:
    await call.guest.files.watcher(request.watcher_id).remove()


async def _describe(call: RpcCall, path: str) -> Json:
    try:
        info = await call.guest.files.stat(path, "root")
    except InvalidRequest as error:
        if error.message.endswith(": Not a directory"):  # What lies under a file does not exist.
            raise NotFound(error.message) from error
        raise
    [entry] = await _entries(call, [info])
    return {"entry": entry}


async def _watch(call: RpcCall, request: _WatchRequest, held: bool) -> FolderWatcher:
    path = (await call.user()).resolve(request.path)
    return await call.guest.files.watch(path, request.recursive, request.include_entry, held)


async def _entries(call: RpcCall, infos: list[FileInfo]) -> list[Json]:
    entries = [*map(_entry, infos)]
    if links := [entry for entry in entries if "isSymlink" in entry]:
        with suppress(InvalidRequest):  # The first release's envd resolves nothing once the default user is gone.
            await _follow(call.guest.scanner, links)
    return entries


async def _follow(scanner: GuestScanner, links: list[Json]) -> None:
    """As at E2B, a link gets the absolute path at the end of all links as its target, and the mode of what is there."""
    targets = await scanner.resolve([link["path"].encode() for link in links])
    found = await scanner.scan({path for path, exists in targets if exists}, into=[])
    for link, (path, _) in zip(links, targets, strict=True):
        link["symlinkTarget"] = path.decode(errors="replace")
        link["mode"] = stat.S_IMODE(found[path].mode) if path in found else 0


def _entry(info: FileInfo) -> Json:
    kind, modified = info.leads_to or info.type, datetime.fromtimestamp(min(max(info.mtime, 0), _LAST_SECOND), UTC)
    entry = info.model_dump(include={"name", "path", "size", "mode", "owner", "group", "metadata"}) | {
        "type": f"FILE_TYPE_{'UNSPECIFIED' if kind == 'other' else kind.upper()}",
        "permissions": stat.filemode(_TYPE_BITS[info.type] | info.mode),
        "modifiedTime": modified.isoformat().replace("+00:00", "Z"),
    }
    return entry | ({"symlinkTarget": info.target, "isSymlink": True} if info.target else {})


async def _events(call: RpcCall, events: list[FileEvent]) -> list[Json]:
    entries = iter(await _entries(call, [event.entry for event in events if event.entry]))
    return [
        {"name": event.name, "type": f"EVENT_TYPE_{event.kind.upper()}"}
        | ({"entry": next(entries)} if event.entry else {})
        for event in events
    ]
