"""What registries have said that references mean, so that they are not asked again: they ration even the asking.

Each reference has a file. One that is lost or damaged costs a request, and nothing else.
"""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from storage.oci.images import Description
from storage.oci.references import Reference

_MAX_LOGINS = 64


class _KnownImage(BaseModel):
    description: Description
    accesses: list[str]
    """Hashes of the logins that a registry gave this very image to, oldest first. No other caller gets it from here."""


class ImageCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._asked: dict[Reference, float] = {}

    def find(self, reference: Reference, login_hashes: set[str], since: float | None = None) -> Description | None:
        """With `since`, only if the registry was asked after that monotonic time."""
        if since is not None and self._asked.get(reference, float("-inf")) < since:
            return None
        entry = self._read(reference)
        return entry.description if entry and login_hashes.intersection(entry.accesses) else None

    def add(self, reference: Reference, description: Description, login_hash: str, asked: float) -> None:
        """It is known by its digests too."""
        self._folder.mkdir(exist_ok=True)
        for each in {reference, *(replace(reference, version=digest) for digest in description.digests)}:
            earlier = self._read(each)
            same = earlier and earlier.description.digests[-1] == description.digests[-1]
            others = [other for other in earlier.accesses if other != login_hash] if earlier and same else []
            entry = _KnownImage(description=description, accesses=[*others, login_hash][-_MAX_LOGINS:])
            with tempfile.NamedTemporaryFile("wb", dir=self._folder, delete=False) as file:
                file.write(entry.model_dump_json().encode())
            os.rename(file.name, self._path(each))
        self._asked[reference] = asked

    def clear(self) -> None:
        self._asked.clear()
        for path in self._folder.glob("*"):
            path.unlink(missing_ok=True)

    def remove(self) -> None:
        """Its folder too, so no build may be using it."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read(self, reference: Reference) -> _KnownImage | None:
        with suppress(FileNotFoundError, ValidationError):
            return _KnownImage.model_validate_json(self._path(reference).read_bytes())
        return None

    def _path(self, reference: Reference) -> Path:
        return self._folder / hashlib.sha256(str(reference).encode()).hexdigest()
