"""Fetches Debian's packages with mmdebstrap, in the same way whatever the host's own distribution knows of Debian."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from vmm import x86
from vmm.bootimage import tools
from vmm.bootimage.cache import BuildError, Progress, cached
from vmm.confinement import userns

SUITE = "trixie"
KEYS = Path(__file__).with_name(f"{SUITE}.asc")
"""Debian's public keys for that release. A host's own debian-archive-keyring may be older, as Ubuntu 22.04's is."""

_SOURCES = (
    f"deb http://deb.debian.org/debian {SUITE} main",
    f"deb http://deb.debian.org/debian {SUITE}-updates main",
    f"deb http://security.debian.org/debian-security {SUITE}-security main",
)
_HOST_KEYS = Path("/etc/apt/trusted.gpg.d")
_ADVICE = (
    "Check that Debian's archive is reachable (TREESEARCH_DEBIAN_MIRROR names another), and that the temporary folder "
    "has 1 GiB free and is open to all users, as /tmp is."
)
_FOR_BOOT = ",".join((x86.KERNEL_PACKAGE, "python3-minimal", "libpython3-stdlib", "python3-msgpack"))
_KEPT = "./boot", "./usr/lib/modules", "./usr/bin/python3*", "./usr/lib/python3*", f"./{x86.LIBRARY_FOLDER}"


def unpacked_packages(cache: Path, progress: Progress) -> Path:
    """Debian's kernel and Python, unpacked but never installed: the raw material of the boot files."""

    def build(root: Path) -> None:
        archive = root.with_suffix(".tar")
        bootstrap(archive, ["--variant=extract", f"--include={_FOR_BOOT}"], "Guest kernel", progress)
        root.mkdir()
        tools.run([tools.find("tar", "tar"), "-xf", archive, "-C", root, "--no-same-owner", "--wildcards", *_KEPT])

    return cached(cache, "packages", (SUITE, _FOR_BOOT, _KEPT), build, progress)


def bootstrap(archive: Path, options: Sequence[str], title: str, progress: Progress) -> None:
    """Write a tar of Debian's packages, which holds the right owners whoever makes it."""
    steps: list[str] = []

    def report(line: str) -> None:
        if line.startswith("I: "):
            steps.append(line)
            if line.endswith("..."):
                progress(f"{title}: {line[3:-3]}")

    argv = [tools.find("mmdebstrap", "mmdebstrap"), "--mode=auto", "--format=tar"]
    argv += [f"--architectures={x86.DEBIAN_ARCHITECTURE}", *options]
    progress(f"{title}: fetching Debian {SUITE}")
    with archive.open("wb") as file, _trusted_keys() as keys:
        try:
            tools.run([*argv, f"--keyring={keys}", SUITE, "-", *_sources()], "", report, file.fileno())
        except BuildError as error:
            raise BuildError(f"{error}{_advice(''.join(steps))}") from None


def _mirror() -> str:
    return os.environ.get("TREESEARCH_DEBIAN_MIRROR", "").strip()


def _sources() -> Sequence[str]:
    """Whole lines, because given only an address mmdebstrap would tie it to the host's keyring."""
    if not (mirror := _mirror()):
        return _SOURCES
    return [f"deb {mirror} {SUITE} main" if "://" in mirror and " " not in mirror else mirror]


@contextmanager
def _trusted_keys() -> Iterator[str]:
    """Debian's. A mirror that the user has named may also be signed with any key that the host's apt trusts.

    They are copied because without root apt runs as another user, to whom Ubuntu's home folders are closed.
    """
    with tempfile.TemporaryDirectory(prefix="treesearch-keys-") as folder:
        os.chmod(folder, 0o755)
        for key in _HOST_KEYS.glob("*" if _mirror() else "debian-archive-*"):
            with suppress(OSError):
                os.chmod(shutil.copy(key, folder), 0o644)
        os.chmod(shutil.copy(KEYS, folder), 0o644)
        yield folder


def _advice(steps: str) -> str:
    # Ubuntu exempts mmdebstrap from its limit on user namespaces, so that is blamed only if it never got one.
    had_namespace = "apt-get update" in steps and "fakechroot" not in steps
    if os.geteuid() and not had_namespace and (cause := userns.missing_ids() or userns.obstacle()):
        return (
            f"Building the guest without root failed because {cause}. Or copy guest/ from the cache folder of "
            "someone who has built it: an emulated guest needs no privileges."
        )
    return _ADVICE
