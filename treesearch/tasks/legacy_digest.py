"""The digest by which release 0.1 named its trees, so that they still resume. Nothing here may change."""

import base64
import hashlib
import tomllib
from pathlib import Path

from pydantic import BaseModel, Field

from treesearch.errors import TreesearchError
from treesearch.local_files import read_text


class _Verifier(BaseModel):
    timeout_sec: float = 600
    env: dict[str, str] = Field(default_factory=dict)


class _Environment(BaseModel):
    docker_image: str | None = None
    cpus: int | None = None
    memory_mb: int | None = None
    memory: str | None = None


class _Config(BaseModel):
    verifier: _Verifier = Field(default_factory=_Verifier)
    environment: _Environment = Field(default_factory=_Environment)


def released_digest(folder: Path) -> str | None:
    """None for a task that the release could not read."""

    def files(name: str) -> list[Path]:
        found = (folder / name).rglob("*")
        return sorted(path for path in found if path.is_file() and path.parent.name != "__pycache__")

    def content(path: Path) -> dict[str, object]:
        data = read_text(path).encode() if path.suffix == ".sh" else path.read_bytes()
        return {"base64": base64.b64encode(data).decode(), "mode": path.stat().st_mode & 0o755 | 0o644}

    try:
        toml = folder / "task.toml"
        config = _Config.model_validate(tomllib.loads(read_text(toml) if toml.exists() else ""))
        tests = {f"/{path.relative_to(folder)}": content(path) for path in files("tests")}
        digest = hashlib.sha256(repr((read_text(folder / "instruction.md").strip(), config, tests)).encode())
        for path in files("environment"):
            with path.open("rb") as file:
                digest.update(bytes(path.relative_to(folder)) + hashlib.file_digest(file, "sha256").digest())
    except (TreesearchError, ValueError, OSError):
        return None
    return digest.hexdigest()
