"""A repository in a folder, which servers on several hosts share through NFS or the like."""

import errno
import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from storage.cache import staged_in
from storage.errors import Unavailable, Unconditional
from storage.repository.contract import ObjectInfo
from storage.store import sync

STAGING = "staging"


@dataclass(frozen=True)
class Folder:
    root: Path

    def __str__(self) -> str:
        return str(self.root)

    def put(self, key: str, content: BinaryIO) -> None:
        with self._translating_errors():
            self._write(key, content, os.rename)

    def create(self, key: str, content: bytes) -> bool:
        with self._translating_errors(), suppress(FileExistsError):
            self._write(key, io.BytesIO(content), self._link)
            return True
        return False

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        with self._translating_errors(), suppress(FileNotFoundError), (self.root / key).open("rb") as file:
            file.seek(offset)
            return file.read(length)
        raise FileNotFoundError(key)

    def stat(self, key: str) -> ObjectInfo | None:
        with self._translating_errors(), suppress(FileNotFoundError):
            found = (self.root / key).stat()
            return ObjectInfo(key, found.st_size, found.st_mtime)
        return None

    def entries(self, folder: str) -> list[ObjectInfo]:
        found: list[ObjectInfo | None] = []
        # Not `os.walk`, which passes over a folder that it cannot read: collection would take that for an empty one.
        with self._translating_errors(), suppress(FileNotFoundError):
            for child in list(os.scandir(self.root / folder)):
                key = f"{folder}/{child.name}"
                found += self.entries(key) if child.is_dir() else [self.stat(key)]
        return sorted(filter(None, found))

    def delete(self, keys: Iterable[str]) -> None:
        with self._translating_errors():
            for key in keys:
                (self.root / key).unlink(missing_ok=True)

    def _link(self, staged: Path, path: Path) -> None:
        """Unlike O_EXCL, a link is atomic on every NFS."""
        try:
            os.link(staged, path)
        except OSError as error:
            if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise Unconditional(f"the repository {self} has no hard links") from error
            raise

    def _write(self, key: str, content: BinaryIO, publish: Callable[[Path, Path], None]) -> None:
        path, staging = self.root / key, self.root / STAGING
        if not self.root.exists():
            self.root.mkdir(parents=True, exist_ok=True)
        mode = self.root.stat().st_mode  # Whoever may use the root may use what is in it, whatever our umask.
        for folder in (staging, *reversed(path.parents[: key.count("/")])):
            if not folder.is_dir():
                folder.mkdir(exist_ok=True)
                folder.chmod(mode)
                sync(folder.parent)
        with staged_in(staging) as staged:
            with staged.open("xb") as file:
                shutil.copyfileobj(content, file)
            staged.chmod(mode & 0o666)
            sync(staged)
            publish(staged, path)
            sync(path.parent)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(f"the repository {self} cannot be used: {error}") from error
