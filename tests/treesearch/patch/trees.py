"""Trees of files on the host, and the patch action on one of them, so that thousands of patches need no VM."""

import asyncio
import errno
import os
import shutil
import stat
from functools import partial
from pathlib import Path

from envd.protocol import Refused
from treesearch.guest.client import EnvdOperations
from treesearch.guest.patch.draft import apply_patch
from treesearch.models.actions import Patch


class Executable(bytes):
    pass


class Link(str):
    pass


def make(folder, tree):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, content in tree.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Link):
            path.symlink_to(content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            path.chmod(0o755 if isinstance(content, Executable) else 0o644)
    return folder


def read(folder, modes=True):
    """Empty folders too."""
    found = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            found[name] = f"-> {path.readlink()}"
        elif path.is_file():
            found[name] = "*" * (modes and os.access(path, os.X_OK)) + path.read_bytes().decode()
        elif not any(path.iterdir()):
            found[name] = "(folder)"
    return found


def patch(folder, text):
    return asyncio.run(apply_patch(EnvdOperations(partial(_call, folder)).files, Patch(patch=text)))


async def _call(folder, operation, _deadline, path, data=None, mode=None, offset=0, size=0, **_):
    path = folder / path
    try:
        match operation:
            case "stat":
                return _entry(path)
            case "list":
                return [_entry(each) for each in path.iterdir()]
            case "read":
                return {"data": path.read_bytes()[offset : offset + size], "size": path.stat().st_size}
            case "remove":
                shutil.rmtree(path) if _entry(path)["type"] == "directory" else path.unlink()
            case "write":
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
                if mode is not None:
                    path.chmod(mode)
                return _entry(path)
    except OSError as error:
        raise Refused(errno.errorcode[error.errno], str(error)) from None


def _entry(path: Path):
    mode = path.lstat().st_mode
    kind = {stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}.get(stat.S_IFMT(mode), "file")
    target = str(path.readlink()) if kind == "symlink" else None
    unused = {"size": 0, "owner": "root", "group": "root", "mtime": 0}
    return unused | {"name": path.name, "path": str(path), "type": kind, "mode": stat.S_IMODE(mode), "target": target}
