"""Each tree's lineage in a repository: a log of numbered entries, and a summary under the tree's name."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tenacity import retry, retry_if_exception_type

from storage.repository.contract import ObjectInfo, Repository

_READS_AT_ONCE = 16


class Logs:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._summaries: dict[str, dict[ObjectInfo, bytes]] = {}

    def all(self) -> set[str]:
        return {entry.key.split("/")[1] for entry in self._repository.entries("logs")}

    def append(self, log: str, number: int, data: bytes) -> bool:
        """False if that number is taken, or once was: then someone else has written to the log, or deleted it."""
        key = _key(log, number)

        def follows() -> bool:  # Entries are deleted oldest first, so while one is there the next was never deleted.
            return not number or self.has(log, number - 1)

        if not (follows() and self._repository.create(key, data)):
            return False
        if follows():
            return True
        self._repository.delete([key])  # The log was trimmed past it, or deleted, in that instant.
        return False

    def has(self, log: str, number: int) -> bool:
        return bool(self._repository.stat(_key(log, number)))

    def reaches(self, log: str, number: int) -> bool:
        return any(found >= number for found in self._numbers(log))

    @retry(retry=retry_if_exception_type(FileNotFoundError))  # It was trimmed meanwhile.
    def read(self, log: str, since: int = 0) -> dict[int, bytes]:
        """In order."""
        numbers = [number for number in self._numbers(log) if number >= since]
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            return dict(zip(numbers, pool.map(lambda number: self.entry(log, number), numbers), strict=True))

    def trim(self, log: str, before: int) -> None:
        for number in self._numbers(log):
            if number < before:
                self._repository.delete([_key(log, number)])

    def summarize(self, folder: str, log: str, name: str, summary: bytes | None) -> None:
        if summary is None:
            self._repository.delete([f"{_named(folder, name)}/{log}"])
        else:
            self._repository.put(f"{_named(folder, name)}/{log}", io.BytesIO(summary))

    def summaries(self, folder: str, name: str | None, known: set[str]) -> list[bytes]:
        """Of the folder's trees that have this name, or of all, but for those whose logs are `known`."""

        def read(entry: ObjectInfo) -> bytes:
            with suppress(FileNotFoundError):
                return self._summaries.get(folder, {}).get(entry) or self._repository.read(entry.key)
            return b""

        listed = self._repository.entries(folder if name is None else _named(folder, name))
        entries = [entry for entry in listed if entry.key.rpartition("/")[2] not in known]
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            found = dict(zip(entries, pool.map(read, entries), strict=True))
        if name is None:
            self._summaries[folder] = found
        return list(filter(None, found.values()))

    def _numbers(self, log: str) -> list[int]:
        names = (entry.key.rpartition("/")[2] for entry in self._repository.entries(f"logs/{log}"))
        return [int(name) for name in names if name.isdecimal()]

    def entry(self, log: str, number: int) -> bytes:
        return self._repository.read(_key(log, number))


def _key(log: str, number: int) -> str:
    return f"logs/{log}/{number:012}"


def _named(folder: str, name: str) -> str:
    return f"{folder}/{hashlib.sha256(name.encode()).hexdigest()[:32]}"
