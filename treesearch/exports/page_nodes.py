"""A node as the browser's page shows it: its record, and what a model was sent and said there."""

from typing import Any

from treesearch.models.agent_calls import messages_in, messages_since_reply, reasoning_in, tools_in
from treesearch.models.conversations import delta_of, reply_of
from treesearch.models.records import NodeRecord
from treesearch.models.tokens import has_step_tokens

Fields = dict[str, Any]


def page_node(node: NodeRecord) -> Fields:
    """An agent's call is left out, since it repeats the whole path. So is the metadata that `turn` stands for."""
    record = node.model_dump(exclude={"observation": {"stdout_base64", "stderr_base64", "request"}})
    if turn := _turn(node):
        told = {"prompt_delta"} if delta_of(node) else set()
        told |= {"tokens"} if has_step_tokens(node) else set()
        told |= {"message", "tool_calls", "reasoning"} if turn.get("reply") else set()
        record["metadata"] = {name: value for name, value in node.metadata.items() if name not in told}
    return record | {"turn": turn}


def _turn(node: NodeRecord) -> Fields | None:
    """Messages `before` and `after` the model's `reply`, as far as this node knows them."""
    turn: Fields = {}
    body = (node.action or {}).get("reply")
    if delta := delta_of(node):
        turn |= {"before": messages_in(delta.messages), "kept": delta.kept, "length": delta.kept + len(delta.messages)}
        turn |= {"tools": tools_in({"tools": delta.tools})} if not delta.kept else {}
    if reply := reply_of(node):
        reasoning = node.metadata.get("reasoning", reasoning_in(body))
        turn |= {"reply": reply, "reasoning": reasoning if isinstance(reasoning, str) else ""}
        turn["tokens"] = _token_counts(node, (body if isinstance(body, dict) else node.metadata).get("usage"))
    if node.observation and (request := node.observation.request) is not None:
        turn |= {"after": messages_since_reply(request)} | ({} if body else {"tools": tools_in(request)})
    return turn or None


def _token_counts(node: NodeRecord, usage: Any) -> Fields:
    usage = usage if isinstance(usage, dict) else {}
    cached = (usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ("creation", "read"))
    counts = {
        "completion": usage.get("completion_tokens", usage.get("output_tokens")),
        "total": usage.get("total_tokens"),
    }
    match node.metadata, usage, [*cached]:
        case {"tokens": {"kept": int(kept), "prompt_ids": list(prompt), "completion_ids": list(sampled)}}, _, _:
            counts = {"prompt": kept + len(prompt), "completion": len(sampled)}
        case {"prompt_token_ids": list(prompt), "completion_token_ids": list(sampled)}, _, _:
            counts = {"prompt": len(prompt), "completion": len(sampled)}
        case _, {"prompt_tokens": int(fresh)} | {"input_tokens": int(fresh)}, [int(written), int(read)]:
            counts["prompt"] = fresh + written + read
    return {name: count for name, count in counts.items() if isinstance(count, int)}
