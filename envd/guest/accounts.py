"""The guest's users. The files are read directly, since the disk's name service libraries are not envd's."""

import os

from envd.protocol import Refused


class Account:
    """A user. Within `with account:` envd has that user's rights, and so does any program that it starts."""

    def __init__(self, name: str, uid: int, gid: int, groups: list[int], home: str) -> None:
        self.name = name
        self.uid = uid
        self.gid = gid
        self.groups = groups
        self.home = home

    def __enter__(self) -> None:
        if self is not ROOT:
            try:
                os.setgroups(self.groups)
                os.setresgid(self.gid, self.gid, 0)
                os.setresuid(self.uid, self.uid, 0)  # The saved id is the way back. Starting a program drops it.
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        if self is not ROOT:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
            os.setgroups([])


ROOT = Account("root", 0, 0, [], "/root")


def find(user: str | int) -> Account:
    """Takes `user` or `user:group`, each a name or a number. Numbers need no entry in the files.

    As in Docker, a group that is given is the only one.
    """
    if user == "root":
        return ROOT
    who, _, group = str(user).partition(":")
    name, uid, gid, home = _look_up(who)
    groups = _table("/etc/group", 4)
    if group:
        gid = next((row[2] for row in groups if row[0] == group), "0" if group == "root" else group)
        if not gid.isdecimal():
            raise Refused("EINVAL", f"there is no group {group!r}")
    if max(int(uid), int(gid)) >= 2**32 - 1:  # To the kernel, the last id means "stay as you are".
        raise Refused("EINVAL", f"{user!r} is out of range")
    memberships = set() if group else {int(row[2]) for row in groups if name in row[3].split(",")}
    return Account(name, int(uid), int(gid), sorted({int(gid), *memberships}), home or "/")


def names(path: str) -> dict[int, str]:
    """The names in /etc/passwd or /etc/group, by id."""
    return {int(row[2]): row[0] for row in reversed(_table(path, 3))}


def _look_up(who: str) -> tuple[str, str, str, str]:
    for name, _, uid, gid, _, home, *_ in _table("/etc/passwd", 6):
        if who == (uid if who.isdecimal() else name):
            return name, uid, gid, home
    if who in ("root", "0"):
        return "root", "0", "0", ROOT.home
    if who.isdecimal():
        return who, who, "0", "/"  # As in Docker.
    raise Refused("EINVAL", f"there is no user {who!r}")


def _table(path: str, columns: int) -> list[list[str]]:
    if not os.path.isfile(path):
        return []
    with open(path, errors="surrogateescape") as file:
        rows = [line.split(":") for line in file.read(1 << 22).splitlines()]
    return [row for row in rows if len(row) >= columns and row[2].isdecimal()]
