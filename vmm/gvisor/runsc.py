"""gVisor's one program: Debian's build of it, or the user's."""

import re
import subprocess
from pathlib import Path

from vmm.bootimage import debian, tools
from vmm.bootimage.cache import Progress, cached
from vmm.machine import MonitorUnusable
from vmm.process import TIMEOUT

DEBIAN_VERSION = "0.0~20240729.0"
"""What a host that has yet to fetch it expects. Debian's stable suites keep their release."""


def find(cache: Path, given: Path | None, progress: Progress) -> Path:
    """Blocks. It comes from the same Debian suite as the guest, since older ones cannot run from EROFS."""

    def build(result: Path) -> None:
        archive = result.with_suffix(".tar")
        debian.bootstrap(archive, ["--variant=extract", "--include=runsc"], "gVisor", progress)
        tools.run([tools.find("tar", "tar"), "-xf", archive, "-C", result.parent, "./usr/bin/runsc"])
        (result.parent / "usr/bin/runsc").rename(result)

    return given or cached(cache, "runsc", debian.SUITE, build, progress)


def version(program: Path) -> str:
    """Blocks."""
    fix = "Set runsc to the path of gVisor's program, or leave it unset for Debian's"
    try:
        printed = subprocess.run([program, "--version"], capture_output=True, timeout=TIMEOUT).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MonitorUnusable(f"{program} does not run: {error}", fix) from error
    if not (found := re.match(rb"runsc version ([!-~]{1,100})", printed)):
        raise MonitorUnusable(f"{program} is not runsc", fix)
    return found[1].decode()
