"""The summary beside each tree's log, by which other servers list the tree and find it by name."""

from contextlib import suppress

from storage.concurrency import KeyedLock, gather_all
from treesearch.errors import NotFound, TreesearchError
from treesearch.lineage import Lineage
from treesearch.lineage.replication import ReplicationRow
from treesearch.replication.repository_client import RepositoryClient

_AT_ONCE = 16


class Summaries:
    def __init__(self, lineage: Lineage, repository: RepositoryClient) -> None:
        self._lineage, self._repository, self._writing = lineage, repository, KeyedLock()
        self.outdated: set[str] = set()
        """The trees whose figures are left to `refresh`."""

    async def write(self, saved: ReplicationRow) -> None:
        async with self._writing[saved.tree]:
            with suppress(NotFound):  # It was deleted meanwhile.
                record = self._lineage.trees.get(saved.tree)
                summary = record.model_copy(update={"id": saved.log, "name": saved.log_name}).model_dump_json()
                await self._repository.call(self._repository.summarize, saved, summary.encode())

    async def delete(self, saved: ReplicationRow) -> None:
        async with self._writing[saved.tree]:
            await self._repository.call(self._repository.summarize, saved, None)

    async def refresh(self) -> None:
        """What fails stays outdated."""

        async def refresh(tree: str) -> None:
            saved, logs = self._lineage.replication.find(tree), self._repository.logs
            if saved:
                still_there = await self._repository.call(logs.has, saved.log, saved.entries - 1)
                if still_there:  # Another server may have deleted it since.
                    await self.write(saved)

        if not self.outdated:
            return
        with suppress(TreesearchError):
            await self._repository.connect()
            waiting = list(self.outdated)
            for at in range(0, len(waiting), _AT_ONCE):
                self.outdated.difference_update(trees := waiting[at : at + _AT_ONCE])
                try:
                    await gather_all(*map(refresh, trees))
                except BaseException:
                    self.outdated.update(trees)
                    raise
