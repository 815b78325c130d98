"""Telling a data directory from an out-of-date copy of it, such as a restored backup.

Both have one name in the repository, so the copy would give up the other's claims, and take the other's entries in a
tree's log for its own. Claims are numbered, and a data directory notes each number before it uses it. One that finds a
later claim under its name is therefore a copy.
"""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path


class ClaimNumbers:
    """The numbers of a server's claims, from the first that is free in the repository. It all blocks."""

    def __init__(self, data_dir: Path, server: str, first_free: int) -> None:
        self._file, self._server, self._lock = data_dir / "next-claim", server, threading.Lock()
        noted = None
        with suppress(FileNotFoundError):  # An earlier release noted none.
            noted = re.fullmatch(rb"%s (\d+)\s*" % server.encode(), self._file.read_bytes())
        self.is_copy = bool(noted and int(noted[1]) < first_free)
        self._next = max(first_free, int(noted[1]) if noted else 0)

    def __call__(self) -> int:
        # Written in place, which works on a full disk too.
        with self._lock, open(os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_DSYNC, 0o600), "wb") as file:
            self._next += 1
            file.write(f"{self._server} {self._next:012}\n".encode())
            return self._next - 1
