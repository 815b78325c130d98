"""Runs the host's programs that a build needs, and explains their failures."""

import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from vmm.bootimage.cache import BuildError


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
        said = "".join(last_lines)
        raise BuildError(f"{Path(argv[0]).name} failed with status {process.returncode}:\n{said}{advice}")
