"""The root image of a gVisor guest: the files of a VM's disk, and envd, as one EROFS file."""

import stat
import time
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import msgpack

from envd.protocol import GVISOR_FOLDER
from storage.formats import erofs, ext4
from storage.formats.inodes import Inode
from storage.maps import Volume
from storage.sectors import SECTOR
from storage.volumes import Volumes
from vmm import x86
from vmm.bootimage import BuildError, Progress
from vmm.bootimage.envd_files import PYTHON, PYTHON_OPTIONS, packed_envd

MAX_BYTES = 1 << 40
"""Of all files together. It counts their holes, which take addresses in the image though they take no room."""

ENVD_COMMAND = [
    f"{GVISOR_FOLDER}/envd",  # Python's loader, under the name that `ps` should show.
    *("--inhibit-cache", "--library-path", f"{GVISOR_FOLDER}/{x86.LIBRARY_FOLDER}"),
    *(f"{GVISOR_FOLDER}/{PYTHON}", PYTHON_OPTIONS, f"{GVISOR_FOLDER}/init"),
]

_INIT = b"from envd.guest.main import main\nmain()\n"
_PRELOAD = b"/etc/ld.so.preload"
_MOUNT_POINTS = b"proc", b"sys", b"dev"
_CHUNK, _CHUNKS_KEPT = 256 << 10, 64
_REPORT_EVERY = 2.0


def build(volumes: Volumes, disk: Volume, target: Path, cache: Path, progress: Progress) -> None:
    """Write the image to `target`, as a sparse file. The same disk and envd give the same bytes. It blocks."""
    envd = msgpack.unpackb(packed_envd(cache, progress).read_bytes())
    progress("Root image: reading the template's folders")
    try:
        root = ext4.read_tree(_reader(volumes, disk), disk.size)
        _prepare(root, envd)
        if sum(file.size for file in {file for _, _, file in root.walk()}) > MAX_BYTES:
            raise ext4.Unreadable(f"has files whose sizes, with their holes, add up to over {MAX_BYTES >> 40} TiB")
        with target.open("wb") as image:
            erofs.write(root, image.fileno(), _Meter(volumes, progress).add)
    except BaseException as error:
        target.unlink(missing_ok=True)
        if isinstance(error, ext4.Unreadable):
            raise BuildError(
                f"The template cannot run in gVisor, because its disk {error}. Rebuild it, or run it in a VM."
            ) from None
        raise


def _reader(volumes: Volumes, disk: Volume) -> Callable[[int, int], bytes]:
    """Most files are small and lie next to each other, and a volume is far quicker to read in large parts."""

    @lru_cache(_CHUNKS_KEPT)
    def chunk(start: int) -> bytes:
        return volumes.read(disk, start // SECTOR, min(start + _CHUNK, disk.size) // SECTOR).tobytes()

    def read(offset: int, length: int) -> bytes:
        starts = range(offset - offset % _CHUNK, offset + length, _CHUNK)
        return b"".join(chunk(start)[max(offset - start, 0) : offset + length - start] for start in starts)

    return read


def _prepare(root: Inode, envd: dict[str, bytes]) -> None:
    """Add envd, and the folders that every guest has."""
    top = root.children
    assert top is not None
    if (own := GVISOR_FOLDER[1:].encode()) in top:
        raise ext4.Unreadable(f"has {GVISOR_FOLDER}, a name that is kept for envd")
    for name in _MOUNT_POINTS:
        top[name] = Inode.folder()
    top.setdefault(b"tmp", Inode.folder(0o1777))
    # The loader has no option against the libraries that a template preloads into every program.
    envd["envd"] = envd.pop(x86.LOADER).replace(_PRELOAD, bytes(len(_PRELOAD)))
    top[own] = _folder_of(envd | {"init": _INIT, "special": msgpack.packb(_special_files(root))})


def _special_files(root: Inode) -> list[list[bytes]]:
    """The paths of each FIFO, socket and device."""
    places: dict[Inode, tuple[Inode, bytes]] = {}
    found = defaultdict(list)
    for parent, name, file in root.walk():
        if file.children is not None:
            places[file] = parent, name
        elif not (stat.S_ISREG(file.mode) or stat.S_ISLNK(file.mode)):
            path = b"/" + name
            while parent is not root and len(path) < 4096:
                parent, name = places[parent]
                path = b"/" + name + path
            if parent is root:
                found[file].append(path)
    return list(found.values())


def _folder_of(contents: dict[str, bytes]) -> Inode:
    top = Inode.folder()
    for path, content in contents.items():
        *folders, name = path.encode().split(b"/")
        children = top.children
        for folder in folders:
            assert children is not None
            children = children.setdefault(folder, Inode.folder()).children
        assert children is not None
        children[name] = Inode.holding(content, 0o755)
    return top


class _Meter:
    """Shows how much has been written, and stops before the image takes the last of the host's disk."""

    def __init__(self, volumes: Volumes, progress: Progress) -> None:
        self._space, self._progress = volumes.store.space, progress
        self._written = self._checked = 0
        self._reported = time.monotonic()

    def add(self, count: int) -> None:
        self._written += count + -count % erofs.BLOCK
        if self._written - self._checked > 8 << 20:
            self._checked = self._written
            self._space.require(self._written)
            if time.monotonic() - self._reported > _REPORT_EVERY:
                self._reported = time.monotonic()
                self._progress(f"Root image: {self._written >> 20} MiB written")
