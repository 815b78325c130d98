"""Why an ordinary user cannot be root in a user namespace, which Firecracker's tap and the guest's build both need."""

import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

_TRIAL = "unshare", "--net", "--map-root-user", "true"

# Each setting, the value at which it forbids them, and one that allows them.
_SETTINGS = (
    ("user.max_user_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    # Since Ubuntu 24.04. The namespace is made, but AppArmor denies every capability in it.
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)
_RANGES = Path("/etc/subuid"), Path("/etc/subgid")
_FIRST_ID, _IDS = 100_000, 65_536


def obstacle() -> str | None:
    """The cause and its fix, or None if nothing is in the way. Blocks."""
    if not os.geteuid() or not (tried := subprocess.run(_TRIAL, capture_output=True, text=True)).returncode:
        return None
    for name, forbidding, allowing in _SETTINGS:
        if _read(Path("/proc/sys", *name.split("."))).strip() == forbidding:
            who = "AppArmor" if "apparmor" in name else "this host"
            return (
                f"{who} denies user namespaces to ordinary users; run `sudo sysctl -w {name}={allowing}` "
                "(a line in /etc/sysctl.d makes it last), or run treesearch as root"
            )
    return f"user namespaces do not work here ({tried.stderr.strip()}), as in most containers; run treesearch as root"


def missing_ids() -> str | None:
    """The same for a namespace with many users, who take their ids from a range that root has set aside."""
    names = [str(os.geteuid())]
    with suppress(KeyError):
        names.append(pwd.getpwuid(os.geteuid()).pw_name)
    tables = [[row for line in _read(file).split() if len(row := line.split(":")) == 3] for file in _RANGES]
    if lacking := [file for file, rows in zip(_RANGES, tables, strict=True) if all(r[0] not in names for r in rows)]:
        taken = [int(at) + int(count) for rows in tables for _, at, count in rows if (at + count).isdecimal()]
        # Not usermod, which knows only local accounts. Those from a directory are the ones that have no range.
        files = " ".join(map(str, lacking))
        line = f"{names[-1]}:{max([_FIRST_ID, *taken])}:{_IDS}"
        return f"{names[-1]} has no range of ids in {lacking[0]}; run `echo '{line}' | sudo tee -a {files}`"
    if not shutil.which("newuidmap"):
        return "newuidmap is missing; run `sudo apt-get install uidmap`"
    return None


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""
