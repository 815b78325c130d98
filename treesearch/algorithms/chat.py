"""A policy behind any OpenAI-compatible endpoint."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from treesearch.algorithms.conversation import Completion, ConversationPolicy, Parser, Renderer
from treesearch.algorithms.endpoint import Endpoint
from treesearch.algorithms.replies import leaves_block_open
from treesearch.errors import InvalidRequest
from treesearch.models.agent_calls import Message
from treesearch.models.conversations import DEFAULT_MAX_OUTPUT, storable
from treesearch.sdk.handle import given
from treesearch.sdk.node import Node

_BASH_TOOL = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a command in the shell, and get its output.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    },
}


class ChatPolicy(ConversationPolicy):
    """Samples a shell command, given the conversation on the way to a node. An action's cost is its tokens.

    A reply that finishes, is cut off or cannot be read runs nothing, and its node's metadata says which it was.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        instruction: str,
        *,
        api_key: str | None = None,
        temperature: float | None = None,
        timeout: float = 120,
        system: str | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        tools: bool | Sequence[Mapping[str, Any]] = False,
        extra_body: Mapping[str, Any] | None = None,
        strict: bool = False,
        max_output: int = DEFAULT_MAX_OUTPUT,
        parser: Parser | None = None,
        renderer: Renderer | None = None,
    ) -> None:
        extra = dict(extra_body or {})
        if "messages" in extra or extra.get("stream") or extra.get("n", 1) != 1:
            raise InvalidRequest("extra_body cannot set messages, stream or n, since each step is one whole reply")
        self._endpoint = Endpoint(base_url.rstrip("/").removesuffix("/chat/completions"), api_key)
        self._options = given(model=model, temperature=temperature, max_tokens=max_tokens)
        self._options |= given(stop=([stop] if isinstance(stop, str) else list(stop)) or None)
        self._options |= given(tools=[_BASH_TOOL] if tools is True else [*map(dict, tools or ())] or None) | extra
        super().__init__(instruction, system, self._options.get("tools"), timeout, strict, max_output, parser, renderer)

    async def _complete(self, prompt: list[Message], path: list[Node]) -> Completion:
        body = self._options | {"messages": prompt}
        completion = await self._endpoint.post("/chat/completions", body, _read, "a chat completion")
        # The endpoint leaves out the stop string that it met, and that may have been the closing fence.
        stops_at_fence = "```" in str(self._options.get("stop"))
        if stops_at_fence and not completion.cut_off and leaves_block_open(completion.text):
            return replace(completion, text=completion.text.removesuffix("\n") + "\n```")
        return completion


def _read(body: Any) -> Completion:
    choice, usage = body["choices"][0], body.get("usage") or {}
    message = choice["message"]
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    counts = {name: usage[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens") if usage.get(name)}
    return Completion(
        _text(message.get("content")),
        (choice.get("finish_reason") or "").lower() or None,
        float(counts.get("total_tokens") or sum(counts.values())),
        [*map(_tool_call, message.get("tool_calls") or ())],
        given(reasoning=_text(reasoning) if reasoning and isinstance(reasoning, str) else None, usage=counts or None),
    )


def _text(content: Any) -> str:
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    return storable(content or "")


def _tool_call(call: Message) -> Message:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    function = {"name": _text(name), "arguments": _text(arguments)}
    return call | {"id": _text(call.get("id")), "type": "function", "function": function}
