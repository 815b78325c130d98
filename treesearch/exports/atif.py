"""Paths as documents in Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from treesearch.exports.reading import ScoredNode, TreeCopy
from treesearch.exports.wording import instruction, observation_text

_KINDS = "run", "write", "patch", "session", "sequence"
_TOKEN_LISTS = {"prompt_token_ids": (int,), "completion_token_ids": (int,), "logprobs": (int, float)}


def trajectories(copy: TreeCopy, only: str | None = None) -> Iterator[dict[str, Any]]:
    """One for each leaf, or for `only` that node. A step is copied context in all but the first that holds it."""
    agent, told = {"name": "treesearch", "version": version("treesearch")}, set[str]()
    leaves = "select id from copied where id not in (select parent from copied where parent is not null) order by seq"
    for (end,) in [(only,)] if only else copy.db.execute(leaves):
        path = copy.path(end)
        yield {
            "schema_version": "ATIF-v1.8",
            "session_id": copy.tree.id,
            "trajectory_id": end,
            "agent": agent,
            "steps": [_step(copy, node) | ({"is_copied_context": True} if node.id in told else {}) for node in path],
            "final_metrics": {"total_steps": len(path)},
            "extra": {"tree": copy.tree.name, "node": end, "reward": path[-1].reward, "terminal": path[-1].terminal},
        }
        told.update(node.id for node in path)


def _step(copy: TreeCopy, node: ScoredNode) -> dict[str, Any]:
    extra = node.model_dump(include={"reward", "scores", "value", "visits", "metadata"})
    extra["node"] = node.id
    timestamp = datetime.fromtimestamp(node.created, UTC).isoformat()
    step = {"step_id": node.depth + 1, "timestamp": timestamp, "extra": extra}
    if node.parent is None:
        return step | {"source": "user", "message": instruction(copy.tree)}
    if node.action is None:
        return step | {"source": "system", "message": "A sandbox was checkpointed."}
    said, kind = node.metadata.get("message"), next((kind for kind in _KINDS if kind in node.action), "action")
    result: dict[str, Any] = {"source_call_id": node.id, "content": observation_text(node.observation)}
    if node.observation:
        result["extra"] = node.observation.model_dump(exclude={"stdout", "stderr"}, exclude_none=True)
    metrics = {
        name: extra["metadata"].pop(name)
        for name, types in _TOKEN_LISTS.items()
        if isinstance(values := node.metadata.get(name), list) and all(type(value) in types for value in values)
    }
    return step | {
        "source": "agent",
        "message": said if isinstance(said, str) else "",
        "tool_calls": [{"tool_call_id": node.id, "function_name": kind, "arguments": node.action}],
        "observation": {"results": [result]},
        **({"metrics": metrics} if metrics else {}),
    }
