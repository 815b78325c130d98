"""A task's tests and its solution, as files for a guest."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from treesearch.errors import InvalidRequest
from treesearch.local_files import open_file, read_text
from treesearch.models.actions import MAX_FILES

_MAX_BYTES = 8 << 20
_SCRIPTS = "/tests/test.sh", "/solution/solve.sh"

GuestFiles = dict[str, dict[str, Any]]


def inside(task: Path, path: Path) -> Path:
    """A link in a stranger's task must not bring the host's files to a guest or a model."""
    if not Path(os.path.realpath(path)).is_relative_to(task):
        raise InvalidRequest(f"{path} is a link that leaves the task; put a copy in its place")
    return path


def guest_files(task: Path, name: str) -> GuestFiles:
    """The folder of that name, at the top of a guest's disk."""
    files, size = GuestFiles(), 0
    for path in _selected(task, inside(task, task / name), []) if (task / name).is_dir() else ():
        if (size := size + path.stat().st_size) > _MAX_BYTES or len(files) >= MAX_FILES - 1:
            limit = f"{_MAX_BYTES >> 20} MiB or {MAX_FILES - 1} files"
            raise InvalidRequest(f"{task / name} is over {limit}; put large data in the environment")
        target = f"/{path.relative_to(task).as_posix()}"
        mode = 0o755 if target in _SCRIPTS or path.stat().st_mode & 0o100 else 0o644
        files[target] = {"base64": base64.b64encode(_content(path, target)).decode(), "mode": mode}
    return files


def _content(path: Path, target: str) -> bytes:
    if path.suffix == ".sh":
        try:
            return read_text(path).encode()  # A shell chokes on the line endings and the mark that Windows adds.
        except InvalidRequest:
            if target in _SCRIPTS:
                raise
    with open_file(path) as file:
        return file.read()


def _selected(task: Path, folder: Path, rules: list[tuple[Path, GitIgnoreSpec]]) -> Iterator[Path]:
    """Its files, but for those that a .harborignore in it, or above it, leaves out."""
    if folder.resolve() in (parent.resolve() for parent in folder.parents):
        raise InvalidRequest(f"{folder} is a link to a folder that holds it; remove the link")
    try:
        if (listing := inside(task, folder / ".harborignore")).is_file():
            rules = [(folder, GitIgnoreSpec.from_lines(read_text(listing).splitlines())), *rules]
        paths = sorted(folder.iterdir())
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"cannot list {folder}: {error}") from None
    for path in paths:
        slash = "/" if path.is_dir() else ""
        matches = (spec.check_file(path.relative_to(top).as_posix() + slash).include for top, spec in rules)
        if path.name in (".harborignore", "__pycache__") or next((each for each in matches if each is not None), False):
            continue
        if inside(task, path).is_dir():
            yield from _selected(task, path, rules)
        elif path.is_file():
            yield path
