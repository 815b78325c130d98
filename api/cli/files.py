"""Files and folders, into a sandbox and out of it."""

import posixpath
import secrets
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated

import typer
from rich.progress import DownloadColumn, TransferSpeedColumn

from api.cli.options import Commands, SandboxName, User, find_sandbox
from api.cli.output import progress_bar
from treesearch import Client, InvalidRequest, Sandbox
from treesearch.local_files import atomic_write, read_chunks
from treesearch.sdk.operations import iterate_blocking, run_blocking

commands = Commands()

_Remote = Annotated[str, typer.Argument(help="A path in the sandbox.")]
_TIMEOUT = 86400


@commands.command()
def upload(
    client: Client,
    sandbox: SandboxName,
    source: Annotated[Path, typer.Argument(exists=True, help="A file or a folder.")],
    destination: _Remote = ".",
    user: User = "root",
) -> None:
    """Copy a file or a folder into a sandbox, as cp -r would."""
    box = find_sandbox(client, sandbox)
    with _copying():
        if destination.endswith("/") or _is_folder(box, destination, user):
            destination = posixpath.join(destination, source.name)
        if not source.is_dir():
            with source.open("rb") as file:
                _write(box, user, destination, file)
            return _run(box, user, 'chmod "$1" "$2"', f"{source.stat().st_mode & 0o777:o}", destination)
        with tempfile.TemporaryFile() as file, _scratch(box) as archive:
            with tarfile.open(fileobj=file, mode="w") as tar:
                tar.add(source.resolve(), ".")
            file.seek(0)
            _write(box, user, archive, file)
            _run(box, user, 'mkdir -p "$2" && tar -xof "$1" -C "$2"', archive, destination)


@commands.command()
def download(
    client: Client,
    sandbox: SandboxName,
    source: _Remote,
    destination: Annotated[Path, typer.Argument(help="- is standard output; a folder goes there as a tar.")] = Path(),
    user: User = "root",
) -> None:
    """Copy a file or a folder out of a sandbox, as cp -r would."""
    box = find_sandbox(client, sandbox)
    with _copying():
        if destination.is_dir() and (name := posixpath.basename(source.rstrip("/"))) != "..":
            destination /= name
        if not _is_folder(box, source, user):
            return _save(_read(box, user, source), destination)
        with tempfile.TemporaryFile() as file, _scratch(box) as archive:
            _run(box, user, 'tar -cf "$1" -C "$2" .', archive, source)
            if destination == Path("-"):
                return _save(_read(box, user, archive), destination)
            file.writelines(_with_progress(_read(box, user, archive)))
            file.seek(0)
            with tarfile.open(fileobj=file) as tar:
                tar.extractall(destination, filter=_safe_member)


@contextmanager
def _copying() -> Iterator[None]:
    try:
        yield
    except (OSError, tarfile.TarError) as error:
        raise InvalidRequest(f"the copy failed: {error}") from None


@contextmanager
def _scratch(box: Sandbox) -> Iterator[str]:
    path = f"/tmp/.treesearch-{secrets.token_hex(8)}.tar"
    try:
        yield path
    finally:
        box.run(["rm", "-f", path], user="root")


def _write(box: Sandbox, user: str, path: str, file: IO[bytes]) -> None:
    body = _with_progress(read_chunks(file))
    run_blocking(box._call("PUT", "/files", body, path=path, user=user))


def _read(box: Sandbox, user: str, path: str) -> Iterator[bytes]:
    return iterate_blocking(box._chunks("/files", path=path, user=user))


def _is_folder(box: Sandbox, path: str, user: str) -> bool:
    return box.run(["test", "-d", path], user=user).exit_code == 0


def _run(box: Sandbox, user: str, line: str, *arguments: str) -> None:
    if (seen := box.run(["sh", "-c", line, "sh", *arguments], user=user, timeout=_TIMEOUT)).exit_code:
        raise InvalidRequest(f"the copy failed: {seen.stderr.strip()}")


def _save(chunks: Iterable[bytes], destination: Path) -> None:
    if destination == Path("-"):
        sys.stdout.buffer.writelines(chunks)
        return
    with atomic_write(destination) as file:
        file.writelines(_with_progress(chunks))


def _safe_member(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """The guest wrote the archive, so nothing in it may lead out of the folder."""
    try:
        return tarfile.data_filter(member, folder)
    except tarfile.FilterError as error:
        print(f"Left out: {error}", file=sys.stderr)
        return None


def _with_progress(chunks: Iterable[bytes]) -> Iterator[bytes]:
    with progress_bar(DownloadColumn(binary_units=True), TransferSpeedColumn()) as progress:
        task = progress.add_task("", total=None)
        for chunk in chunks:
            yield chunk
            progress.advance(task, len(chunk))
