"""What a model saw and said, as nodes keep it. Policies write this, and the exports read it."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from treesearch.models.actions import Observation
from treesearch.models.agent_calls import Message, message_in
from treesearch.models.records import NodeRecord
from treesearch.models.tokens import shared_length

DEFAULT_MAX_OUTPUT = 6000
_MAX_NESTING = 56
"""It leaves room for the request to the server that holds the value."""


class _Function(BaseModel):
    name: str
    arguments: str


class _ToolCall(BaseModel):
    id: str
    function: _Function


_TOOL_CALLS = TypeAdapter(list[_ToolCall])


class PromptDelta(BaseModel):
    """The prompt that a node's action was sampled from. Whole prompts would take room that grows as depth squared."""

    kept: int = Field(ge=0, description="How many messages it shares with the last prompt above it on the path.")
    messages: list[Message] = Field(description="Those that follow.")
    tools: list[Message] | None = None


def delta_of(node: NodeRecord) -> PromptDelta | None:
    try:
        return PromptDelta.model_validate(node.metadata.get("prompt_delta"))
    except ValidationError:
        return None


def last_prompt(path: Iterable[NodeRecord]) -> list[Message]:
    """That of the last node on the path that has one."""
    prompt: list[Message] = []
    for delta in filter(None, map(delta_of, path)):
        prompt[delta.kept :] = delta.messages
    return prompt


def last_agent_step(upwards: Iterable[NodeRecord]) -> NodeRecord | None:
    """Given a path from its end. Other actions leave an agent's call held, so it is that node's."""

    def drives_agent(action: dict[str, Any]) -> bool:
        return "agent" in action or "reply" in action or any(map(drives_agent, action.get("sequence", ())))

    return next((node for node in upwards if drives_agent(node.action or {})), None)


def delta_to(prompt: list[Message], path: Sequence[NodeRecord], tools: list[Message] | None) -> dict[str, Any]:
    """For a child of the path's last node."""
    kept = shared_length(last_prompt(path), prompt)
    return {"kept": kept, "messages": prompt[kept:]} | ({"tools": tools} if tools else {})


def reply_of(node: NodeRecord) -> Message | None:
    """The assistant's message that made the node."""
    if message := message_in((node.action or {}).get("reply")):
        return message
    if not isinstance(text := node.metadata.get("message"), str):
        return None
    reply = {"role": "assistant", "content": text}
    with suppress(ValidationError):  # Anyone may write metadata, so it may have any shape.
        if _TOOL_CALLS.validate_python(node.metadata.get("tool_calls")):
            return reply | {"tool_calls": node.metadata["tool_calls"]}
    return reply


def arguments_of(call: Message) -> dict[str, Any] | None:
    """None if the model wrote no JSON object."""
    try:
        arguments = json.loads(call["function"]["arguments"], strict=False)
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def storable(text: str) -> str:
    """The server takes no NUL or lone surrogate, so each becomes U+FFFD."""
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text)


def storable_json(value: Any, room: int = _MAX_NESTING) -> Any:
    """With `storable` text. Raises `ValueError` for what nests too deep, or is no finite number."""
    if isinstance(value, dict | list) and not room:
        raise ValueError(f"it nests over {_MAX_NESTING} deep")
    if isinstance(value, dict):
        return {storable(name): storable_json(item, room - 1) for name, item in value.items()}
    if isinstance(value, list):
        return [storable_json(item, room - 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"it has the number {value}")
    return storable(value) if isinstance(value, str) else value


def render(seen: Observation, limit: int = DEFAULT_MAX_OUTPUT) -> str:
    """What a model is told of a command, unless its policy has a renderer of its own."""
    output, half = seen.stdout + seen.stderr, limit // 2
    if len(output) > limit:
        output = f"{output[:half]}\n[{len(output) - 2 * half} characters left out]\n{output[len(output) - half :]}"
    return f"{'It timed out' if seen.timed_out else f'Exit code {seen.exit_code}'}.\n{output}"


def answers_to(node: NodeRecord, renderer: Callable[[Observation], str] = render) -> list[Message]:
    """The messages that follow the node's reply: one for each tool call, or else one from the user."""
    calls = (reply_of(node) or {}).get("tool_calls", [])
    seen, error = node.observation or Observation(), node.metadata.get("format_error")
    if error or "noop" in (node.action or {}):
        texts = [error or "Nothing was run."] * max(1, len(calls))
    elif len(calls) > 1 and seen.steps and len(seen.steps) == len(calls):
        texts = [*map(renderer, seen.steps)]
    else:
        texts = [renderer(seen), *["See the first call's result."] * (len(calls) - 1)]
    texts = [*map(storable, texts)]  # They are kept with the next step, as its prompt.
    if not calls:
        return [{"role": "user", "content": texts[0]}]
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in zip(calls, texts, strict=True)
    ]
