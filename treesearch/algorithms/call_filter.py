"""What of an agent's call is sent to the model's endpoint.

The guest wrote the call. Proxies take an address or a key from a call's body, servers fetch the images that it links
to, and providers run tools that reach the internet. So only known fields pass, with no such link or tool in them.
"""

import re
from typing import Any

from treesearch.models.actions import ModelPath

_CONVERSATION = "messages", "input", "system", "instructions"
_SHARED = "tools tool_choice temperature top_p"
_OPTIONS: dict[ModelPath, list[str]] = {
    "/chat/completions": f"""{_SHARED} parallel_tool_calls functions function_call response_format stop top_k n
        frequency_penalty presence_penalty logit_bias logprobs top_logprobs max_tokens max_completion_tokens
        reasoning_effort reasoning thinking verbosity prediction prompt_cache_key""".split(),
    "/responses": f"""{_SHARED} parallel_tool_calls text reasoning include max_output_tokens top_logprobs truncation
        previous_response_id store prompt_cache_key""".split(),
    "/messages": f"{_SHARED} max_tokens stop_sequences top_k thinking output_config cache_control".split(),
}
_LENGTHS = "max_completion_tokens", "max_output_tokens", "max_tokens"
_WITH_TOOLS = "tools", "tool_choice", "parallel_tool_calls"
_MAX_CHOICES = 16
_AGENTS_OWN_TOOL = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|(bash|text_editor|computer|memory)_\d+"
)
_TOOL_FIELDS = {
    *("type", "name", "description", "function", "custom", "parameters", "input_schema", "input_examples", "strict"),
    *("format", "tools", "cache_control", "display_width_px", "display_height_px", "display_number", "max_characters"),
}
_MEDIA = re.compile(r".*url|source|file.*|(input_)?(image|video|audio).*")
_LEFT_OUT = "[A link to a file was left out. Send the file itself.]"


def sendable(path: ModelPath, request: dict[str, Any], max_tokens: int | None) -> dict[str, Any]:
    """It names no model, and asks for no stream. Nor has it a seed, which would make all siblings alike."""
    text_type = "input_text" if path == "/responses" else "text"
    body: dict[str, Any] = {name: _without_links(request[name], text_type) for name in _CONVERSATION if name in request}
    body = dict(_without_hosted_tools(body | {name: request[name] for name in _OPTIONS[path] if name in request}))
    if not body.get("tools"):  # Servers refuse these without any.
        body = {name: value for name, value in body.items() if name not in _WITH_TOOLS}
    if "n" in body:
        body["n"] = _at_most(body["n"] or 1, _MAX_CHOICES)
    if max_tokens:
        usual = "max_output_tokens" if path == "/responses" else "max_tokens"
        for name in [name for name in _LENGTHS if name in body] or [usual]:
            body[name] = _at_most(body.get(name), max_tokens)
        if isinstance(thinking := body.get("thinking"), dict) and "budget_tokens" in thinking:
            body["thinking"] = thinking | {"budget_tokens": _at_most(thinking["budget_tokens"], max_tokens - 1)}
    return body


def _at_most(asked: Any, most: int) -> int:
    return asked if type(asked) is int and 0 < asked < most else most


def _without_hosted_tools(value: Any) -> Any:
    """Responses also takes tools within a namespace, and within items of its input."""
    if isinstance(value, list):
        return [*map(_without_hosted_tools, value)]
    if not isinstance(value, dict) or value.get("type") in ("tool_use", "function"):
        return value
    if isinstance(tools := value.get("tools"), list):
        own = [{name: it[name] for name in it if name in _TOOL_FIELDS} for it in tools if _is_the_agents(it)]
        value = value | {"tools": own}
    return {name: _without_hosted_tools(item) if name in ("input", "tools") else item for name, item in value.items()}


def _is_the_agents(tool: Any) -> bool:
    """Messages gives no type to an agent's own."""
    return isinstance(tool, dict) and bool(
        _AGENTS_OWN_TOOL.fullmatch(str(tool.get("type") or ("input_schema" in tool and "custom")))
    )


def _without_links(value: Any, text_type: str) -> Any:
    if isinstance(value, list):
        return [_without_links(item, text_type) for item in value]
    if not isinstance(value, dict):
        return value
    if any(_MEDIA.fullmatch(name) and _has_link(name, item) for name, item in value.items()):
        return {"type": text_type, "text": _LEFT_OUT}
    nested = "content", "output", "source"  # Not a tool's arguments, which only the agent acts on.
    return {name: _without_links(item, text_type) if name in nested else item for name, item in value.items()}


def _has_link(field: str, media: Any) -> bool:
    if isinstance(media, dict):
        texts = ("data", "content") if media.get("type") in ("text", "content") else ()
        return any(_has_link(name, item) for name, item in media.items() if name not in texts)
    if isinstance(media, list):
        return any(_has_link(field, item) for item in media)
    return isinstance(media, str) and (":" in media or field.endswith("url")) and not media.startswith("data:")
