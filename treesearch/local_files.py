"""This machine's files and folders: read for uploads and builds, and written from downloads."""

import hashlib
import os
import posixpath
import re
import secrets
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Self

from treesearch.decoding import decode
from treesearch.errors import InvalidRequest, NotFound

PathLike = str | os.PathLike[str]
Destination = PathLike | IO[bytes]

_CHUNK = 1 << 20
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def open_file(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else InvalidRequest
        raise kind(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    """Raises `NotFound` or `InvalidRequest`, with the file's name and the cause."""
    with open_file(path) as file:
        data = file.read()
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(_CHUNK):
        yield chunk


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():  # A pipe or a device must not be replaced.
        with target.open("wb") as file:
            yield file
        return
    target = target.resolve()
    partial = target.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


class DockerIgnore:
    """The patterns of a .dockerignore. The last one to match a path, or a folder above it, decides."""

    def __init__(self, text: str = "") -> None:
        self._rules: list[tuple[re.Pattern[str], bool]] = []
        for number, line in enumerate(text.split("\n"), 1):
            if not line.startswith("#") and (pattern := line.strip().removeprefix("!").strip()):
                try:
                    self._rules.append((_compiled(pattern), not line.strip().startswith("!")))
                except re.error:
                    raise InvalidRequest(f".dockerignore, line {number}: {pattern!r} is not a pattern") from None
        self.has_exceptions = not all(ignores for _, ignores in self._rules)

    @classmethod
    def of_build(cls, context: Path, dockerfile: Path) -> Self:
        """A Dockerfile's own list is taken in place of the context's."""
        files = Path(f"{dockerfile}.dockerignore"), context / ".dockerignore"
        return cls(next((read_text(file) for file in files if file.is_file()), ""))

    def __contains__(self, path: str) -> bool:
        return next((ignores for rule, ignores in reversed(self._rules) if rule.fullmatch(path)), False)


def _compiled(pattern: str) -> re.Pattern[str]:
    def translate(token: str) -> str:
        return token if token[0] == "[" and len(token) > 1 else _WILDCARDS.get(token) or re.escape(token[-1])

    tokens = re.findall(r"\*\*/?|\[[^]]+\]|\\?.", posixpath.normpath(pattern).lstrip("/"))
    return re.compile("".join(map(translate, tokens)) + "(/.*)?", re.DOTALL)


def tar_chunks(folder: Path, ignored: DockerIgnore | None = None) -> Iterator[bytes]:
    """A tar of a folder's files, folders and links. No link is followed."""
    for name, status in walk(folder, "", ignored or DockerIgnore()):
        member = tarfile.TarInfo(name)
        member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
            yield member.tobuf()
        elif stat.S_ISLNK(status.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(folder / name)
            yield member.tobuf()
        elif stat.S_ISREG(status.st_mode):
            member.size = status.st_size
            with open_file(folder / name) as file:
                yield member.tobuf()
                yield from read_chunks(file)
                if file.tell() != member.size:
                    raise InvalidRequest(f"{folder / name} changed while it was being read; try again")
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def folder_digest(folder: Path, ignored: DockerIgnore, prefix: bytes = b"") -> str:
    """Equal for equal files, wherever they are."""
    digest = hashlib.sha256(prefix)
    for name, status in walk(folder, "", ignored):
        content = b""
        if stat.S_ISLNK(status.st_mode):
            content = os.fsencode(os.readlink(folder / name))
        elif stat.S_ISREG(status.st_mode):
            with open_file(folder / name) as file:
                content = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
        # Of the permissions, git keeps only whether the owner may run it.
        digest.update(repr((name, stat.S_IFMT(status.st_mode), status.st_mode & 0o100, content)).encode())
    return digest.hexdigest()


def walk(root: Path, below: str, ignored: DockerIgnore) -> Iterator[tuple[str, os.stat_result]]:
    """What is not ignored, sorted, by its path from `root`."""
    try:
        entries = sorted(os.scandir(root / below), key=lambda entry: entry.name)
    except OSError as error:
        if below not in ignored:
            raise InvalidRequest(f"cannot read {root / below}: {error.strerror}") from error
        return
    for entry in entries:
        if kept := (name := posixpath.join(below, entry.name)) not in ignored:
            yield name, entry.stat(follow_symlinks=False)
        if entry.is_dir(follow_symlinks=False) and (kept or ignored.has_exceptions):
            yield from walk(root, name, ignored)
