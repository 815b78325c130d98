"""A task folder in Harbor's layout."""

import base64
import hashlib
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from treesearch.errors import InvalidRequest
from treesearch.grading import Grade
from treesearch.sdk.client import Client
from treesearch.sdk.handle import given
from treesearch.sdk.node import Node
from treesearch.sdk.uploads import read_text

_REWARD_FILES = "/logs/verifier/reward.json", "/logs/verifier/reward.txt"  # In the order that Harbor tries.
_MAX_TESTS = 8 << 20


class _Verifier(BaseModel):
    timeout_sec: float = Field(600, gt=0, le=86400)
    env: dict[str, str] = Field(default_factory=dict)


class _Environment(BaseModel):
    docker_image: str | None = None
    cpus: int | None = None
    memory_mb: int | None = None
    memory: str | None = Field(None, pattern=r"(?i)^[0-9]{1,9}(\.[0-9]+)?[MG]$")
    """The older spelling, such as `2G`."""

    @property
    def memory_mib(self) -> int | None:
        if self.memory_mb or not self.memory:
            return self.memory_mb
        return int(float(self.memory[:-1]) * (1024 if self.memory[-1] in "gG" else 1))


class _Config(BaseModel):
    verifier: _Verifier = Field(default_factory=_Verifier)
    environment: _Environment = Field(default_factory=_Environment)


def _config(path: Path) -> _Config:
    text = read_text(path) if path.exists() else ""
    try:
        return _Config.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        # Quoted with escapes, since the cause is often a character that looks like a space or a quote.
        at = re.search(r"line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2]
        raise InvalidRequest(f"{path} is not TOML: {error}: {line[:200]!a}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidRequest(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


class Task:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        for needed in ("instruction.md", "tests/test.sh"):
            if not (self.folder / needed).is_file():
                raise InvalidRequest(f"{folder} has no {needed}, so it is not a task in Harbor's layout")
        self.instruction = read_text(self.folder / "instruction.md").strip()
        if not self.instruction:
            raise InvalidRequest(f"{folder}/instruction.md is empty; say there what the model should do")
        self._config = _config(self.folder / "task.toml")
        if sum(path.stat().st_size for path in self._files("tests")) > _MAX_TESTS:
            raise InvalidRequest(f"{folder}/tests is over {_MAX_TESTS >> 20} MiB; put large data in the environment")
        self._tests = {f"/{path.relative_to(self.folder)}": self._content(path) for path in self._files("tests")}

    def digest(self) -> str:
        """Changes when the task does."""
        digest = hashlib.sha256(repr((self.instruction, self._config, self._tests)).encode())
        for path in self._files("environment"):
            with path.open("rb") as file:
                digest.update(bytes(path.relative_to(self.folder)) + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def template(self, client: Client, on_log: Callable[[str], object]) -> str:
        """Build its environment, if it has one."""
        wanted, name = self._config.environment, f"task-{self.digest()[:12]}"
        size = given(vcpus=wanted.cpus, memory_mib=wanted.memory_mib)
        if (self.folder / "environment" / "Dockerfile").is_file():
            return client.build(self.folder / "environment", name, on_log=on_log, **size).name
        return client.pull(wanted.docker_image, name, on_log=on_log, **size).name if wanted.docker_image else "base"

    def grade(self, node: Node, clean: Sequence[str] = ()) -> Grade:
        """In a fork of the node or, given `clean` paths, in a fresh machine that gets only those from it."""
        verifier = self._config.verifier
        return node.grade(
            ["bash", "/tests/test.sh"],
            self._tests,
            mode="clean" if clean else "fork",
            paths=clean or None,
            reward_file=_REWARD_FILES,
            timeout=verifier.timeout_sec,
            env=verifier.env or None,
            record=False,
        )

    def _files(self, name: str) -> list[Path]:
        found = (self.folder / name).rglob("*")
        return sorted(path for path in found if path.is_file() and path.parent.name != "__pycache__")

    def _content(self, path: Path) -> dict[str, object]:
        # A shell chokes on the line endings and the mark that Windows adds.
        data = read_text(path).encode() if path.suffix == ".sh" else path.read_bytes()
        return {"base64": base64.b64encode(data).decode(), "mode": path.stat().st_mode & 0o755 | 0o644}
