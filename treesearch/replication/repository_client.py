"""The repository, as the service sees it: trees' logs, and this server's claims on blobs."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

from pydantic import ValidationError

from storage.concurrency import KeyedLock, alongside, in_own_thread
from storage.errors import BadFormat
from storage.repository import layout
from storage.repository.claims import Claims, first_free
from storage.repository.guard import GuardedRepository
from storage.repository.logs import Logs
from storage.repository.watch import PROBE_SECONDS, WatchedRepository
from treesearch.errors import Damaged, Unreachable
from treesearch.lineage import Lineage
from treesearch.lineage.changes import Changes
from treesearch.lineage.replication import ReplicationRow
from treesearch.models.projects import DEFAULT_PROJECT
from treesearch.models.records import TreeRecord
from treesearch.settings import Settings
from treesearch.worker.claims import ClaimNumbers, ClaimWriter
from treesearch.worker.error_mapping import translating

log = logging.getLogger(__name__)
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_OPTIONAL_SECONDS, _NEEDED_SECONDS = 1.5, 5
"""The seconds of silence that a caller sits out, if it can do without the repository and if it cannot."""
_IDLE_PROBE_EVERY = 2
"""In ticks of `PROBE_SECONDS`. The sooner an outage is noticed, the fewer callers have to find it out by waiting."""


class RepositoryClient:
    claims: Claims
    """There once `connect` has returned."""

    def __init__(self, repository: WatchedRepository, lineage: Lineage, settings: Settings) -> None:
        self._repository, self._lineage = GuardedRepository(repository, settings.repository_single_writer), lineage
        """Every upload of a blob follows a claim, so guarding these writes guards those of the Workers too."""
        self.logs = Logs(self._repository)
        self._watched = repository
        self.opening = KeyedLock()
        """By tree, held from the claim on its stored blobs until the lineage lists them."""
        self.claim_writer = ClaimWriter()
        self.is_connected = False
        """Whether the last `connect` succeeded."""
        self._data_dir, self._naming = settings.data_dir, asyncio.Lock()

    @property
    def is_silent(self) -> bool:
        return self._watched.silence >= _OPTIONAL_SECONDS

    @property
    def is_cut_off(self) -> bool:
        return self._watched.silence >= _NEEDED_SECONDS or (hasattr(self, "claims") and not self._watched.was_found)

    async def watch(self) -> None:
        """Keep those two up to date, even while nothing uses the repository."""
        for tick in itertools.count():
            if self._watched.silence or self.is_cut_off or not tick % _IDLE_PROBE_EVERY:
                self._watched.probe()
            await asyncio.sleep(PROBE_SECONDS)

    async def unless_silent(self, work: Callable[[], Coroutine[Any, Any, T]], optional: bool = False) -> T:
        """Cancels `work` and raises `Unreachable` if the repository is silent. What is `optional` hardly waits."""
        if optional and self.is_silent:
            self._watched.probe()
            raise Unreachable(f"the repository {self._repository} does not answer")
        pauses = self._watched.pauses(_OPTIONAL_SECONDS if optional else _NEEDED_SECONDS)
        async with alongside(work()) as task:
            while not task.done():
                with translating():
                    await asyncio.wait([task], timeout=next(pauses))
            return task.result()

    async def call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """If cancelled, the call runs on. So cancel a change to a log, or a deletion, only to stop the server."""
        with translating():
            try:
                return await in_own_thread(function, *arguments)
            except BadFormat as error:
                raise Damaged(str(error)) from error

    async def connect(self) -> None:
        """Make sure that it is still the same repository: a share that is not mounted looks like an empty one."""
        expected = self._lineage.replication.repository
        try:
            found = await self.call(layout.identify, self._repository, expected)
        except Exception:
            self.is_connected = False
            raise
        if not expected:
            async with self._lineage.writing():
                self._lineage.replication.bind(found)
        async with self._naming:
            if not hasattr(self, "claims"):
                numbers = await self._claim_numbers()
                self.claims = Claims(self._repository, numbers.server, numbers)
                self.claim_writer.open(self.claims, found, numbers.server)
        self.is_connected = True

    async def require_writes(self) -> None:
        """Connect first, so that nothing is written to a place that is not the repository."""
        if not self._repository.is_read_only:  # Or each tree would cost a request every few seconds, for ever.
            await self.connect()
        await self.call(self._repository.require_writes)

    async def _claim_numbers(self) -> ClaimNumbers:
        """Under a new name, if this data directory is an out-of-date copy."""
        first = await self.call(first_free, self._repository, server := self._lineage.replication.server)
        if not (numbers := await self.call(ClaimNumbers, self._data_dir, server, first)).is_copy:
            return numbers
        log.warning("Another copy of this data directory has used the repository since. This one is now a server apart")
        async with self._lineage.writing():
            self._lineage.replication.rename_server()
        return await self._claim_numbers()

    def entry(self, log: str, number: int) -> Changes | None:
        with suppress(FileNotFoundError):
            return self._parsed(log, number, self.logs.entry(log, number))
        return None

    def _parsed(self, log: str, number: int, data: bytes) -> Changes:
        try:
            return Changes.load(data)
        except ValueError as error:
            raise BadFormat(f"entry {number} of logs/{log} in {self._repository} is damaged") from error

    def history(self, log: str, since: int = 0) -> dict[int, Changes]:
        """The entries that bring a copy with `since` entries up to date. There are none if the tree was deleted."""
        entries = {number: self._parsed(log, number, data) for number, data in self.logs.read(log, since).items()}
        if not entries or not entries[max(entries)].tree:
            return {}
        first = max((number for number, changes in entries.items() if changes.template), default=since or None)
        if first is None:
            return {}
        if missing := set(range(first, max(entries))) - entries.keys():
            raise BadFormat(f"entry {min(missing)} of logs/{log} in {self._repository} is missing")
        return {number: changes for number, changes in entries.items() if number >= first}

    def claimed_history(self, log: str, since: int) -> dict[int, Changes]:
        """`history`, with a claim on its blobs."""
        if not self.logs.reaches(log, since):
            return {}
        with self.claims.reading() as digests:
            history = self.history(log, since)
            digests.update(*(entry.digests() for entry in history.values()))
        return history

    def in_trees(self) -> set[str]:
        """The blobs that the stored trees may need."""
        digests: set[str] = set()
        for log in self.logs.all():
            owned: dict[str, list[str]] = {}
            for changes in self.history(log).values():
                owned |= changes.blobs | {node: [] for node in changes.purged}
            digests.update(*owned.values())
        return digests

    def summarize(self, saved: ReplicationRow, summary: bytes | None) -> None:
        self.logs.summarize(_folder(saved.project), saved.log, saved.log_name, summary)

    def summaries(self, project: str, name: str | None, known: set[str]) -> list[TreeRecord]:
        """Most recently active first."""
        records = []
        for summary in self.logs.summaries(_folder(project), name, known):
            with suppress(ValidationError):
                records.append(TreeRecord.model_validate_json(summary))
        return sorted(records, key=lambda record: -record.updated)


def _folder(project: str) -> str:
    """Of its trees' summaries. A release without projects finds only the default one's, and keeps every log's blobs."""
    return "trees" if project == DEFAULT_PROJECT else f"projects/{project}"
