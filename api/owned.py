"""The server behind `treesearch.local()`: it reads settings, prints its address, and ends with its owner."""

import fcntl
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from treesearch.errors import Incompatible, TreesearchError

_ABANDONED_AFTER = 60


@contextmanager
def _temporary_data_dir() -> Iterator[Path]:
    """Beside the cache, so that the base template's layers can be hard links, and never on a tmpfs."""
    from vmm.guest import cache_dir

    home = cache_dir() / "temporary"
    home.mkdir(parents=True, exist_ok=True)
    for left in home.iterdir():  # By servers that were killed. A live one holds its lock.
        with suppress(OSError), (left / "lock").open() as lock:
            if time.time() - os.fstat(lock.fileno()).st_mtime > _ABANDONED_AFTER:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(left)
    with tempfile.TemporaryDirectory(dir=home) as folder:
        yield Path(folder)


def _end_with_owner() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _tell(**message: object) -> None:
    print(json.dumps(message), flush=True)


def main() -> None:
    chosen = {"host": "127.0.0.1", "port": 0} | json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_owner, daemon=True).start()
    try:
        if sys.platform != "linux":
            raise Incompatible("a server needs Linux; start one there and use treesearch.Client(url, api_key)")
        from api import server
        from api.configuration import load_settings

        with nullcontext(chosen["data_dir"]) if chosen["data_dir"] else _temporary_data_dir() as data_dir:
            settings = load_settings(**chosen | {"data_dir": data_dir})
            server.run(settings, lambda url, key: _tell(url=url, api_key=key))
    except TreesearchError as error:
        _tell(error=error.to_json())


if __name__ == "__main__":
    main()
