"""Watching a folder for changes, with inotify."""

import os
import struct
from contextlib import suppress

from envd.guest import keepalive, libc, loop
from envd.guest.files import Describer
from envd.guest.operations import Fields, Waiting, operation
from envd.guest.uploads import REPLACEMENT, TEMPORARY
from envd.protocol import Refused

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE, _DELETE_SELF = 2, 4, 0x40, 0x80, 0x100, 0x200, 0x400
_OVERFLOW, _IGNORED, _ONLY_FOLDER, _IS_FOLDER = 0x4000, 0x8000, 0x1000000, 0x40000000
_KINDS = {
    _CREATE: "create",
    _MOVED_TO: "create",
    _MODIFY: "write",
    _DELETE: "remove",
    _DELETE_SELF: "remove",
    _MOVED_FROM: "rename",
    _ATTRIB: "chmod",
}
_WATCHED = sum(_KINDS) | _ONLY_FOLDER
_HEADER = struct.Struct("iIII")
_MAX_EVENTS = 16384

_watchers: dict[str, "_Watcher"] = {}


class _Watcher:
    def __init__(self, root: str, recursive: bool, entries: bool) -> None:
        self.name = os.urandom(8).hex()
        self.root = root
        self.entries = entries
        self.events: list[tuple[str, str]] = []
        self.failure: str | None = None
        self.changed = loop.Waiter()
        self._recursive = recursive
        self._renamed_upload = ""
        self._folders: dict[int, str] = {}
        self._descriptor = libc.call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK, subject=root)
        _watchers[self.name] = self
        loop.watch(self._descriptor, self.collect)

    def close(self) -> None:
        if _watchers.pop(self.name, None):
            loop.unwatch(self._descriptor)
            os.close(self._descriptor)
            self.failure = "the watcher was removed"
            self.changed.fire()

    def add(self, top: str, is_new: bool) -> None:
        """What a new folder already holds was made before it could be watched, so that is reported here."""
        pending = [top]
        while pending:
            folder = pending.pop()
            try:
                path = os.path.join(self.root, folder) if folder else self.root
                number = libc.call("inotify_add_watch", self._descriptor, os.fsencode(path), _WATCHED, subject=path)
                self._folders[number] = folder
                for entry in list(os.scandir(path)) if self._recursive else ():
                    if is_new:
                        self._report(os.path.join(folder, entry.name), "create")
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(os.path.join(folder, entry.name))
            except (FileNotFoundError, NotADirectoryError):
                if not folder:
                    raise

    def collect(self) -> None:
        try:
            data, offset = os.read(self._descriptor, 1 << 20), 0
            while offset < len(data):
                number, mask, _, size = _HEADER.unpack_from(data, offset)
                offset += _HEADER.size + size
                self._note(number, mask, os.fsdecode(data[offset - size : offset].rstrip(b"\0")))
        except BlockingIOError:
            return
        except OSError as error:
            self.failure = f"a new folder cannot be watched: {error}"
        self.changed.fire()

    def _note(self, number: int, mask: int, name: str) -> None:
        folder = self._folders.get(number)
        if mask & _OVERFLOW:
            self.failure = "changes came too fast, and some were lost"
        elif mask & _IGNORED:
            self._folders.pop(number, None)
        elif folder is not None and (name or not folder):  # A folder's parent has reported on it already.
            path = os.path.join(folder, name) or "."
            if name.startswith(TEMPORARY):
                self._renamed_upload = name if mask & _MOVED_FROM else ""
                return
            if mask & _MOVED_TO and self._renamed_upload:
                self._report_upload(path, is_new=not self._renamed_upload.startswith(REPLACEMENT))
            elif kind := _KINDS.get(mask & ~_IS_FOLDER):
                self._report(path, kind)
            self._renamed_upload = ""
            if self._recursive and mask & _IS_FOLDER and mask & (_CREATE | _MOVED_TO):
                self.add(path, is_new=bool(mask & _CREATE))
            elif mask & _IS_FOLDER and mask & _MOVED_FROM:
                self._drop(path)

    def _drop(self, top: str) -> None:
        for number, folder in list(self._folders.items()):
            if folder == top or folder.startswith(f"{top}/"):
                with suppress(OSError):  # The kernel has dropped it already if the folder is gone.
                    libc.call("inotify_rm_watch", self._descriptor, number)
                del self._folders[number]

    def _report_upload(self, path: str, is_new: bool) -> None:
        """As if the file had been opened, given its owner and written in place, which is how E2B uploads it."""
        if is_new:
            self._report(path, "create")
        self._report(path, "chmod")
        self._report(path, "write")

    def _report(self, path: str, kind: str) -> None:
        if len(self.events) == _MAX_EVENTS:
            self.failure = f"more than {_MAX_EVENTS} changes were left unread, and later ones were lost"
        elif self.events[-1:] != [(path, kind)]:
            self.events.append((path, kind))


@operation("watch")
def watch(path: str, recursive: bool = False, entries: bool = False, held: bool = False) -> str:
    """One that is `held` ends with the host's `hold` call. Others last until `unwatch`, in forks too."""
    watcher = _Watcher(path, recursive, entries)
    try:
        watcher.add("", is_new=False)
    except BaseException:
        watcher.close()
        raise
    if held:
        keepalive.register(watcher.name, watcher.close)
    return watcher.name


@operation("changes")
def changes(name: str, wait: bool = False) -> Waiting[list[Fields]]:
    """Those since the last call. If any were lost, the call after that is refused, once."""
    watcher = _find(name)
    watcher.collect()
    while wait and not (watcher.events or watcher.failure):
        yield watcher.changed
    events, watcher.events = watcher.events, []
    if not events and (failure := watcher.failure):
        watcher.failure = None
        raise Refused("EOVERFLOW", f"{watcher.root}: {failure}")
    replies: list[Fields] = [{"name": path, "kind": kind} for path, kind in events]
    if watcher.entries and replies:
        describer = Describer()
        for reply in replies:
            if reply["kind"] not in ("remove", "rename"):
                with suppress(OSError):
                    reply["entry"] = describer.entry(os.path.join(watcher.root, reply["name"]))
    return replies


@operation("unwatch")
def unwatch(name: str) -> None:
    _find(name).close()


def _find(name: str) -> _Watcher:
    if name not in _watchers:
        raise Refused("ENOENT", f"there is no watcher {name!r}")
    return _watchers[name]
