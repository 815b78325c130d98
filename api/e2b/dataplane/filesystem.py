"""envd's `filesystem.Filesystem` service. As at E2B, it has root's rights: the user only owns what it makes."""

import posixpath
import stat
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from api.e2b.common import Body, Json
from api.e2b.dataplane.connect_rpc import RpcCall, RpcService
from treesearch.errors import Conflict, InvalidRequest, NotFound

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


class Entry(BaseModel):
    name: str
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int = Field(ge=0, lt=1 << 63)
    mode: int = Field(ge=0, le=0o7777)
    owner: str
    group: str
    mtime: float = Field(allow_inf_nan=False)
    target: str | None
    leads_to: Literal["file", "directory"] | None = None
    metadata: dict[str, str] = Field(default_factory=dict)

    def to_json(self) -> Json:
        kind, modified = self.leads_to or self.type, datetime.fromtimestamp(min(max(self.mtime, 0), _LAST_SECOND), UTC)
        described = self.model_dump(include={"name", "path", "size", "mode", "owner", "group", "metadata"}) | {
            "type": f"FILE_TYPE_{'UNSPECIFIED' if kind == 'other' else kind.upper()}",
            "permissions": stat.filemode(_TYPE_BITS[self.type] | self.mode),
            "modifiedTime": modified.isoformat().replace("+00:00", "Z"),
        }
        return described | ({"symlinkTarget": self.target, "isSymlink": True} if self.target else {})


class _Change(BaseModel):
    name: str
    kind: Literal["create", "write", "remove", "rename", "chmod"]
    entry: Entry | None = None

    def to_json(self) -> Json:
        event: Json = {"name": self.name, "type": f"EVENT_TYPE_{self.kind.upper()}"}
        return event | ({"entry": self.entry.to_json()} if self.entry else {})


@rpc.method("Stat")
async def describe(call: RpcCall, request: _PathRequest) -> Json:
    return await _describe(call, (await call.user()).resolve(request.path))


@rpc.method("ListDir")
async def list_folder(call: RpcCall, request: _ListDirRequest) -> Json:
    path = (await call.user()).resolve(request.path)
    entries = await call.session.ask(list[Entry], "list", 600, path=path, depth=request.depth or 1, user="root")
    return {"entries": [entry.to_json() for entry in entries]}


@rpc.method("MakeDir")
async def make_folder(call: RpcCall, request: _PathRequest) -> Json:
    user = await call.user()
    path = user.resolve(request.path)
    if not await call.session.ask(bool, "provide_folder", path=path, owner=user.user):
        raise Conflict(f"{path}: The folder exists")
    return await _describe(call, path)


@rpc.method("Move")
async def move(call: RpcCall, request: _MoveRequest) -> Json:
    user, session = await call.user(), call.session
    source, destination = user.resolve(request.source), user.resolve(request.destination)
    await _describe(call, source)  # Make no folders for a move that cannot happen.
    await session.guest.call("provide_folder", path=posixpath.dirname(destination), owner=user.user)
    return {"entry": (await session.ask(Entry, "move", source=source, destination=destination, user="root")).to_json()}


@rpc.method("Remove")
async def remove(call: RpcCall, request: _PathRequest) -> None:
    if not request.path:
        raise InvalidRequest("name the path to remove")
    with suppress(NotFound):
        await call.session.guest.call("remove", 600, path=(await call.user()).resolve(request.path), user="root")


@rpc.method("WatchDir", streaming=True)
async def watch(call: RpcCall, request: _WatchRequest) -> None:
    name = await _watch(call, request, held=True)
    await call.emit({"start": {}})
    async with call.session.holding(name), call.keeping_alive({"keepalive": {}}):
        while True:
            for change in await call.session.ask(list[_Change], "changes", None, name=name, wait=True):
                await call.emit({"filesystem": change.to_json()})


@rpc.method("CreateWatcher")
async def create_watcher(call: RpcCall, request: _WatchRequest) -> Json:
    return {"watcherId": await _watch(call, request, held=False)}


@rpc.method("GetWatcherEvents")
async def watcher_events(call: RpcCall, request: _WatcherRequest) -> Json:
    changes = await call.session.ask(list[_Change], "changes", name=request.watcher_id)
    return {"events": [change.to_json() for change in changes]}


@rpc.method("RemoveWatcher")
async def remove_watcher(call: RpcCall, request: _WatcherRequest) -> None:
    await call.session.guest.call("unwatch", name=request.watcher_id)


async def _describe(call: RpcCall, path: str) -> Json:
    try:
        return {"entry": (await call.session.ask(Entry, "stat", path=path, user="root")).to_json()}
    except InvalidRequest as error:
        if error.message.endswith(": Not a directory"):  # What lies under a file does not exist.
            raise NotFound(error.message) from error
        raise


async def _watch(call: RpcCall, request: _WatchRequest, held: bool) -> str:
    path, options = (await call.user()).resolve(request.path), {"recursive": request.recursive, "held": held}
    return await call.session.ask(str, "watch", 600, path=path, entries=request.include_entry, **options)
