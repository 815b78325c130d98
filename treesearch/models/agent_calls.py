"""An agent's calls and their replies as chat messages, whichever API they use. Both may have any shape."""

import json
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]

_ROLES = "system", "developer", "user", "assistant", "tool"


def prompt_in(request: dict[str, Any]) -> list[Message]:
    """Text, tool calls and their results. An image or a file is only named, and reasoning is left out."""
    system, items = request.get("system") or request.get("instructions"), request.get("messages", request.get("input"))
    opening = [{"role": "system", "content": system}] if system else []
    return messages_in(opening + (items if isinstance(items, list) else [{"role": "user", "content": items}]))


def tools_in(request: dict[str, Any]) -> list[Message]:
    """The functions that it offers, as Chat Completions has them."""
    functions = []
    for tool in _objects(request.get("tools")):
        if isinstance(function := tool.get("function", tool), dict) and isinstance(function.get("name"), str):
            schema = function.get("parameters") or function.get("input_schema") or {}
            described = {"name": function["name"], "description": _text(function.get("description"))}
            functions.append({"type": "function", "function": described | {"parameters": schema}})
    return functions


def messages_since_reply(request: dict[str, Any]) -> list[Message]:
    """What follows the model's last reply: the results of its tools, or the whole of a first prompt."""
    prompt = prompt_in(request)
    return prompt[max((at + 1 for at, it in enumerate(prompt) if it["role"] == "assistant"), default=0) :]


def message_in(reply: Any) -> Message | None:
    """What the model said. There is nothing in an error."""
    match reply:
        case {"choices": [{"message": dict(message)}, *_]} | ({"content": list()} as message):
            items = [message | {"role": "assistant"}]
        case {"output": list(items)}:
            items = [{"role": "assistant"}, *items]
        case _:
            return None
    return next((it for it in messages_in(items) if it["role"] == "assistant"), None)


def reasoning_in(reply: Any) -> str:
    match reply:
        case {"choices": [{"message": dict(message)}, *_]}:
            return _text(message.get("reasoning_content") or message.get("reasoning"))
        case {"content": list(parts)} | {"output": list(parts)}:
            thoughts = (it for it in _objects(parts) if it.get("type") in ("thinking", "reasoning"))
            return "".join(_text(it.get("thinking") or it.get("content") or it.get("summary")) for it in thoughts)
    return ""


def content_and_calls(message: Message) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Without the calls' ids, which differ every time."""
    calls = (call["function"] for call in message.get("tool_calls", ()))
    return message["content"], tuple((call["name"], call["arguments"]) for call in calls)


def messages_in(items: list[Any]) -> list[Message]:
    messages: list[Message] = []
    for message in (message for item in _objects(items) for message in _messages_of(item)):
        if messages and message["role"] == messages[-1]["role"] == "assistant":  # Responses has an item for each part.
            messages[-1]["content"] += message["content"]
            if calls := message.get("tool_calls"):
                messages[-1].setdefault("tool_calls", []).extend(calls)
        else:
            messages.append(message)
    return messages


def _messages_of(item: Message) -> Iterator[Message]:
    kind, role, content = item.get("type"), item.get("role"), item.get("content")
    if kind in ("function_call", "custom_tool_call"):
        yield {"role": "assistant", "content": "", "tool_calls": [_call(item.get("call_id"), item)]}
    elif kind in ("function_call_output", "custom_tool_call_output"):
        yield _result(item.get("call_id"), item.get("output"))
    elif role == "tool":
        yield _result(item.get("tool_call_id"), content)
    elif role in _ROLES:
        results = [it for it in _objects(content) if it.get("type") == "tool_result"]
        yield from (_result(it.get("tool_use_id"), it.get("content")) for it in results)
        uses = [it for it in _objects(content) if it.get("type") == "tool_use"] + _objects(item.get("tool_calls"))
        calls = [_call(it.get("id"), it.get("function") or it.get("custom") or it) for it in uses]
        if (text := _text(content)) or not results:
            yield {"role": role, "content": text} | ({"tool_calls": calls} if calls else {})


def _call(id: Any, function: Any) -> Message:
    function = function if isinstance(function, dict) else {}
    arguments = function.get("arguments", function.get("input", {}))
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    called = {"name": _text(function.get("name")), "arguments": arguments}
    return {"id": _text(id), "type": "function", "function": called}


def _result(call: Any, content: Any) -> Message:
    return {"role": "tool", "tool_call_id": _text(call), "content": _text(content)}


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(map(_part_text, _objects(content)))


def _part_text(part: Message) -> str:
    if isinstance(text := part.get("text", part.get("refusal")), str):
        return text
    kind = _text(part.get("type"))
    return "" if kind in ("tool_use", "tool_result", "thinking", "redacted_thinking") else f"[{kind}]"


def _objects(value: Any) -> list[Message]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
