"""A server for a command that can start its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import treesearch
from treesearch import Client, Conflict
from treesearch.locations import default_data_dir


@contextmanager
def connected(url: str | None, api_key: str | None, data_dir: Path | None, **settings: object) -> Iterator[Client]:
    """The one named, or else the data directory's: the one that is running, or a new one with those settings."""
    folder = (data_dir or default_data_dir()).expanduser()
    with ExitStack() as stack:
        try:
            client = stack.enter_context(Client(url, api_key) if url else treesearch.local(folder, **settings))
        except Conflict:
            if not (folder / "url").exists():
                raise
            key = api_key or ((folder / "api-key").read_text("utf-8-sig") if (folder / "api-key").exists() else None)
            client = stack.enter_context(Client((folder / "url").read_text(), key))
        yield client
