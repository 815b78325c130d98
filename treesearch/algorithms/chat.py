"""A policy behind any OpenAI-compatible endpoint."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from treesearch.algorithms.endpoint import Completion, Endpoint
from treesearch.algorithms.replies import command_in, command_of, leaves_block_open, require_finish
from treesearch.errors import InvalidRequest
from treesearch.models import conversations
from treesearch.models.actions import Observation
from treesearch.models.conversations import MAX_OUTPUT, Message, storable
from treesearch.sdk.handle import ActionLike, as_action, given
from treesearch.sdk.node import Node

_PREAMBLE = "You solve a task on a Linux machine, through a shell that keeps its state between your turns."
_BASH_TOOL = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a command in the shell, and get its output.",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
    },
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff\ufffd]")
_CALLED = "tool_calls", "function_call"
_NOOP: dict[str, Any] = {"noop": True}


class ChatPolicy:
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
        max_output: int = MAX_OUTPUT,
        parser: Callable[[dict[str, Any]], ActionLike | None] | None = None,
        renderer: Callable[[Observation], str] | None = None,
    ) -> None:
        extra = dict(extra_body or {})
        if "messages" in extra or extra.get("stream") or extra.get("n", 1) != 1:
            raise InvalidRequest("extra_body cannot set messages, stream or n, since each step is one whole reply")
        self._endpoint = Endpoint(base_url, api_key)
        self._options = given(model=model, temperature=temperature, max_tokens=max_tokens)
        self._options |= given(stop=([stop] if isinstance(stop, str) else list(stop)) or None)
        self._options |= given(tools=[_BASH_TOOL] if tools is True else [*map(dict, tools or ())] or None) | extra
        self._timeout, self._strict = timeout, strict
        self._parser = parser or self._parse
        self._renderer = renderer or partial(conversations.render, limit=max_output)

        with_tools = bool(self._options.get("tools"))
        act = "call the tool" if with_tools else "give one ```bash block"
        finish = "with the line DONE" if strict else "without a call" if with_tools else "without a block"
        self._reminder = "" if parser else f" To run a command, {act}. When the task is solved, reply {finish}."
        if system is None:
            system = f"""{_PREAMBLE}
In each turn, think briefly and then {act}. You are shown its output. Use no interactive programs.
When the task is solved, reply {finish}."""
        self._first_messages = [{"role": "system", "content": storable(system)}] * bool(system)
        self._first_messages.append({"role": "user", "content": storable(instruction)})

    def __call__(self, node: Node, index: int) -> dict[str, Any]:
        path = node.path()
        prompt = self._prompt(path)
        completion = self._endpoint.complete(self._options | {"messages": prompt})
        reply = self._reply(completion, node)
        action, verdict = self._action_of(reply, completion)
        metadata = {"message": reply["content"], "finished": False, **verdict}
        metadata |= given(tool_calls=reply.get("tool_calls"), reasoning=completion.reasoning or None)
        metadata |= given(finish_reason=completion.finish_reason)
        metadata["prompt_delta"] = conversations.delta_to(prompt, path, self._options.get("tools"))
        return {**action, "cost": completion.tokens, "metadata": {**(action.get("metadata") or {}), **metadata}}

    def messages(self, node: Node) -> list[dict[str, Any]]:
        """Exactly what the model is sent when it is asked for an action from this node."""
        return self._prompt(node.path())

    def _prompt(self, path: list[Node]) -> list[Message]:
        messages = [*map(dict[str, Any], self._first_messages)]
        for step in path:
            if step.observation and (reply := conversations.reply_of(step)):
                if calls := reply.get("tool_calls"):
                    reply["tool_calls"] = [*map(_sendable, calls)]
                messages += [reply, *conversations.answers_to(step, self._renderer)]
        return messages

    def _reply(self, completion: Completion, parent: Node) -> Message:
        text = completion.text
        # The endpoint leaves out the stop string that it met, and that may have been the closing fence.
        stops_at_fence = "```" in str(self._options.get("stop"))
        if stops_at_fence and not completion.cut_off and leaves_block_open(text):
            text = text.removesuffix("\n") + "\n```"
        calls = [
            call | {"id": call["id"] or f"call_{parent.depth}_{at}"} for at, call in enumerate(completion.tool_calls)
        ]
        return given(role="assistant", content=text, tool_calls=calls or None)

    def _action_of(self, reply: Message, completion: Completion) -> tuple[dict[str, Any], dict[str, Any]]:
        """The action, and what the node's metadata says of it."""
        if completion.cut_off:
            return _NOOP, {"ending": "truncated"}
        try:
            action = self._parser(reply)
            if action is None and completion.finish_reason in _CALLED and not completion.tool_calls:
                raise ValueError("the tool call could not be read")  # The endpoint has dropped it.
            if action is None:
                return _NOOP, {"finished": True, "ending": "terminated"}
            return self._in_shell(action) if isinstance(action, str) else as_action(action), {}
        except ValueError as error:
            return _NOOP, {"format_error": storable(f"Format error: {error}. Nothing was run.{self._reminder}")}

    def _parse(self, reply: Message) -> ActionLike | None:
        match [*map(command_of, reply.get("tool_calls", ()))] or [command_in(reply["content"], self._strict)]:
            case [""]:
                require_finish(reply["content"], self._strict)
                return None
            case [command]:
                return command
            case commands:
                return {"sequence": [*map(self._in_shell, commands)], "keep_going": True}

    def _in_shell(self, command: str) -> dict[str, Any]:
        if _NOT_TEXT.search(command):
            raise ValueError("the command has a NUL or a broken character; write such bytes as escapes")
        return {"session": "shell", "input": command, "timeout": self._timeout, "bashrc": True, "merge_stderr": True}


def _sendable(call: Message) -> Message:
    """Servers refuse a conversation whose earlier calls are not JSON. The format error quotes what was written."""
    if conversations.arguments_of(call) is None:
        return call | {"function": call["function"] | {"arguments": "{}"}}
    return call
