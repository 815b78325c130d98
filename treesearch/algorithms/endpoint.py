"""Asking an OpenAI-compatible endpoint for one chat completion."""

import json
import re
from dataclasses import dataclass
from typing import Any

import httpx
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from treesearch.algorithms.search import ContextExceeded
from treesearch.errors import InvalidRequest, Unreachable
from treesearch.models.conversations import Message, storable
from treesearch.sdk.transport import as_json, is_loopback

_TRIES, _PAUSES = 5, wait_chain(*map(wait_fixed, (1, 2, 5, 15)))
_CUT_OFF = "length", "max_tokens", "model_length", "content_filter"
_ABORTED = "abort", "error", "insufficient_system_resource"
# Servers share no code for this, so their wordings are listed.
_TOO_LONG = re.compile(
    r"context[ _-]?(length|size|window|limit|exceeded)|exceed\w*[ _]((the|its|model'?s?|available|max\w*) )*context"
    r"|maximum (model|prompt|input) length|max_model_len|(prompt|input) (is )?too long|too many (input )?tokens"
    r"|exceeds? the (maximum number of tokens|configured limit)|tokens \+ `max_new_tokens`|current length is"
    r"|reduce the length of the (messages|prompt)",
    re.I,
)


@dataclass(frozen=True)
class Completion:
    text: str
    tool_calls: list[Message]
    reasoning: str
    finish_reason: str | None
    tokens: float

    @property
    def cut_off(self) -> bool:
        return self.finish_reason in _CUT_OFF


class _Transient(Unreachable):
    """A failure that another try may get past. Only that of the last try reaches the caller."""


class Endpoint:
    def __init__(self, base_url: str, api_key: str | None) -> None:
        if not re.match(r"https?://[^/\s]+", base_url):
            raise InvalidRequest(f"the model's address {base_url!r} must look like http://HOST:PORT/v1")
        self._url = base_url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._has_answered = False

    @retry(retry=retry_if_exception_type(_Transient), wait=_PAUSES, stop=stop_after_attempt(_TRIES), reraise=True)
    def complete(self, body: dict[str, Any]) -> Completion:
        text, timeout, proxied = as_json(body), httpx.Timeout(900, connect=10), not is_loopback(self._url)
        try:
            response = httpx.post(self._url, content=text, headers=self._headers, timeout=timeout, trust_env=proxied)
        except httpx.TransportError as error:
            if isinstance(error, httpx.ConnectError) and not self._has_answered:  # Otherwise it may be restarting.
                raise Unreachable(f"no model answers at {self._url} ({error}); check the address") from None
            raise _Transient(f"after {_TRIES} tries, the model at {self._url} failed ({error!r})") from None
        self._has_answered = True
        problem = f"answered {response.status_code}: {response.text[:500]}"
        if response.is_success:
            if (completion := self._read(response)).finish_reason not in _ABORTED:
                return completion
        elif response.status_code in (400, 413, 422) and _TOO_LONG.search(response.text[:2000]):
            raise ContextExceeded(f"the conversation is too long for the model at {self._url}, which {problem}")
        elif response.status_code not in (408, 429) and not response.is_server_error:
            raise InvalidRequest(f"the model at {self._url} {problem}")
        raise _Transient(f"after {_TRIES} tries, the model at {self._url} {problem}")

    def _read(self, response: httpx.Response) -> Completion:
        try:
            body = response.json()
            choice, usage = body["choices"][0], body.get("usage") or {}
            message = choice["message"]
            reasoning = message.get("reasoning_content") or message.get("reasoning")
            parts = (usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens"))
            return Completion(
                _text(message.get("content")),
                [*map(_tool_call, message.get("tool_calls") or ())],
                _text(reasoning if isinstance(reasoning, str) else None),
                (choice.get("finish_reason") or "").lower() or None,
                float(usage.get("total_tokens") or sum(parts)),
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Unreachable(f"{self._url} did not answer with a chat completion: {response.text[:200]!r}") from None


def _text(content: Any) -> str:
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    return storable(content or "")


def _tool_call(call: Message) -> Message:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    function = {"name": _text(name), "arguments": _text(arguments)}
    return call | {"id": _text(call.get("id")), "type": "function", "function": function}
