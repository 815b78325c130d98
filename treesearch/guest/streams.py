"""A model's whole reply as the server-sent events that each API would have streamed."""

import json
from collections.abc import Iterator
from typing import Any

from treesearch.models.actions import ModelPath

Event = dict[str, Any]


def as_stream(path: ModelPath, reply: Event, with_usage: bool) -> str:
    """Raises `LookupError`, `TypeError` or `AttributeError` if the reply is not one of that API's."""
    if path == "/chat/completions":
        lines = [f"data: {data}" for data in (*map(json.dumps, _chunks(reply, with_usage)), "[DONE]")]
    elif path == "/responses":
        lines = [_named(event | {"sequence_number": at}) for at, event in enumerate(_response_events(reply))]
    else:
        lines = [*map(_named, _message_events(reply))]
    return "".join(f"{line}\n\n" for line in lines)


def _named(event: Event) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}"


def _chunks(reply: Event, with_usage: bool) -> Iterator[Event]:
    shared = {"id": "chatcmpl-0", "created": 0, "model": ""} | reply | {"object": "chat.completion.chunk"}
    usage = shared.pop("usage", None)
    for index, choice in enumerate(reply["choices"]):
        delta: Event = {name: value for name, value in choice["message"].items() if value is not None}
        delta.setdefault("role", "assistant")
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls)]
        reason = choice.get("finish_reason") or ("tool_calls" if calls else "stop")
        first = {"index": index, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        yield shared | {"choices": [first]}
        yield shared | {"choices": [{"index": index, "delta": {}, "finish_reason": reason}]}
    if with_usage and usage:
        yield shared | {"choices": [], "usage": usage}


def _response_events(reply: Event) -> Iterator[Event]:
    begun: Event = reply | {"status": "in_progress", "output": [], "usage": None}
    yield from ({"type": f"response.{stage}", "response": begun} for stage in ("created", "in_progress"))
    for index, item in enumerate(reply["output"]):
        streamed = _STREAMED_FIELDS.get(item["type"])
        empty = item | ({streamed: type(item[streamed])()} if streamed in item else {})
        yield {"type": "response.output_item.added", "output_index": index, "item": empty}
        yield from ({"item_id": item.get("id"), "output_index": index} | event for event in _item_events(item))
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    status = reply["status"] if reply.get("status") in ("incomplete", "failed") else "completed"
    yield {"type": f"response.{status}", "response": reply}


_STREAMED_FIELDS = {
    "message": "content",
    "reasoning": "summary",
    "function_call": "arguments",
    "custom_tool_call": "input",
}


def _item_events(item: Event) -> Iterator[Event]:
    match item:
        case {"type": "function_call", "arguments": text}:
            yield from _text_events("function_call_arguments", "arguments", text, {})
        case {"type": "custom_tool_call", "input": text}:
            yield from _text_events("custom_tool_call_input", "input", text, {})
        case {"type": "message", "content": parts}:
            for at, part in enumerate(parts):
                kind, field = ("refusal", "refusal") if part["type"] == "refusal" else ("output_text", "text")
                yield from _part_events("content_part", kind, field, part, {"content_index": at, "logprobs": []})
        case {"type": "reasoning", "summary": parts}:
            for at, part in enumerate(parts):
                yield from _part_events(
                    "reasoning_summary_part", "reasoning_summary_text", "text", part, {"summary_index": at}
                )


def _part_events(part_kind: str, text_kind: str, field: str, part: Event, place: Event) -> Iterator[Event]:
    yield place | {"type": f"response.{part_kind}.added", "part": part | {field: ""}}
    yield from _text_events(text_kind, field, part[field], place)
    yield place | {"type": f"response.{part_kind}.done", "part": part}


def _text_events(kind: str, field: str, text: str, place: Event) -> Iterator[Event]:
    yield place | {"type": f"response.{kind}.delta", "delta": text}
    yield place | {"type": f"response.{kind}.done", field: text}


def _message_events(reply: Event) -> Iterator[Event]:
    usage = {"input_tokens": 0, "output_tokens": 0} | (reply.get("usage") or {})
    ending = {"stop_reason": reply.get("stop_reason") or "end_turn", "stop_sequence": reply.get("stop_sequence")}
    begun = {"id": "msg_0", "type": "message", "role": "assistant", "model": ""} | reply | dict.fromkeys(ending)
    yield {"type": "message_start", "message": begun | {"content": [], "usage": usage}}
    for index, block in enumerate(reply["content"]):
        empty, deltas = _in_deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _in_deltas(block: Event) -> tuple[Event, list[Event]]:
    """A block's fields as they start, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    texts = {name: block[name] for name in ("text", "thinking", "signature") if name in block}
    return dict.fromkeys(texts, ""), [{"type": f"{name}_delta", name: text} for name, text in texts.items()]
