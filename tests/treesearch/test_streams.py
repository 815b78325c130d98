"""A reply that is made a stream, as OpenAI's own client puts it together again."""

import json

import httpx
import openai

from tests.scripted import call
from treesearch.guest.streams import as_stream


def client_given(path, reply):
    response = httpx.Response(200, content=as_stream(path, reply, True), headers={"Content-Type": "text/event-stream"})
    http = httpx.Client(transport=httpx.MockTransport(lambda request: response))
    return openai.OpenAI(base_url="http://127.0.0.1:1/v1", api_key="k", http_client=http)


def test_chat_completions():
    message = {"role": "assistant", "content": "Two\n\ndata: lines.", "reasoning_content": "Hm."}
    calls = [call("a", {"command": "ls"}), call("b", {"path": "é"}, "read")]
    choices = [{"message": message | {"tool_calls": calls}}, {"message": message, "finish_reason": "length"}]
    usage = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}
    client = client_given("/chat/completions", {"choices": choices, "usage": usage})
    with client.chat.completions.stream(model="m", messages=[]) as stream:
        whole = stream.until_done().current_completion_snapshot.to_dict(exclude_none=True)
    assert [choice["finish_reason"] for choice in whole["choices"]] == ["tool_calls", "length"]
    assert whole["choices"][1]["message"] == message and whole["usage"] == usage
    assert whole["choices"][0]["message"]["tool_calls"] == [it | {"index": at} for at, it in enumerate(calls)]


def test_responses():
    text = {"type": "output_text", "text": "Hello.", "annotations": []}
    output = [
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "id": "m", "role": "assistant", "content": [text]},
        {"type": "function_call", "id": "f", "call_id": "c", "name": "bash", "arguments": '{"command": "ls"}'},
    ]
    client = client_given("/responses", {"id": "0", "status": "completed", "output": output})
    with client.responses.stream(model="m", input="") as stream:
        built = {event.type: event.snapshot for event in stream if hasattr(event, "snapshot")}
        assert stream.get_final_response().to_dict(exclude_none=True, warnings=False)["output"] == output
    assert list(built.values()) == ["Hello.", '{"command": "ls"}']


def test_messages():
    content = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "Hello."},
        {"type": "tool_use", "id": "t", "name": "bash", "input": {"command": "ls"}},
    ]
    stream = as_stream("/messages", {"content": content, "stop_reason": "tool_use"}, False)
    names, data = zip(*(event.split("\ndata: ") for event in stream.strip().split("\n\n")), strict=True)
    events = [*map(json.loads, data)]
    assert names == tuple(f"event: {event['type']}" for event in events)
    assert [event["delta"] for event in events if "delta" in event] == [
        {"type": "thinking_delta", "thinking": "Hm."},
        {"type": "signature_delta", "signature": "s"},
        {"type": "text_delta", "text": "Hello."},
        {"type": "input_json_delta", "partial_json": '{"command": "ls"}'},
        {"stop_reason": "tool_use", "stop_sequence": None},
    ]
    assert (events[0]["message"]["content"], events[-1]["type"]) == ([], "message_stop")
