"""What the policies that ask a model share: the conversation on the way to a node, and what becomes of a reply."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from treesearch.algorithms.jobs import on_a_loop
from treesearch.algorithms.replies import command_in, command_of, require_finish
from treesearch.errors import InvalidRequest
from treesearch.models import conversations
from treesearch.models.actions import Observation
from treesearch.models.agent_calls import Message
from treesearch.models.conversations import storable
from treesearch.sdk.handle import ActionLike, as_action, given
from treesearch.sdk.node import Node
from treesearch.sdk.operations import operation, resolve

_PREAMBLE = "You solve a task on a Linux machine, through a shell that keeps its state between your turns."
_NOT_TEXT = re.compile("[\0\ud800-\udfff\ufffd]")
_CUT_OFF = "length", "max_tokens", "model_length", "content_filter"
_CALLED = "tool_calls", "function_call"
_NOOP: dict[str, Any] = {"noop": True}


Parser = Callable[[dict[str, Any]], ActionLike | None]
Renderer = Callable[[Observation], str]


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: str | None
    cost: float
    tool_calls: list[Message] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def cut_off(self) -> bool:
        return self.finish_reason in _CUT_OFF


class ConversationPolicy(ABC):
    def __init__(
        self,
        instruction: str | Sequence[Mapping[str, Any]],
        system: str | None,
        tools: list[Message] | None,
        timeout: float,
        strict: bool,
        max_output: int,
        parser: Parser | None,
        renderer: Renderer | None,
    ) -> None:
        self._tools, self._timeout, self._strict = tools, timeout, strict
        self._parser = parser or self._parse
        self._renderer = renderer or partial(conversations.render, limit=max_output)

        act = "call the tool" if tools else "give one ```bash block"
        finish = "with the line DONE" if strict else "without a call" if tools else "without a block"
        self._reminder = "" if parser else f" To run a command, {act}. When the task is solved, reply {finish}."
        opening = [{"role": "user", "content": instruction}] if isinstance(instruction, str) else instruction
        if not (opening and all(isinstance(it, Mapping) and isinstance(it.get("content"), str) for it in opening)):
            raise InvalidRequest("an instruction is text, or a list of messages that each have a role and text content")
        if system is None and opening[0].get("role") != "system":
            system = f"""{_PREAMBLE}
In each turn, think briefly and then {act}. You are shown its output. Use no interactive programs.
When the task is solved, reply {finish}."""
        opening = [{"role": "system", "content": system}, *opening] if system else opening
        self._first_messages = [{**message, "content": storable(message["content"])} for message in opening]

    @operation
    async def __call__(self, node: Node, index: int) -> dict[str, Any]:
        path = await resolve(node.path())
        prompt = self._prompt(path)
        completion = await on_a_loop(node, self._complete, prompt, path)
        calls = [it | {"id": it["id"] or f"call_{node.depth}_{at}"} for at, it in enumerate(completion.tool_calls)]
        reply = given(role="assistant", content=completion.text, tool_calls=calls or None)
        action, verdict = self._action_of(reply, completion)
        metadata = {"message": completion.text, "finished": False, **verdict, **completion.metadata}
        metadata |= given(tool_calls=calls or None, finish_reason=completion.finish_reason)
        metadata["prompt_delta"] = conversations.delta_to(prompt, path, self._tools)
        return {**action, "cost": completion.cost, "metadata": {**(action.get("metadata") or {}), **metadata}}

    @operation
    async def messages(self, node: Node) -> list[dict[str, Any]]:
        """Exactly what the model is sent when it is asked for an action from this node."""
        return self._prompt(await resolve(node.path()))

    @abstractmethod
    async def _complete(self, prompt: list[Message], path: list[Node]) -> Completion: ...

    def _prompt(self, path: list[Node]) -> list[Message]:
        messages = [*map(dict[str, Any], self._first_messages)]
        for step in path:
            if step.observation and (reply := conversations.reply_of(step)):
                if calls := reply.get("tool_calls"):
                    reply["tool_calls"] = [*map(_sendable, calls)]
                messages += [reply, *conversations.answers_to(step, self._renderer)]
        return messages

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
