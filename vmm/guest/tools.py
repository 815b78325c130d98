"""Runs the host's programs that a build needs, and explains their failures."""

import os
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from vmm import arch
from vmm.guest.cache import BuildError, Progress

SUITE = "trixie"

_BOOTSTRAP_ADVICE = (
    "Check that Debian's archive is reachable (TREESEARCH_DEBIAN_MIRROR names another), that debian-archive-keyring "
    "is installed and recent, and that the temporary folder has 1 GiB free. Without root, mmdebstrap also needs the "
    "uidmap package, a line for you in /etc/subuid and /etc/subgid, and permission to make user namespaces."
)


def architecture() -> arch.Architecture:
    if found := arch.host():
        return found
    raise BuildError(f"Guests need a host that is {' or '.join(arch.SUPPORTED)}. Run the server on one.")


def find(program: str, package: str) -> str:
    if found := shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin"):
        return found
    raise BuildError(f"Building the guest needs {program}. Install it: sudo apt-get install {package}")


def run(
    argv: Sequence[str | Path],
    advice: str = "Check that the cache folder has 2 GiB free.",
    on_line: Callable[[str], None] | None = None,
    output: int = subprocess.DEVNULL,
) -> None:
    last_lines: deque[str] = deque(maxlen=15)
    with subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as process:
        try:
            for line in process.stderr or ():
                last_lines.append(line)
                if on_line:
                    on_line(line.rstrip())
        except BaseException:
            process.terminate()  # Not kill: mmdebstrap has mounts to undo.
            process.communicate()
            raise
    if process.returncode:
        raise BuildError(
            f"{Path(argv[0]).name} failed with status {process.returncode}:\n{''.join(last_lines)}{advice}"
        )


def bootstrap(archive: Path, options: Sequence[str], title: str, progress: Progress) -> None:
    """Write a tar of Debian's packages, which holds the right owners whoever makes it."""

    def report(line: str) -> None:
        if line.startswith("I: ") and line.endswith("..."):
            progress(f"{title}: {line[3:-3]}")

    argv = [find("mmdebstrap", "mmdebstrap"), "--mode=auto", "--format=tar", f"--architectures={architecture().debian}"]
    argv += [*options, SUITE, "-"]
    if mirror := os.environ.get("TREESEARCH_DEBIAN_MIRROR"):
        argv.append(mirror)
    progress(f"{title}: fetching Debian {SUITE}")
    with archive.open("wb") as file:
        run(argv, _BOOTSTRAP_ADVICE, report, file.fileno())
