"""The repository, as the service sees it: trees' logs, and this server's claims on blobs."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

from pydantic import ValidationError

from storage.concurrency import in_thread
from storage.errors import BadFormat
from storage.repository import Repository, layout
from storage.repository.claims import Claims, first_free
from storage.repository.guard import GuardedRepository
from storage.repository.logs import Logs
from treesearch.errors import Damaged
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


class RepositoryClient:
    claims: Claims
    """There once `connect` has returned."""

    def __init__(self, repository: Repository, lineage: Lineage, settings: Settings) -> None:
        self._repository, self._lineage = GuardedRepository(repository, settings.repository_single_writer), lineage
        """Every upload of a blob follows a claim, so guarding these writes guards those of the Workers too."""
        self.logs = Logs(self._repository)
        self.opening = asyncio.Lock()
        """Held from the claim on a stored tree's blobs until the lineage lists them, and while claims are given up."""
        self.claim_writer = ClaimWriter()
        self._data_dir, self._naming = settings.data_dir, asyncio.Lock()

    async def call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        with translating():
            try:
                return await in_thread(function, *arguments)
            except (BadFormat, ValidationError) as error:
                cause = error if isinstance(error, BadFormat) else f"a tree's log in {self._repository} is malformed"
                raise Damaged(str(cause)) from error

    async def connect(self) -> None:
        """Make sure that it is still the same repository: a share that is not mounted looks like an empty one."""
        expected = self._lineage.replication.repository
        found = await self.call(layout.identify, self._repository, expected)
        if not expected:
            async with self._lineage.writing():
                self._lineage.replication.bind(found)
        async with self._naming:
            if not hasattr(self, "claims"):
                numbers = await self._claim_numbers()
                self.claims = Claims(self._repository, numbers.server, numbers)
                self.claim_writer.open(self.claims, found, numbers.server)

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

    def summaries(self, project: str, name: str | None) -> list[TreeRecord]:
        """Most recently active first."""
        records = []
        for summary in self.logs.summaries(_folder(project), name):
            with suppress(ValidationError):
                records.append(TreeRecord.model_validate_json(summary))
        return sorted(records, key=lambda record: -record.updated)


def _folder(project: str) -> str:
    """Of its trees' summaries. A release without projects finds only the default one's, and keeps every log's blobs."""
    return "trees" if project == DEFAULT_PROJECT else f"projects/{project}"
