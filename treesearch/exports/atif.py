"""Paths as documents in Harbor's Agent Trajectory Interchange Format."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from itertools import islice
from typing import Any

from treesearch.errors import InvalidRequest
from treesearch.exports.json_lines import LazyList
from treesearch.lineage.tree_reader import NodePath, ScoredNode, TreeCopy
from treesearch.models.actions import KINDS
from treesearch.models.agent_calls import Message, messages_since_reply, prompt_in, reasoning_in, tools_in
from treesearch.models.conversations import answers_to, arguments_of, delta_of, last_prompt, reply_of
from treesearch.models.formatting import instruction, observation_text
from treesearch.models.tokens import has_step_tokens, shared_length, tokens_of

Step = dict[str, Any]

_SOURCES = {"system": "system", "developer": "system", "assistant": "agent"}
_TOKEN_LISTS = {"prompt_token_ids": (int,), "completion_token_ids": (int,), "logprobs": (int, float)}


@dataclass
class _Conversation:
    """What the model was sent along a path, besides its own replies."""

    opening: list[Message] = field(default_factory=list)
    answers: dict[str, list[Message]] = field(default_factory=dict)
    """By node: what it was told of that reply."""
    following: dict[str, list[Message]] = field(default_factory=dict)
    """By node: what an agent's call there holds that answers no reply, as its first does."""
    tools: list[Message] | None = None
    starts: set[str] = field(default_factory=set)
    """The nodes at which an agent started. They are no steps of the model's."""


def trajectories(copy: TreeCopy) -> Iterator[dict[str, Any]]:
    """One for each leaf, to be written before the next is drawn. A step is copied context in all but the first."""
    agent, exported = {"name": "treesearch", "version": version("treesearch")}, set[str]()
    for end in copy.leaves():
        path = copy.path(end)
        sent, last = _as_called(path) or _as_sampled(path, instruction(copy.tree)), path[-1]
        others = len(sent.opening) + sum(map(len, sent.following.values())) - len(sent.starts)
        yield {
            "schema_version": "ATIF-v1.8",
            "session_id": copy.tree.id,
            "trajectory_id": end,
            "agent": agent | ({"tool_definitions": sent.tools} if sent.tools else {}),
            "steps": LazyList(partial(_numbered, _steps(path, sent), exported)),
            "final_metrics": {"total_steps": others + len(path) - 1},
            "extra": {"tree": copy.tree.name, "node": end, "reward": last.reward, "terminal": last.terminal},
        }


def _numbered(steps: Iterator[Step], exported: set[str]) -> Iterator[Step]:
    nodes = []
    for number, step in enumerate(steps, 1):
        nodes.append(step["extra"]["node"])
        yield {"step_id": number} | step | ({"is_copied_context": True} if nodes[-1] in exported else {})
    exported.update(nodes)


def _steps(path: NodePath, sent: _Conversation) -> Iterator[Step]:
    yield from _plain_steps(path[0], sent.opening)
    sequence: list[int] = []
    for node in islice(path, 1, None):
        metrics: Step = {}
        with suppress(InvalidRequest):  # Anyone may write metadata, so it may have any shape.
            if tokens := tokens_of(node):
                prompt, logprobs = tokens.prompt(sequence), tokens.logprobs or [None]
                sequence = prompt + tokens.completion_ids
                metrics = {"prompt_token_ids": prompt, "completion_token_ids": tokens.completion_ids}
                metrics |= {} if None in logprobs else {"logprobs": logprobs}
        if node.action is None:
            yield _about(node) | {"source": "system", "message": "A sandbox was checkpointed."}
        elif node.id not in sent.starts:
            yield _agent_step(node, node.action, sent.answers.get(node.id), metrics)
        yield from _plain_steps(node, sent.following.get(node.id, []))


def _plain_steps(node: ScoredNode, messages: list[Message]) -> Iterator[Step]:
    for message in messages:
        yield _about(node) | {"source": _SOURCES.get(str(message.get("role")), "user"), "message": _text(message)}


def _as_called(path: NodePath) -> _Conversation | None:
    """From an agent's own calls, if the path has any. It may hold several conversations at once."""
    sent, unanswered, previous = _Conversation(), dict[str, Message](), None
    for node in path:
        if "reply" in (node.action or {}) and (reply := reply_of(node)):
            unanswered[node.id] = reply
        if not node.observation or (request := node.observation.request) is None:
            continue
        prompt, news = prompt_in(request), messages_since_reply(request)
        if len(news) < len(prompt) and (answered := _find(prompt[-len(news) - 1], unanswered)):
            sent.answers[answered] = news
            del unanswered[answered]
        else:
            sent.following[node.id] = prompt[shared_length(previous or [], prompt) :]
        sent.starts |= {node.id} if "agent" in (node.action or {}) else set()
        sent.tools, previous = tools_in(request) or sent.tools, prompt
    return None if previous is None else sent


def _find(quoted: Message, replies: dict[str, Message]) -> str | None:
    """The node of the latest reply that it quotes. An agent may rename the calls, and trim the text."""

    def calls(message: Message) -> list[str]:
        return [call["id"] for call in message.get("tool_calls", ())]

    def outline(message: Message) -> object:
        return message["content"].strip(), len(calls(message))

    alike = [node for node, reply in replies.items() if outline(reply) == outline(quoted)]
    same = [node for node, reply in replies.items() if calls(reply) == calls(quoted) != []]
    return next(reversed(same or alike), None)


def _as_sampled(path: NodePath, instruction: str) -> _Conversation:
    """The path's last prompt, cut up: what came before any step, and what followed each step's reply."""
    last = max((at for at, node in enumerate(path) if delta_of(node)), default=0)
    prompt, answers = last_prompt(islice(path, last + 1)), {}
    starts = [at for at, message in enumerate(prompt) if message.get("role") == "assistant"]
    replied = [node.id for node in islice(path, last) if node.observation and reply_of(node)]
    for node, start in zip(reversed(replied), reversed(starts), strict=False):
        prompt, answers[node] = prompt[:start], prompt[start + 1 :]
    tools = next((delta.tools for delta in map(delta_of, reversed(path)) if delta), None)
    return _Conversation(prompt or [{"content": instruction}], answers, tools=tools)


def _about(node: ScoredNode) -> Step:
    extra = node.model_dump(include={"reward", "scores", "value", "visits", "metadata"})
    extra["node"] = node.id
    if delta_of(node):  # The steps themselves say it.
        del extra["metadata"]["prompt_delta"]
    return {"timestamp": datetime.fromtimestamp(node.created, UTC).isoformat(), "extra": extra}


def _agent_step(node: ScoredNode, action: dict[str, Any], answers: list[Message] | None, tokens: Step) -> Step:
    step, reply = _about(node), reply_of(node) or {"content": ""}
    calls = _calls(node, action, reply)
    results = _results(node, action, answers, [call["tool_call_id"] for call in calls])
    if tokens and has_step_tokens(node):  # The metrics say it.
        del step["extra"]["metadata"]["tokens"]
    metrics = tokens | {
        name: step["extra"]["metadata"].pop(name)
        for name, types in _TOKEN_LISTS.items()
        if isinstance(values := node.metadata.get(name), list) and all(type(value) in types for value in values)
    }
    parts: Step = {"tool_calls": calls, "observation": results and {"results": results}, "metrics": metrics}
    if isinstance(reasoning := node.metadata.get("reasoning", reasoning_in(action.get("reply")) or None), str):
        parts["reasoning_content"] = reasoning
    return step | {"source": "agent", "message": reply["content"]} | {key: part for key, part in parts.items() if part}


def _calls(node: ScoredNode, action: dict[str, Any], reply: Message) -> list[Step]:
    """The model's own or, if it made none, one that stands for the action."""
    if (delta_of(node) or "reply" in action) and "tool_calls" in reply:
        return [_call(call["id"], call["function"]["name"], arguments_of(call) or {}) for call in reply["tool_calls"]]
    kind = next((kind for kind in KINDS if kind in action), "action")
    return [] if kind in ("noop", "reply") else [_call(node.id, kind, action)]


def _call(id: str, function: str, arguments: dict[str, Any]) -> Step:
    return {"tool_call_id": id, "function_name": function, "arguments": arguments}


def _results(node: ScoredNode, action: dict[str, Any], answers: list[Message] | None, calls: list[str]) -> list[Step]:
    """What the model was told of the step, where that is known. The raw output is then in `extra`."""
    if answers is None and "noop" in action and "format_error" not in node.metadata:
        return []
    if answers is None and node.observation and node.observation.request is not None:
        return []
    if answers is None and delta_of(node):
        answers = answers_to(node)
    texts = [observation_text(node.observation)] if answers is None else [*map(_text, answers)]
    results: list[Step] = [{"content": text} for text in texts]
    for result, call in zip(results, calls, strict=False):
        result["source_call_id"] = call
    if results and node.observation and "noop" not in action:
        repeated = {"stdout", "stderr"} if answers is None else set()
        results[0]["extra"] = node.observation.model_dump(exclude=repeated | {"request"}, exclude_none=True)
    return results


def _text(message: Message) -> str:
    return content if isinstance(content := message.get("content") or "", str) else json.dumps(content)
