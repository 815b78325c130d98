"""Which trees are compared with each other. They are fetched a group at a time, so a whole run fits in memory."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable

from treesearch.errors import InvalidRequest, NotFound
from treesearch.models.records import NodeRecord, TreeRecord
from treesearch.models.tokens import tokens_of
from treesearch.samples.advantages import Trajectory
from treesearch.samples.rows import Sample, SampleOptions, samples_of, trajectories_in


async def samples_by_group(
    trees: Iterable[TreeRecord], fetch: Callable[[str], Awaitable[list[NodeRecord]]], options: SampleOptions
) -> AsyncGenerator[list[Sample]]:
    by_task = defaultdict[tuple[str, str], list[str]](list)
    for tree in {tree.id: tree for tree in trees}.values():
        by_task[_task_of(tree)].append(tree.id)
    scores, steps, rows = {"reward"}, 0, 0
    for (kind, _), members in by_task.items():
        groups = defaultdict[object, list[Trajectory]](list)
        for member in members:
            for node in (nodes := await fetch(member)):
                scores.update(node.scores)
                if options.score not in (None, "reward"):
                    node.reward = node.scores.get(str(options.score))
            groups[_first_prompt(nodes) if kind in ("task", "template") else None] += trajectories_in(nodes)
            steps += len(nodes) - 1
        for group in groups.values():
            rows += len(samples := samples_of(group, options))
            yield samples
    if steps and not rows:
        raise InvalidRequest("no step of these trees has tokens; sample with `TokenPolicy`, or see docs/exports.md")
    if steps and (options.score or "reward") not in scores:
        known = ", ".join(sorted(scores)[:20])
        raise NotFound(f"no node of these trees has the score {options.score!r}; regrade them, or choose among {known}")


def _task_of(tree: TreeRecord) -> tuple[str, str]:
    kinds = (kind for kind in ("group", "task_digest", "task") if tree.metadata.get(kind) is not None)
    return next(((kind, repr(tree.metadata[kind])) for kind in kinds), ("template", tree.template))


def _first_prompt(nodes: list[NodeRecord]) -> tuple[int, ...]:
    return next((tuple(tokens.prompt_ids) for tokens in map(tokens_of, nodes) if tokens), ())
