"""A policy behind any OpenAI-compatible endpoint."""

import re
import time
from typing import Any
from urllib.parse import urlsplit

import httpx

from treesearch.actions import Observation
from treesearch.errors import InvalidRequest, Unreachable
from treesearch.sdk.handle import given
from treesearch.sdk.node import Node

SYSTEM = """You solve a task on a Linux machine, through a shell that keeps its state between your turns.
In each turn, think briefly and then give one ```bash block. You are shown its output. Use no interactive programs.
When the task is solved, reply without a block."""

_BLOCK = re.compile(r"^[ \t]*(`{3,})(?:bash|sh|shell|)[ \t]*\n(.*?)^[ \t]*\1[ \t]*$", re.S | re.M | re.I)
_ANY_BLOCK = re.compile(r"^[ \t]*(`{3,})[^`\n]*\n.*?^[ \t]*\1[ \t]*$", re.S | re.M)
_MOST_OUTPUT = 6000
_PAUSES = 0, 1, 2, 5, 15


class ChatPolicy:
    """Samples a shell command, given the conversation on the way to a node. An action's cost is its tokens.

    A reply without a command makes a node whose metadata has `finished`.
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
    ) -> None:
        if not re.match(r"https?://[^/\s]+", base_url):
            raise InvalidRequest(f"the model's address {base_url!r} must look like http://HOST:PORT/v1")
        self._url = base_url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._instruction, self._timeout = instruction, timeout
        self._options = given(model=model, temperature=temperature)

    def __call__(self, node: Node, index: int) -> dict[str, Any]:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": self._instruction}]
        for step in node.path():
            if step.observation and "message" in step.metadata:
                messages.append({"role": "assistant", "content": step.metadata["message"]})
                messages.append({"role": "user", "content": _shown(step.observation)})
        reply, tokens = self._complete(messages)
        command = command_in(reply)
        action = {"session": "shell", "input": command, "timeout": self._timeout} if command else {"run": "true"}
        return action | {"cost": tokens, "metadata": {"message": reply, "finished": not command}}

    def _complete(self, messages: list[dict[str, str]]) -> tuple[str, float]:
        nearby = urlsplit(self._url).hostname in ("127.0.0.1", "localhost", "::1")
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                response = httpx.post(
                    self._url,
                    json=self._options | {"messages": messages},
                    headers=self._headers,
                    timeout=httpx.Timeout(900, connect=10),
                    trust_env=not nearby,
                )
            except httpx.ConnectError as error:
                raise Unreachable(f"no model answers at {self._url} ({error}); check the address") from None
            except httpx.TransportError as error:
                problem = f"failed ({error!r})"
                continue
            if response.is_success:
                return self._parse(response)
            problem = f"answered {response.status_code}: {response.text[:500]}"
            if response.status_code not in (408, 429) and not response.is_server_error:
                raise InvalidRequest(f"the model at {self._url} {problem}")
        raise Unreachable(f"after {len(_PAUSES)} tries, the model at {self._url} {problem}")

    def _parse(self, response: httpx.Response) -> tuple[str, float]:
        try:
            body = response.json()
            text = (body["choices"][0]["message"]["content"] or "").replace("\0", "").replace("\r\n", "\n")
            return text.encode(errors="replace").decode(), float((body.get("usage") or {}).get("total_tokens") or 0)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Unreachable(f"{self._url} did not answer with a chat completion: {response.text[:200]!r}") from None


def command_in(reply: str) -> str:
    """The first shell block, after any reasoning."""
    blocks = (_BLOCK.fullmatch(block[0]) for block in _ANY_BLOCK.finditer(reply.rpartition("</think>")[2]))
    return next((block[2].rstrip() for block in blocks if block), "")


def _shown(seen: Observation) -> str:
    output, half = seen.stdout + seen.stderr, _MOST_OUTPUT // 2
    if len(output) > _MOST_OUTPUT:
        output = f"{output[:half]}\n[{len(output) - _MOST_OUTPUT} characters left out]\n{output[-half:]}"
    return f"{'It timed out' if seen.timed_out else f'Exit code {seen.exit_code}'}.\n{output}"
