"""Builds each file once per user, however many processes ask and wherever one of them is interrupted."""

import fcntl
import hashlib
import os
import platform
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from storage.store import sync
from vmm import x86

Progress = Callable[[str], None]


class BuildError(Exception):
    """A guest file could not be built. The message names the cause and the fix."""


def cache_dir() -> Path:
    if chosen := os.environ.get("TREESEARCH_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "treesearch"


def cached(cache: Path, kind: str, recipe: object, build: Callable[[Path], None], progress: Progress) -> Path:
    """The file or folder that `build` makes at the path it is given. Anything it puts beside that path is scratch.

    The result is found again by `repr(recipe)`. One recipe gives other bytes once Debian's archive has moved on, so
    each build also gets a name of its own.
    """
    if platform.machine() != x86.ARCHITECTURE:
        raise BuildError(f"Guests need a host that is {x86.ARCHITECTURE}. Run the server on one.")
    folder = cache.absolute() / "guest"
    stem = f"{kind}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    try:
        if found := _find(folder, stem):
            return found
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{kind}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                progress(f"Waiting for another process to build the guest's {kind}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            return _find(folder, stem) or _publish(folder / f"{stem}-{secrets.token_hex(6)}", kind, build)
    except OSError as error:
        raise BuildError(
            f"Could not build the guest's {kind}: {error}. "
            f"Make {cache} writable with 2 GiB free, or set TREESEARCH_CACHE_DIR to a folder that is."
        ) from error


def _find(folder: Path, stem: str) -> Path | None:
    return min(folder.glob(f"{stem}-*"), default=None)


def _publish(result: Path, kind: str, build: Callable[[Path], None]) -> Path:
    for abandoned in result.parent.glob(f"{kind}.partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # A fresh name, since the tools of a builder that was killed may still be writing under the old one.
    scratch = result.with_name(f"{kind}.partial-{secrets.token_hex(6)}")
    scratch.mkdir()
    try:
        build(built := scratch / kind)
        # Keep a power cut from leaving a finished name on unfinished contents.
        if built.is_dir():
            os.sync()
        else:
            sync(built)
        return built.rename(result)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
