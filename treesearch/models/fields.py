"""The building blocks of requests and records, with their limits."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

MAX_METADATA = 4 << 20


class Request(BaseModel):
    """Something sent to the server. A misspelt field or a wrong type is refused, not guessed at."""

    model_config = ConfigDict(extra="forbid", strict=True)


class Record(BaseModel):
    """Something the server tells. Unknown fields are ignored, so that an old client can use a new server."""


def _within_limit(metadata: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(metadata)) > MAX_METADATA:
        raise ValueError(f"metadata is limited to {MAX_METADATA >> 20} MiB of JSON")
    return metadata


Finite = Annotated[float, Field(allow_inf_nan=False)]
Score = Annotated[Finite, Field(ge=-1e100, le=1e100)]
"""Bounded, so that no sum of scores overflows."""
Count = Annotated[int, Field(ge=0, lt=2**63)]
Key = Annotated[str, Field(min_length=1, max_length=256)]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]
Metadata = Annotated[dict[str, Any], AfterValidator(_within_limit)]
