"""The logins that `docker login` has saved, in its file or with a credential helper."""

import base64
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from treesearch.decoding import decode_json
from treesearch.models.templates import Login

HUB = "docker.io"
_HUB_KEY = "https://index.docker.io/v1/"
_HUB_NAMES = "index.docker.io", "registry-1.docker.io"
_IDENTITY = "<token>"
"""Docker's username for a password that is an identity token."""
_HELPER_SECONDS = 30
_MAX_FILE = 4 << 20


def default_file() -> Path:
    return Path(os.path.expanduser(os.environ.get("DOCKER_CONFIG") or "~/.docker"), "config.json")


def logins(file: Path, registries: Iterable[str], warn: Callable[[str], object]) -> list[Login]:
    """For those registries alone. A fault is only a warning, since the image may well be public. It blocks."""
    found = []
    for registry in sorted(set(map(_host, registries))):
        try:
            if saved := _saved(_read(file), registry):
                found.append(Login(username=saved[0], password=saved[1], registry=registry))
        except _Unusable as error:
            warn(f"No login for {registry} was taken from {file}: {error}")
        except (ValueError, TypeError, AttributeError, RecursionError):  # Their messages may quote a password.
            warn(f"No login for {registry} was taken from {file}: it is malformed; run `docker login` again")
    return found


class _Unusable(Exception):
    pass


def _read(file: Path) -> dict[str, Any]:
    try:
        with (file / "config.json" if file.is_dir() else file).open("rb") as opened:
            text = decode_json(opened.read(_MAX_FILE))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise _Unusable(f"it cannot be read ({error.strerror})") from None
    try:
        return _lowercase_keys(json.loads(text)) if text.strip() else {}
    except json.JSONDecodeError as error:
        raise _Unusable(f"line {error.lineno} is not JSON ({error.msg})") from None


def _saved(config: dict[str, Any], registry: str) -> tuple[str, str] | None:
    key = _HUB_KEY if registry == HUB else registry
    helpers, entries = (_entries_for(config.get(table) or {}, key) for table in ("credhelpers", "auths"))
    helper = helpers[0] if helpers else config.get("credsstore")
    in_file = next(filter(None, (_in_entry(_lowercase_keys(entry or {})) for entry in entries)), None)
    try:
        return (_from_helper(helper, key) if helper else None) or in_file
    except _Unusable:
        if in_file:  # The file was copied from a machine that has the helper.
            return in_file
        raise


def _entries_for(table: dict[str, Any], key: str) -> list[Any]:
    """The entries for a registry, however it is spelt. Docker's own spelling comes first."""
    names = sorted((name for name in table if _host(name) == _host(key)), key=lambda name: name != key)
    return [table[name] for name in names]


def _in_entry(entry: dict[str, Any]) -> tuple[str, str] | None:
    if token := entry.get("identitytoken"):
        return _IDENTITY, token
    if encoded := entry.get("auth"):
        username, password = base64.b64decode(encoded + "==").decode().split(":", 1)
        return username, password.strip("\0\r\n")  # `echo USER:PASSWORD | base64` leaves a newline.
    return (entry["username"], entry.get("password", "")) if entry.get("username") else None


def _from_helper(name: str, key: str) -> tuple[str, str] | None:
    if not re.fullmatch(r"[\w.+-]+", name):
        raise _Unusable(f"{name!r} is not the name of a credential helper")
    program = f"docker-credential-{name}"
    try:
        done = subprocess.run([program, "get"], input=key.encode(), capture_output=True, timeout=_HELPER_SECONDS)
    except OSError as error:
        raise _Unusable(f"{program} cannot be run ({error.strerror}); put it on PATH") from None
    except subprocess.TimeoutExpired:
        raise _Unusable(f"{program} gave no answer in {_HELPER_SECONDS} s") from None
    if done.returncode:
        if b"credentials not found" in done.stdout:
            return None
        raise _Unusable(f"{program} failed with status {done.returncode}; `echo {key} | {program} get` shows why")
    try:
        answer = _lowercase_keys(json.loads(done.stdout))
    except (ValueError, AttributeError):
        raise _Unusable(f"{program} did not answer in JSON") from None
    return (answer.get("username") or _IDENTITY, answer["secret"]) if answer.get("secret") else None


def _lowercase_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Docker reads the names of fields in any letter case."""
    return {name.lower(): value for name, value in record.items()}


def _host(text: str) -> str:
    host = text.strip().lower().split("://")[-1].partition("/")[0]
    return HUB if host in _HUB_NAMES else host
