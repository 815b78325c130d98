"""The outcomes of slow trials, remembered in the cache until the host reboots."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from pydantic import BaseModel, ValidationError


class TrialResult(BaseModel):
    failure: str | None = None
    busy: bool = False
    """It ran out of time on a busy host, so it holds only while the host is busy."""


def load() -> float:
    """Tasks that want to run, for each core. Above 1 the host is busy."""
    return os.getloadavg()[0] / (os.cpu_count() or 1)


def recall(cache: Path, key: object) -> TrialResult | None:
    with suppress(OSError, ValidationError):
        result = TrialResult.model_validate_json(_path(cache, key).read_bytes())
        return None if result.busy and load() <= 1 else result
    return None


def remember(cache: Path, key: object, result: TrialResult) -> None:
    path = _path(cache, key)
    with suppress(OSError):  # With a full or read-only cache, the next start only has to ask again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(result.model_dump_json())
        os.replace(draft.name, path)


def _path(cache: Path, key: object) -> Path:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return cache / "verdicts" / hashlib.sha256(f"{boot} {os.geteuid()} {key!r}".encode()).hexdigest()[:32]
