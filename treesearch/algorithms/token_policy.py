"""A policy whose tokens are exact: what it sampled is never tokenised again."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from treesearch.algorithms.conversation import Completion, ConversationPolicy, Parser, Renderer
from treesearch.algorithms.samplers import Sampler
from treesearch.errors import InvalidRequest, Unreachable
from treesearch.models.agent_calls import Message
from treesearch.models.conversations import DEFAULT_MAX_OUTPUT, reply_of, storable
from treesearch.models.tokens import StepTokens, last_sequence, shared_length, tokens_of
from treesearch.sdk.handle import given
from treesearch.sdk.node import Node

# The ways in which chat templates spell the start and the end of a turn. U+FF5C is a wide vertical bar.
_CONTROL_TOKEN = re.compile(
    r"<(?=([|\uff5c][^\s<>]{1,64}|\w{1,64}\||/?s|[be]os|(start|end)_of_\w{1,64})>)"
    r"|\[(?=/?(INST|SYSTEM_PROMPT|TOOL_\w{1,64}|AVAILABLE_TOOLS)])"
)


class TokenPolicy(ConversationPolicy):
    """Like `ChatPolicy`, but each node keeps its tokens, so a trainer can learn from them.

    `instruction` is the task, or the messages that open the conversation, such as a worked example and then the task.
    """

    def __init__(
        self,
        sampler: Sampler,
        instruction: str | Sequence[Mapping[str, Any]],
        *,
        timeout: float = 120,
        system: str | None = None,
        strict: bool = True,
        max_output: int = DEFAULT_MAX_OUTPUT,
        parser: Parser | None = None,
        renderer: Renderer | None = None,
    ) -> None:
        super().__init__(instruction, system, None, timeout, strict, max_output, parser, renderer)
        self._sampler, self._opening = sampler, list[int]()

    async def _complete(self, prompt: list[Message], path: list[Node]) -> Completion:
        earlier = last_sequence(path)
        prompt_ids = await self._prompt_ids(prompt, path, earlier)
        sampled = await self._sampler.generate(prompt_ids)
        if not 0 < len(sampled.ids) == len(sampled.logprobs):
            raise Unreachable(f"the model gave {len(sampled.ids)} tokens and {len(sampled.logprobs)} log-probabilities")
        tokens = StepTokens.after(earlier, prompt_ids, sampled.ids, sampled.logprobs)
        metadata = given(tokens=tokens.model_dump(), entropy=tokens.entropy, policy_version=sampled.version)
        cost = len(prompt_ids) + len(sampled.ids)
        return Completion(storable(sampled.text), sampled.finish_reason, cost, metadata=metadata)

    async def _prompt_ids(self, prompt: list[Message], path: list[Node], earlier: list[int]) -> list[int]:
        opening = self._opening = self._opening or await self._tokenize(self._first_messages)
        if len(prompt) == len(self._first_messages):
            return opening
        last = max((at for at, node in enumerate(path) if tokens_of(node)), default=0)
        if earlier[: len(opening)] != opening or not reply_of(path[last]):  # Another model or prompt began this path.
            return await self._tokenize(prompt)
        after = await self._after_reply(prompt[len(self._prompt(path[:last])) + 1 :])
        # A model that ended its own turn has sampled the first of these already.
        sampled = max((count for count in range(1, 5) if after[:count] == earlier[-count:]), default=0)
        return earlier + after[sampled:]

    async def _after_reply(self, messages: list[Message]) -> list[int]:
        """The template's tokens from the end of a reply on: those that follow two different replies alike."""
        backwards = []
        for reply in "AB":
            stand_in = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": reply}]
            backwards.append((await self._tokenize([*stand_in, *messages]))[::-1])
        if backwards[0] == backwards[1]:
            raise InvalidRequest("the model's chat template leaves out what the model said; give it one for plain text")
        return backwards[0][: shared_length(*backwards)][::-1]

    async def _tokenize(self, messages: list[Message]) -> list[int]:
        """A zero-width space keeps text, such as a command's output, from being read as the template's own tokens."""
        as_text = [it | {"content": _CONTROL_TOKEN.sub("\\g<0>\u200b", it["content"])} for it in messages]
        return await self._sampler.tokenize(as_text)
