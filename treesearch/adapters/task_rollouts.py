"""What the trainers share: a group of episodes of one task, in a tree of its own, as a fixed number of rows."""

import logging
import secrets
from dataclasses import dataclass
from typing import Any

from treesearch.algorithms import AsyncSearch, Policy, TreeOutcome, tree_rollouts
from treesearch.algorithms.groups import ForkPoint
from treesearch.errors import InvalidRequest
from treesearch.samples.rows import Sample
from treesearch.sdk.async_types import AsyncTree
from treesearch.sdk.client import AsyncClient
from treesearch.sdk.operations import resolve
from treesearch.tasks import Task

log = logging.getLogger("treesearch")


def require_supported(task: Task) -> None:
    if task.unsupported:
        raise InvalidRequest(f"{task.name} cannot be run: {'; '.join(task.unsupported)}")


@dataclass(frozen=True)
class TaskRollouts:
    run: str
    length: int
    at: ForkPoint
    score_steps: bool
    prune: bool
    sample_options: dict[str, Any]

    async def play(
        self, client: AsyncClient, task: Task, policy: Policy, chains: int, forks: int, metadata: dict[str, Any]
    ) -> tuple[TreeOutcome, list[Sample | None]]:
        """None stands for an episode that a fault ended. A tree is never reopened, since other weights made it."""
        require_supported(task)
        name = f"{self.run}/{task.name[:100]}/{secrets.token_hex(4)}"
        metadata = metadata | {"run": self.run, "group": name, "task_path": str(task.folder)}
        tree: AsyncTree = await resolve(task.tree(client, name, metadata=metadata, on_log=log.info))  # type: ignore[arg-type]
        search = AsyncSearch(tree, policy, task.scorer, parallel=chains + forks)
        options: dict[str, Any] = {"length": self.length, "at": self.at, "score_steps": self.score_steps}
        outcome = await tree_rollouts(search, chains=chains, forks=forks, **options)
        for fault in outcome.faults:
            log.warning("An episode of %s is left out: %s", name, fault)
        rows = [row for row in await client.samples(tree, **self.sample_options) if row["reward"] is not None]
        if len({row["leaf"] for row in rows}) < len(rows):
            raise InvalidRequest(f"an episode of {name} is several sequences; each prompt must extend the one before")
        # For `treesearch runs`, which looks at this only if no episode solved the task.
        await tree.update(metadata={"failure": {"cause": "paths_ended" if rows else "faults", "detail": ""}})
        if self.prune:
            await tree.root.prune()
        return outcome, [*rows, *[None] * (chains + forks - len(rows))]
