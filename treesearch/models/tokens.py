"""The tokens that a step was sampled from and as, as nodes keep them. Policies write this, and samples read it."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from treesearch.errors import InvalidRequest
from treesearch.models.records import NodeRecord

TokenIds = list[Annotated[int, Field(ge=0, strict=True)]]
_DECIMALS = 6
"""About all that a model's 32-bit numbers hold. More would double the room that a log-probability takes."""


class StepTokens(BaseModel):
    """What a step added to its path's tokens. Whole prompts would take room that grows as depth squared."""

    kept: int = Field(ge=0, description="How many tokens its prompt shares with the last sequence above it.")
    prompt_ids: TokenIds = Field(description="The rest of its prompt.")
    completion_ids: TokenIds
    logprobs: list[float | None] | None = Field(None, description="Null for a token whose server gave none.")

    @classmethod
    def after(
        cls, earlier: list[int], prompt: list[int], completion: list[int], logprobs: Sequence[float | None]
    ) -> "StepTokens":
        kept = shared_length(earlier, prompt)
        rounded = [logprob and round(logprob, _DECIMALS) for logprob in logprobs]
        return cls(kept=kept, prompt_ids=prompt[kept:], completion_ids=completion, logprobs=rounded)

    @property
    def entropy(self) -> float | None:
        """Estimated as the mean negative log-probability."""
        known = [-logprob for logprob in self.logprobs or () if logprob is not None]
        return round(fmean(known), _DECIMALS) if known else None

    def prompt(self, earlier: list[int]) -> list[int]:
        if self.kept > len(earlier):
            raise InvalidRequest(f"a step keeps {self.kept} tokens of a path that has {len(earlier)}; mend its `kept`")
        return earlier[: self.kept] + self.prompt_ids


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of their common prefix."""
    differences = (at for at, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differences, min(len(one), len(other)))


def has_step_tokens(node: NodeRecord) -> bool:
    """A policy may mean something else by `tokens`."""
    return isinstance(found := node.metadata.get("tokens"), dict) and "completion_ids" in found


def tokens_of(node: NodeRecord) -> StepTokens | None:
    """From `tokens`, or else from `prompt_token_ids`, `completion_token_ids` and `logprobs`."""
    metadata = node.metadata
    found: Any = metadata.get("tokens")
    if not has_step_tokens(node):
        if metadata.get("completion_token_ids") is None or metadata.get("prompt_token_ids") is None:
            return None
        found = {"kept": 0, "prompt_ids": metadata["prompt_token_ids"], "logprobs": metadata.get("logprobs")}
        found["completion_ids"] = metadata["completion_token_ids"]
    try:
        tokens = StepTokens.model_validate(found)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidRequest(f"node {node.id} has bad tokens in {first['loc'][0]}: {first['msg']}") from None
    if tokens.logprobs is not None and len(tokens.logprobs) != len(tokens.completion_ids):
        counts = f"{len(tokens.logprobs)} log-probabilities for {len(tokens.completion_ids)} sampled tokens"
        raise InvalidRequest(f"node {node.id} has {counts}; a policy must give one for each")
    return tokens


def last_sequence(path: Iterable[NodeRecord]) -> list[int]:
    """The prompt and the completion of the last node on the path that has tokens."""
    sequence: list[int] = []
    for tokens in filter(None, map(tokens_of, path)):
        sequence = tokens.prompt(sequence) + tokens.completion_ids
    return sequence
