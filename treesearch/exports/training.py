"""Rows to train on: nodes, preference pairs and advantages."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import chain, combinations
from math import isclose
from statistics import fmean, pstdev
from typing import Any

from treesearch.exports.json_lines import LazyList
from treesearch.lineage.tree_reader import NodePath, ScoredNode, TreeCopy
from treesearch.models.agent_calls import content_and_calls, prompt_in, tools_in
from treesearch.models.conversations import delta_of, last_agent_step, last_prompt, reply_of
from treesearch.models.formatting import action_text, instruction, observation_text

Row = dict[str, Any]


def nodes(copy: TreeCopy) -> Iterator[Row]:
    for node, parent in _with_parents(copy):
        yield node.model_dump(exclude={"pending"}) | {
            "parent_value": parent and parent.value,
            "root_value": copy.origin.value,
            "parent_mean_reward": parent and parent.mean_reward,
            "root_mean_reward": copy.origin.mean_reward,
        }


def advantages(copy: TreeCopy, own: list[float], others: list[float]) -> Iterator[Row]:
    """`own` are the rewards of this tree's outcomes, and `others` those of the rest of its group."""
    within, across = _standardizer(own), _standardizer(own + others)
    for node, parent in _with_parents(copy):
        if parent is None or node.mean_reward is None:
            continue
        assert parent.mean_reward is not None and copy.origin.mean_reward is not None
        intra, inter = within(node.mean_reward), across(node.mean_reward)
        yield node.model_dump(include={"id", "tree", "parent", "depth", "action", "outcomes", "metadata"}) | {
            "mean_reward": node.mean_reward,
            "advantage": node.mean_reward - parent.mean_reward,
            "global_advantage": node.mean_reward - copy.origin.mean_reward,
            "intra_tree_advantage": intra,
            "inter_tree_advantage": inter,
            "grpo_advantage": intra + inter,
        }


def preferences(copy: TreeCopy, min_gap: float) -> Iterator[Row]:
    """In TRL's conversational form."""
    for parent, ranked in copy.ranked_siblings():
        sample = _samples(copy, parent)
        for (chosen, high), (rejected, low) in combinations(ranked, 2):
            if _apart(high, low, min_gap):
                (context, better), (other_context, worse) = sample(chosen), sample(rejected)
                if context == other_context and content_and_calls(better) != content_and_calls(worse):
                    yield context | {
                        "chosen": [better],
                        "rejected": [worse],
                        "chosen_score": high,
                        "rejected_score": low,
                        "chosen_node": chosen,
                        "rejected_node": rejected,
                    }


def _apart(high: float, low: float, min_gap: float) -> bool:
    """Rounding neither breaks a tie nor narrows a gap: 0.3 - 0.1 is a little under 0.2."""
    return not isclose(high, low, rel_tol=1e-12) and (high - low >= min_gap or isclose(high - low, min_gap))


def _samples(copy: TreeCopy, parent: str) -> Callable[[str], tuple[Row, Row]]:
    """Gives a child's prompt, with any tools, and its reply."""
    path = cache(lambda: copy.path(parent))
    held = cache(lambda: (last := last_agent_step(reversed(path()))) and last.observation)
    fallback = {"prompt": LazyList(lambda: _conversation(copy, path()))}

    @lru_cache(64)
    def sample(child: str) -> tuple[Row, Row]:
        node = copy.node(child)
        if delta := delta_of(node):
            return _context(last_prompt(chain(path(), [node])), delta.tools), _reply(node)
        if "reply" in (node.action or {}) and (seen := held()) and (request := seen.request) is not None:
            return _context(prompt_in(request), tools_in(request)), _reply(node)
        return fallback, _reply(node)

    return sample


def _context(prompt: list[Row], tools: list[Row] | None) -> Row:
    return {"prompt": prompt} | ({"tools": tools} if tools else {})


def _conversation(copy: TreeCopy, path: NodePath) -> Iterator[Row]:
    """For steps that did not keep their prompt."""
    yield {"role": "user", "content": instruction(copy.tree)}
    for step in path:
        if step.action:
            yield _reply(step)
            yield {"role": "user", "content": observation_text(step.observation)}


def _reply(node: ScoredNode) -> Row:
    return reply_of(node) or {"role": "assistant", "content": action_text(node.action)}


def _with_parents(copy: TreeCopy) -> Iterator[tuple[ScoredNode, ScoredNode | None]]:
    parent_of = lru_cache(8)(copy.node)
    return ((node, parent_of(node.parent) if node.parent else None) for node in copy.nodes())


def _standardizer(rewards: list[float]) -> Callable[[float], float]:
    mean, deviation = (fmean(rewards), pstdev(rewards)) if rewards else (0, 0)
    return lambda reward: (reward - mean) / deviation if deviation else 0.0
