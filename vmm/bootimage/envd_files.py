"""envd and just as much of Python as it imports, as the files of a root folder."""

import re
import subprocess
from pathlib import Path

import msgpack

import envd
from vmm import x86
from vmm.bootimage.cache import BuildError, Progress, cached
from vmm.bootimage.debian import unpacked_packages

PYTHON, PYTHON_OPTIONS = "usr/bin/python3", "-ISBXutf8"

_LOADER = Path(x86.LIBRARY_FOLDER, Path(x86.LOADER).name)
_ENVD = Path(envd.__file__).parent
_COMPILE_ENVD = Path(__file__).with_name("compile_envd.py")


def packed_envd(cache: Path, progress: Progress) -> Path:
    """A msgpack map from each path to its content."""
    root = unpacked_packages(cache, progress)

    def build(result: Path) -> None:
        progress("Packing envd")
        result.write_bytes(msgpack.packb(_python_with_envd(root, result.parent)))

    sources = [Path(__file__), _COMPILE_ENVD, _ENVD / "protocol.py", *sorted(_ENVD.glob("guest/**/*.py"))]
    return cached(cache, "envd", (root.name, [path.read_bytes() for path in sources]), build, progress)


def _python_with_envd(root: Path, scratch: Path) -> dict[str, bytes]:
    frozen = _run_from(root, PYTHON, PYTHON_OPTIONS, _COMPILE_ENVD, "usr/lib/python3/dist-packages", _ENVD.parent)
    files: dict[str, bytes] = msgpack.unpackb(frozen)
    files[PYTHON] = (root / PYTHON).read_bytes()
    files[x86.LOADER] = (root / _LOADER).read_bytes()
    for binary in [PYTHON, *(name for name in files if name.endswith(".so"))]:
        (scratch / "binary").write_bytes(files[binary])
        for library in re.findall(r"^\t([^/\s]+) => ", _run_from(root, "--list", scratch / "binary").decode(), re.M):
            files[f"{x86.LIBRARY_FOLDER}/{library}"] = (root / x86.LIBRARY_FOLDER / library).read_bytes()
    return files


def _run_from(root: Path, *argv: str | Path) -> bytes:
    """Run one of the guest's programs on the host, with the guest's libraries. Unlike chroot, this needs no rights."""
    command = root / _LOADER, "--library-path", x86.LIBRARY_FOLDER, *argv
    done = subprocess.run(command, cwd=root, env={}, capture_output=True)
    if done.returncode:
        raise BuildError(
            f"The guest's Python could not load envd:\n{done.stderr.decode(errors='replace')}"
            f"If envd is unchanged, delete {root} to have it fetched again."
        )
    return done.stdout
