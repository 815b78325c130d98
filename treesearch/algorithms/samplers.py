"""Models that take and give token ids: what a sampler does, and the servers of llama.cpp and vLLM as samplers."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Protocol

from treesearch.algorithms.endpoint import Endpoint
from treesearch.errors import InvalidRequest

_FIXED = "prompt", "stream", "n", "n_cmpl", "echo"
WHOLE_DISTRIBUTION: dict[str, Any] = {"top_k": 0, "top_p": 1, "min_p": 0}
"""Servers cut the distribution's tail by default, and a trainer takes the samples to be from all of it."""


@dataclass(frozen=True)
class Generation:
    """What a model sampled. Its `ids` include the token that ended it, and its `text` ends with any stop string."""

    ids: list[int]
    logprobs: list[float | None]
    """One for each id. None if the server gave none, and that token is then masked."""
    text: str
    finish_reason: str
    """`stop`, or `length` if it was cut off."""
    version: int | str | None = None
    """Of the weights that sampled it."""


class Sampler(Protocol):
    """A model behind `TokenPolicy`. Calls come from any thread and any event loop."""

    async def tokenize(self, messages: list[dict[str, Any]]) -> list[int]:
        """The conversation in the model's chat template, up to where the model's reply begins."""

    async def generate(self, prompt_ids: list[int]) -> Generation:
        """One reply. Raises `ContextExceeded` if the prompt leaves no room for one."""


def sampling_options(temperature: float, max_tokens: int, stop: str | Sequence[str]) -> dict[str, Any]:
    if not (temperature >= 0 and max_tokens > 0):
        raise InvalidRequest(f"temperature must be 0 or more and max_tokens above 0, not {temperature}, {max_tokens}")
    stops = [stop] if isinstance(stop, str) else stop
    return {"temperature": temperature, "max_tokens": max_tokens, "stop": [*filter(None, stops)]}


class _ServerSampler:
    def __init__(
        self,
        base_url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        temperature: float = 1,
        max_tokens: int = 512,
        stop: str | Sequence[str] = (),
        extra_body: Mapping[str, Any] | None = None,
        version: int | str | None = None,
    ) -> None:
        extra = dict(extra_body or {})
        if fixed := [name for name in _FIXED if name in extra]:
            raise InvalidRequest(f"extra_body cannot set {fixed[0]}, since each step is one whole reply")
        self.version, self._endpoint = version, Endpoint(base_url.rstrip("/").removesuffix("/v1"), api_key)
        self._model = {"model": model} if model else {}
        self._template = self._model | {"chat_template_kwargs": extra.pop("chat_template_kwargs", {})}
        self._options = self._model | WHOLE_DISTRIBUTION | sampling_options(temperature, max_tokens, stop) | extra

    async def _generate(self, path: str, body: dict[str, Any], read: Callable[[Any], Generation]) -> Generation:
        version = self.version  # It may be set again before the reply comes.
        return replace(await self._endpoint.post(path, body, read, "tokens and log-probabilities"), version=version)


class LlamaCppSampler(_ServerSampler):
    """llama.cpp's server. `extra_body` is added to each request to `/completion`."""

    async def tokenize(self, messages: list[dict[str, Any]]) -> list[int]:
        """With the chat template that the server has."""
        return await llama_cpp_prompt(self._endpoint, self._template | {"messages": messages})

    async def generate(self, prompt_ids: list[int]) -> Generation:
        """One reply. Its log-probabilities are those of the distribution that was sampled."""
        body = self._options | {"prompt": prompt_ids, "return_tokens": True, "n_probs": 1, "post_sampling_probs": True}
        return await self._generate("/completion", body, self._read)

    @staticmethod
    def _read(reply: Any) -> Generation:
        # It reports nothing of a token that ends inside a character, or of a stop string's, and leaves out an empty
        # list. Matching from both ends shows where a repeated token leaves it open which one a probability belongs to.
        ids, reported = _token_list(reply), reply.get("completion_probabilities", [])
        both = zip(_matched(ids, reported), _matched(ids[::-1], reported[::-1])[::-1], strict=True)
        logprobs = [math.log(one["prob"]) if one and one is other and one["prob"] else None for one, other in both]
        text = reply["content"] + reply.get("stopping_word", "")
        return Generation(ids, logprobs, text, "length" if reply["stop_type"] == "limit" else "stop")


class VllmSampler(_ServerSampler):
    """vLLM's server. `extra_body` is added to each request to `/v1/completions`."""

    async def tokenize(self, messages: list[dict[str, Any]]) -> list[int]:
        """With the chat template that the server has."""
        return await self._endpoint.post("/tokenize", self._template | {"messages": messages}, _token_list, "tokens")

    async def generate(self, prompt_ids: list[int]) -> Generation:
        """One reply. The server's `--logprobs-mode` says which log-probabilities it has."""
        body = {"repetition_penalty": 1} | self._options | {"prompt": prompt_ids}
        body |= {"return_token_ids": True, "logprobs": 0, "include_stop_str_in_output": True}
        return await self._generate("/v1/completions", body, self._read)

    @staticmethod
    def _read(reply: Any) -> Generation:
        choice = reply["choices"][0]
        ids, logprobs = list(choice["token_ids"]), list(choice["logprobs"]["token_logprobs"])
        return Generation(ids, logprobs, choice["text"], choice["finish_reason"])


async def llama_cpp_prompt(endpoint: Endpoint, chat: dict[str, Any]) -> list[int]:
    """The tokens that the server makes of a chat completion's body."""
    text = await endpoint.post("/apply-template", chat, itemgetter("prompt"), "a prompt")
    body = {"content": text, "add_special": True, "parse_special": True}
    body |= {"model": chat["model"]} if "model" in chat else {}
    return await endpoint.post("/tokenize", body, _token_list, "tokens")


def _matched(ids: list[int], reported: list[Any]) -> list[Any]:
    """For each token, the next report if that is of this token, or else None."""
    left = deque(reported)
    return [left.popleft() if left and left[0]["id"] == token else None for token in ids]


def _token_list(reply: Any) -> list[int]:
    return [*map(int, reply["tokens"])]
