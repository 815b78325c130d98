"""Which blobs are still to be compressed, and the loop that works through them."""

import asyncio
import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from storage.compression import blob
from storage.compression.process import CompressingProcess
from storage.concurrency import alongside, in_thread, paced
from storage.formats.byte_source import File, is_tar
from storage.formats.zfile import is_zfile
from storage.space import BLOCK, is_disk_full
from storage.store import Store

Compress = Callable[[str, int, int], bool]

_TICK_SECONDS = 0.25
_DELAY_SECONDS = 0.5
"""The next step and the upload read a new blob at once, and plain reads are the quicker."""
_FULL_DISK_SECONDS = 10


class Compressor:
    """Each blob that waits has an empty file in `to-compress/`, so that the next start goes on where this one ends."""

    def __init__(self, store: Store) -> None:
        self._store, self._folder = store, store.root / "to-compress"
        self._due: dict[str, float] = {}
        """By name, the time at which to do it."""
        self._lock = threading.Lock()
        self._has_loop = False

    async def run(self) -> None:
        """Until it is cancelled. After a failure, call it again."""
        self._store.on_put, self._has_loop = self._add, True
        await in_thread(self._resume)
        process = CompressingProcess()
        try:
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                if self._due:
                    async with alongside(in_thread(self._work, process.compress)) as work:
                        try:
                            await asyncio.shield(work)
                        except asyncio.CancelledError:
                            process.interrupt()
                            raise
        finally:
            await in_thread(process.close)

    async def include_all(self) -> None:
        """Take on every plain blob, whoever stored it. If `run` is not there to do them, they are done here and now."""
        async for name in paced(await in_thread(self._plain_files)):
            if self._has_loop:
                self._add(name)
            else:
                await in_thread(self._compress, name, blob.compress)

    def _add(self, name: str) -> None:
        with self._lock:
            self._due[name] = time.monotonic() + _DELAY_SECONDS
            with suppress(OSError):  # It must not fail a step. Only a restart would miss it, and `gc` would not.
                os.close(os.open(self._folder / name, os.O_CREAT | os.O_WRONLY, 0o600))

    def _resume(self) -> None:
        with suppress(OSError):  # On a full disk.
            self._folder.mkdir(exist_ok=True)
            names = os.listdir(self._folder)
            with self._lock:  # They go last, so that one which keeps failing holds up no other.
                self._due |= {name: 0 for name in names if name not in self._due}

    def _work(self, compress: Compress) -> None:
        with self._lock:
            waiting = list(self._due.items())
        for name, due in waiting:
            if due > time.monotonic() or self._store.is_pinned(name):  # Its step has yet to reply.
                continue
            with self._lock:
                del self._due[name]
            had_room = self._compress(name, compress)
            with self._lock:
                if not had_room:
                    self._due[name] = time.monotonic() + _FULL_DISK_SECONDS
                elif name not in self._due:  # Or it has been stored again meanwhile.
                    (self._folder / name).unlink(missing_ok=True)

    def _compress(self, name: str, compress: Compress) -> bool:
        """Returns False if there was no room to."""
        if not (source := self._open(name)):
            return True
        try:
            # The source stays open past the swap, so that its blocks are not freed under the store's lock.
            with source, tempfile.TemporaryFile(dir=self._store.staging) as result:
                before = os.fstat(source.fileno())
                if 2 * before.st_size > self._store.space.room():
                    return False
                if compress(name, source.fileno(), result.fileno()):
                    result.seek(0)
                    self._store.swap(name, result, before.st_mtime_ns)
        except OSError as error:
            if not is_disk_full(error):
                raise
            return False
        return True

    def _open(self, name: str) -> BinaryIO | None:
        while path := self._store.file(name):
            with suppress(FileNotFoundError):  # It may have moved to the cache.
                return path.open("rb") if _is_candidate(path) else None
        return None

    def _plain_files(self) -> list[str]:
        found = []
        for name in sorted(self._store.files()):
            with suppress(FileNotFoundError):
                if (path := self._store.file(name)) and _is_candidate(path):
                    found.append(name)
        return found


def _is_candidate(path: Path) -> bool:
    """Not if it has a hard link, as `base` has in the user's cache: the plain bytes would stay on the disk."""
    file = File(path)
    return file.size > BLOCK and path.stat().st_nlink == 1 and not is_zfile(file.head) and not is_tar(file.head)
