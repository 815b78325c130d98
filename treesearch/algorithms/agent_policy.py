"""A policy for an agent that runs unmodified in the guest: it answers the agent's calls from a real endpoint."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from treesearch.algorithms.call_filter import sendable
from treesearch.algorithms.endpoint import Endpoint
from treesearch.algorithms.jobs import on_a_loop
from treesearch.algorithms.samplers import WHOLE_DISTRIBUTION, llama_cpp_prompt
from treesearch.errors import InvalidRequest
from treesearch.models.actions import ModelPath, Observation
from treesearch.models.agent_calls import message_in
from treesearch.models.conversations import last_agent_step, storable_json
from treesearch.models.tokens import StepTokens, last_sequence
from treesearch.sdk.handle import given
from treesearch.sdk.node import Node
from treesearch.sdk.operations import operation, resolve
from treesearch.shells import MAX_ARGUMENT

TokenServer = Literal["vllm", "llama.cpp"]

_INSTRUCTION = "TREESEARCH_INSTRUCTION"
_FOR_TOKENS: dict[TokenServer, dict[str, Any]] = {
    "vllm": {"logprobs": True, "return_token_ids": True},
    "llama.cpp": {"logprobs": True, "top_logprobs": 1, "post_sampling_probs": True},
}
_CACHED = "cache_creation_input_tokens", "cache_read_input_tokens"
"""Messages counts these apart from its input."""


class AgentFailed(InvalidRequest):
    """The agent ended before its first call to the model."""


@dataclass(frozen=True)
class _Answer:
    body: dict[str, Any]
    finish_reason: str | None


class AgentPolicy:
    """Sends the call that a node's agent has made to a model, and gives the answer as a `reply`.

    `agent` is a shell line, a list of arguments or a whole `agent` action. It gets `instruction` in the variable
    TREESEARCH_INSTRUCTION and, unless it names that, on its stdin. An action's cost is its tokens.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        agent: str | Sequence[str] | Mapping[str, Any],
        instruction: str | None = None,
        *,
        api_key: str | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        timeout: float = 600,
        extra_body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        exact_tokens: TokenServer | None = None,
        version: int | str | None = None,
    ) -> None:
        extra = dict(extra_body or {})
        if fixed := [name for name in ("messages", "input", "stream") if extra.get(name)]:
            raise InvalidRequest(f"extra_body cannot set {fixed[0]}, which is the agent's to choose")
        if exact_tokens not in (None, *get_args(TokenServer)):
            raise InvalidRequest(f"exact_tokens is {' or '.join(get_args(TokenServer))}, not {exact_tokens!r}")
        self.version, self._max_tokens, self._timeout, self._server = version, max_tokens, timeout, exact_tokens
        self._start = {"timeout": timeout, "bashrc": True} | _start_action(agent, instruction)
        self._options = given(model=model, temperature=temperature) | extra
        base_url = base_url.rstrip("/").removesuffix("/chat/completions")
        anthropic = given(**{"anthropic-version": "2023-06-01", "x-api-key": api_key and api_key.strip()})
        self._openai = Endpoint(base_url, api_key, headers, for_agent=True)
        self._anthropic = Endpoint(base_url, api_key, anthropic | dict(headers or {}), for_agent=True)
        self._tokenizer = Endpoint(base_url.removesuffix("/v1"), api_key, headers)

    @operation
    async def start(self, node: Node) -> Node:
        """The child in which the agent waits on its first call. It is made once, and a search can `start` there."""
        identity = json.dumps(self._start | {"timeout": None}, sort_keys=True)
        key = f"{node.id}/agent-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        earlier = [child for child in await resolve(node.children()) if child.key == key]
        [child] = earlier or await resolve(node.expand([self._start], key=key))
        if (seen := child.observation or Observation()).request is None:
            await resolve(child.prune(purge=True))  # So that it can be tried again.
            ending = f"ran for {self._start['timeout']:g} s" if seen.timed_out else f"exited with {seen.exit_code}"
            output = (seen.stdout + seen.stderr).strip()[-1000:]
            raise AgentFailed(f"the agent {ending} without calling the model at OPENAI_BASE_URL; it printed {output!r}")
        return child

    @operation
    async def __call__(self, node: Node, index: int) -> dict[str, Any] | None:
        if not (last := last_agent_step([node]) or last_agent_step(reversed(await resolve(node.path())))):
            return dict(self._start)
        if not (seen := last.observation) or seen.request is None or seen.request_path is None:
            return None if last == node else dict(self._start)
        version, path = self.version, seen.request_path
        body = sendable(path, seen.request, self._max_tokens)
        if server := self._server if path == "/chat/completions" else None:
            body = WHOLE_DISTRIBUTION | body | _FOR_TOKENS[server]
        answer, prompt_ids = await on_a_loop(node, self._ask, path, body | self._options, server)
        metadata = given(finish_reason=answer.finish_reason, policy_version=version)
        if prompt_ids and (sampled := _sampled(answer.body)):
            above = node._nodes(await node._call("GET", "/path", requests=False))
            tokens = StepTokens.after(last_sequence(above), prompt_ids, *sampled)
            metadata |= given(tokens=tokens.model_dump(), entropy=tokens.entropy)
        reply = _without_tokens(answer.body, keep_logprobs=bool(seen.request.get("logprobs")))
        return {"reply": reply, "timeout": self._timeout, "cost": _cost(reply), "metadata": metadata}

    async def _ask(self, path: ModelPath, body: dict[str, Any], server: str | None) -> tuple[_Answer, list[int] | None]:
        """With the prompt's tokens, if that kind of `server` gives them."""
        endpoint = self._anthropic if path == "/messages" else self._openai
        answer = await endpoint.post(path, body, _read, "a model's reply")
        prompt_ids = answer.body.get("prompt_token_ids")
        if server == "llama.cpp":
            prompt_ids = await llama_cpp_prompt(self._tokenizer, body)
            if len(prompt_ids) != (answer.body.get("usage") or {}).get("prompt_tokens"):  # As with an image.
                prompt_ids = None
        elif server and not prompt_ids:
            raise InvalidRequest("the endpoint gave no prompt_token_ids, as vLLM would; leave out exact_tokens")
        return answer, prompt_ids


def _start_action(agent: str | Sequence[str] | Mapping[str, Any], instruction: str | None) -> dict[str, Any]:
    action: dict[str, Any] = dict(agent) if isinstance(agent, Mapping) else {"agent": agent}
    if not action.get("agent"):
        raise InvalidRequest("the agent is a shell line, a list of arguments, or an action with `agent`")
    if instruction is None:
        return action
    named = _INSTRUCTION in str(action["agent"])
    if len(instruction.encode()) + len(_INSTRUCTION) + 1 < MAX_ARGUMENT:
        action["env"] = {_INSTRUCTION: instruction} | (action.get("env") or {})
    elif named:
        raise InvalidRequest(f"a variable is limited to {MAX_ARGUMENT >> 10} KiB; read this instruction from stdin")
    # Many agents add their stdin to their prompt, and would have it twice.
    return action if named else {"stdin": instruction} | action


def _read(body: Any) -> _Answer:
    if message_in(body := storable_json(body)) is None:
        raise ValueError
    if body.get("status") == "failed":
        return _Answer(body, "error")
    reason = (body.get("choices") or [{}])[0].get("finish_reason") or body.get("stop_reason")
    reason = reason or (body.get("incomplete_details") or {}).get("reason")
    return _Answer(body, reason and reason.lower())


def _sampled(body: dict[str, Any]) -> tuple[list[int], list[float | None]] | None:
    """None unless they are all there. llama.cpp leaves out a token that ends inside a character."""
    if len(choices := body.get("choices", ())) != 1:
        return None
    reported = (choices[0].get("logprobs") or {}).get("content") or []
    ids = choices[0].get("token_ids") or [token.get("id") for token in reported]
    if not ids or None in ids or len(ids) != (body.get("usage") or {}).get("completion_tokens", len(ids)):
        return None
    logprobs = [math.log(token["prob"]) if token.get("prob") else token.get("logprob") for token in reported]
    return ids, logprobs if len(logprobs) == len(ids) else [None] * len(ids)


def _without_tokens(body: dict[str, Any], keep_logprobs: bool) -> dict[str, Any]:
    """The prompt's are the whole history, and the node keeps them as a delta."""
    dropped = {"prompt_token_ids", "prompt_logprobs", "token_ids", "__verbose"}
    dropped |= set() if keep_logprobs else {"logprobs"}

    def without(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in dropped}

    return without(body) | ({"choices": [*map(without, body["choices"])]} if "choices" in body else {})


def _cost(reply: dict[str, Any]) -> float:
    usage = reply.get("usage") or {}
    parts = "prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", *_CACHED
    return float(usage.get("total_tokens") or sum(usage.get(name) or 0 for name in parts))
