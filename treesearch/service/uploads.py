"""Files too large for a request's JSON, held until the request that names them."""

import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path

from storage.concurrency import in_thread
from treesearch.context import Context
from treesearch.errors import NotFound, TooLarge
from treesearch.lineage import new_id
from treesearch.worker.error_mapping import translating

MAX_UPLOAD = 256 << 30
_KEPT_SECONDS = 3600


class Uploads:
    def __init__(self, context: Context) -> None:
        self._context, folder = context, context.settings.data_dir / "uploads"
        self._folder = folder
        self._waiting: dict[tuple[str, str], float] = {}
        """By project and id."""
        self.clear()
        folder.mkdir(exist_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def remove(self, project: str) -> None:
        """All that it has waiting."""
        for upload in [upload for owner, upload in self._waiting if owner == project]:
            self._discard(project, upload)

    def _discard(self, project: str, upload: str) -> None:
        del self._waiting[project, upload]
        (self._folder / upload).unlink(missing_ok=True)

    async def receive(self, project: str, chunks: AsyncIterator[bytes]) -> str:
        for stale in [upload for upload, at in self._waiting.items() if time.monotonic() - at > _KEPT_SECONDS]:
            self._discard(*stale)
        path = self._folder / new_id()
        earlier = sum((self._folder / upload).stat().st_size for owner, upload in self._waiting if owner == project)
        try:
            with translating(), self._context.bytes.scratch(project, path, earlier) as file:
                async for chunk in chunks:
                    await in_thread(file.write, chunk)
                    if file.tell() > MAX_UPLOAD:
                        raise TooLarge(f"an upload is limited to {MAX_UPLOAD >> 30} GiB")
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self._waiting[project, path.name] = time.monotonic()
        return path.name

    @contextmanager
    def take(self, project: str, upload: str) -> Iterator[Path]:
        """An upload serves once, and is removed on exit."""
        if self._waiting.pop((project, upload), None) is None:
            raise NotFound(f"there is no upload {upload!r}; each serves once, within an hour")
        try:
            yield self._folder / upload
        finally:
            (self._folder / upload).unlink(missing_ok=True)
