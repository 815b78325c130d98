"""A Hugging Face model in this process, as a sampler for `TokenPolicy`."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from treesearch.algorithms.samplers import Generation, sampling_options
from treesearch.algorithms.search import ContextExceeded, require_positive

_GATHER_SECONDS = 0.05
"""A batch begins once no request has come for this long."""


@dataclass
class _GrowingReply:
    prompt: list[int]
    room: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    finish_reason: str = ""
    result: Future[Generation] = field(default_factory=Future)

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason) or self.result.cancelled()


class TransformersSampler:
    """Requests that come together are sampled as one batch, in a thread. It reads the weights as they are then.

    Its log-probabilities are those of the distribution that it samples: the whole vocabulary, at `temperature`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        temperature: float = 1,
        max_tokens: int = 512,
        stop: str | Sequence[str] = (),
        batch_size: int = 32,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        version: int | str | None = None,
    ) -> None:
        require_positive(batch_size=batch_size)
        self.version, self._model, self._tokenizer = version, model, tokenizer
        self._stop = sampling_options(temperature, max_tokens, stop)["stop"]
        self._temperature, self._max_tokens, self._batch_size = temperature, max_tokens, batch_size
        self._template = dict(chat_template_kwargs or {})
        ends = model.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._waiting, self._thread = deque[_GrowingReply](), ThreadPoolExecutor(1, "sampler")

    async def tokenize(self, messages: list[dict[str, Any]]) -> list[int]:
        options = self._template | {"add_generation_prompt": True, "return_dict": False}
        return list(self._tokenizer.apply_chat_template(messages, **options))

    async def generate(self, prompt_ids: list[int]) -> Generation:
        room = min(self._max_tokens, self._context - len(prompt_ids)) if self._context else self._max_tokens
        if room < 1:
            raise ContextExceeded(f"the conversation has {len(prompt_ids)} tokens, and the model takes {self._context}")
        self._waiting.append(reply := _GrowingReply(prompt_ids, room))
        self._thread.submit(self._serve)
        return await asyncio.wrap_future(reply.result)

    def _serve(self) -> None:
        seen = 0
        while seen < (seen := len(self._waiting)) < self._batch_size:
            time.sleep(_GATHER_SECONDS)
        batch = [self._waiting.popleft() for _ in range(min(seen, self._batch_size))]
        if not (batch := [reply for reply in batch if not reply.result.cancelled()]):
            return
        training, version, failure = self._model.training, self.version, None
        try:
            self._model.eval()
            self._sample(batch)
        except Exception as error:
            failure = error
        self._model.train(training)
        for reply in batch:  # Only now, since whoever gets the last reply may train the model at once.
            with suppress(InvalidStateError):  # It was cancelled.
                if failure:
                    reply.result.set_exception(failure)
                else:
                    text = self._text(reply)
                    reply.result.set_result(Generation(reply.ids, reply.logprobs, text, reply.finish_reason, version))

    def _sample(self, batch: list[_GrowingReply]) -> None:
        def choose(_: Any, logits: Any) -> Any:
            """Sampling here gives each token's log-probability, without keeping every step's logits."""
            logprobs = torch.log_softmax(logits.float() / (self._temperature or 1), dim=-1)
            tokens = torch.multinomial(logprobs.exp(), 1) if self._temperature else logprobs.argmax(-1, keepdim=True)
            chosen = logprobs.gather(1, tokens)
            for reply, [token], [logprob] in zip(batch, tokens.tolist(), chosen.tolist(), strict=True):
                if not reply.ended:
                    self._extend(reply, token, logprob)
            return torch.full_like(logits, -torch.inf).scatter(1, tokens, 0)

        def ended(*_: Any, **__: Any) -> Any:
            return torch.tensor([reply.ended for reply in batch], device=self._model.device)

        width = max(len(reply.prompt) for reply in batch)
        ids = [[0] * (width - len(reply.prompt)) + reply.prompt for reply in batch]
        mask = [[0] * (width - len(reply.prompt)) + [1] * len(reply.prompt) for reply in batch]
        self._model.generate(
            input_ids=torch.tensor(ids, device=self._model.device),
            attention_mask=torch.tensor(mask, device=self._model.device),
            max_new_tokens=max(reply.room for reply in batch),
            logits_processor=[choose],
            stopping_criteria=[ended],
            pad_token_id=self._tokenizer.eos_token_id,
            use_cache=True,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,  # Some models ask for one, and the trainer would not know of it.
        )

    def _extend(self, reply: _GrowingReply, token: int, logprob: float) -> None:
        reply.ids.append(token)
        reply.logprobs.append(logprob)
        text = self._text(reply) if self._stop else ""
        if token in self._ends or any(stop in text for stop in self._stop):
            reply.finish_reason = "stop"
        elif len(reply.ids) == reply.room:
            reply.finish_reason = "length"

    def _text(self, reply: _GrowingReply) -> str:
        """Up to the end of a stop string, which may be inside a token."""
        text = str(self._tokenizer.decode(reply.ids, skip_special_tokens=True))
        return text[: min((text.index(stop) + len(stop) for stop in self._stop if stop in text), default=None)]
