"""A tree of files, on its way from one file system's image to another's."""

import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Pieces = Iterable[tuple[int, bytes]]
"""Parts of a file, each after its offset. What lies between them is zeros."""


@dataclass(eq=False, slots=True)
class Inode:
    """A file of any kind. Hard links are one object under several names."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    size: int = 0
    content: Callable[[], Pieces] = tuple
    """A regular file's bytes, or a link's target."""
    device: int = 0
    """In the kernel's 32-bit encoding."""
    children: dict[bytes, "Inode"] | None = None

    @classmethod
    def holding(cls, data: bytes, permissions: int) -> "Inode":
        return cls(stat.S_IFREG | permissions, size=len(data), content=lambda: [(0, data)])

    @classmethod
    def folder(cls, permissions: int = 0o755) -> "Inode":
        return cls(stat.S_IFDIR | permissions, children={})

    def walk(self) -> Iterator[tuple["Inode", bytes, "Inode"]]:
        """Every name below this folder, after its parent and before its file. The order depends only on the names."""
        pending = [self]
        while pending:
            entries = sorted(((parent := pending.pop()).children or {}).items())
            yield from ((parent, name, file) for name, file in entries)
            pending += [file for _, file in reversed(entries) if file.children]
