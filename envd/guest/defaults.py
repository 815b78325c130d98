"""The user, folder and environment of a request that names none."""

from contextlib import suppress

from envd.guest import accounts
from envd.guest.accounts import Account
from envd.guest.operations import Fields, operation
from envd.protocol import Refused

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_configured: Fields = {"env": {}, "cwd": None, "user": None}


@operation("configure")
def configure(env: dict[str, str] | None = None, cwd: str | None = None, user: str | int | None = None) -> Fields:
    """`env` adds to the defaults and the others replace them. An empty `cwd` goes back to the user's home."""
    owner = default_or_root() if user is None else account(user)
    folder = _configured["cwd"] if cwd is None else resolve(cwd, owner) if cwd else None
    _configured.update(env=_configured["env"] | (env or {}), cwd=folder)
    if user is not None:
        _configured["user"] = user
    return _configured


@operation("identify")
def identify(user: str | None = None) -> Fields:
    """Who that is, and where they work. If neither the caller nor the template names one, `user` is tried first."""
    found = account(user)
    if user is None and _configured["user"] is None:
        with suppress(Refused):
            found, user = accounts.find("user"), "user"
    return {"user": user or f"{found.uid}:{found.gid}", "home": found.home, "folder": folder()}


def account(user: str | int | None) -> Account:
    chosen = _configured["user"] if user is None else user
    return accounts.find("root" if chosen is None else chosen)


def default_or_root() -> Account:
    """For what only needs a home, and must work even if the default user has been removed."""
    try:
        return account(None)
    except (Refused, ValueError):
        return accounts.ROOT


def environment(user: Account, extra: dict[str, str] | None) -> dict[str, str]:
    standard = {"HOME": user.home, "USER": user.name, "LOGNAME": user.name, "PATH": _PATH, "LANG": "C.UTF-8"}
    return {**standard, **_configured["env"], **(extra or {})}


def folder() -> str | None:
    configured: str | None = _configured["cwd"]
    return configured


def resolve(path: str, user: Account) -> str:
    if path == "~" or path.startswith("~/"):
        path = user.home + path[1:]
    elif not path.startswith("/"):
        path = f"{folder() or user.home}/{path}"
    # Not normpath: only the kernel knows where ".." leads after a symbolic link.
    return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))
