"""The template in which the real steps run: a small project in git, a real library, and the examples' tasks."""

import json
import shutil
from pathlib import Path
from typing import Any

from storage.maps import Volume
from storage.volumes import Volumes
from treesearch import Client
from vmm.bootimage import BuildError, Progress, cache_dir, debian, tools
from vmm.bootimage.cache import cached

NAME, WORKDIR = "real-steps", "/app"
VARIABLES = "PATH=/usr/local/bin:/usr/bin:/bin", "HOME=/root", "LANG=C.UTF-8", "PYTHONPATH=/app", "STAGE=test"

RECORDING: dict[str, Any] = json.loads(Path(__file__).with_name("search.json").read_text())
"""A search of the examples' tasks, with their files, since a wheel has no examples. bench/record_search.py makes it."""

_MODULE = '''"""Prices, in cents."""


def total(price, count):
    return price * count


def discounted(price, percent):
    return price - price * percent // 10
'''
_TESTS = "from prices import total\n" + "".join(
    f"\n\ndef test_{count}():\n    assert total(3, {count}) == {3 * count}\n" for count in range(20)
)
_DOCKERFILE = f"""
FROM base
WORKDIR {WORKDIR}
ENV {" ".join(VARIABLES)}
COPY . /
RUN git init -q && git add . && git -c user.name=bench -c user.email=bench@example.com commit -qm Start \\
    && sed -i 's/in cents/in whole cents/' prices.py
"""


def build(client: Client, folder: Path, library: Path | None, progress: Progress) -> None:
    files = {f"{WORKDIR}/prices.py": _MODULE, f"{WORKDIR}/tests/test_prices.py": _TESTS}
    for task in RECORDING["tasks"].values():
        files |= task["files"]
    context = folder / "context"
    for path, text in files.items():
        (file := context / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    if library:
        shutil.copytree(library, context / WORKDIR[1:] / "toolz")
    (dockerfile := folder / "Dockerfile").write_text(_DOCKERFILE)
    client.build(context, NAME, dockerfile=dockerfile, on_log=progress)


def toolz(progress: Progress) -> Path:
    """Debian's package of that library, which includes its tests."""

    def fetch(result: Path) -> None:
        archive, inside = result.with_suffix(".tar"), "./usr/lib/python3/dist-packages/toolz"
        debian.bootstrap(archive, ["--variant=extract", "--include=python3-toolz"], "toolz", progress)
        tools.run([tools.find("tar", "tar"), "-xf", archive, "-C", result.parent, "--no-same-owner", inside])
        (result.parent / inside).rename(result)

    return cached(cache_dir(), "toolz", debian.SUITE, fetch, progress)


def unpack(volumes: Volumes, disk: Volume, root: Path) -> None:
    """A disk's files as a folder of the host."""
    root.mkdir()
    with (image := root.with_suffix(".ext4")).open("wb") as file:
        file.truncate(disk.size)
        volumes.rebase(file.fileno(), Volume(disk.size), disk)
    said: list[str] = []
    tools.run([tools.find("debugfs", "e2fsprogs"), "-R", f'rdump / "{root}"', image], on_line=said.append)
    image.unlink()
    if not (root / WORKDIR[1:]).is_dir():  # debugfs exits with 0 whatever happens.
        raise BuildError(f"debugfs could not unpack the template's files: {' '.join(said[-3:])}")
