"""The server behind `treesearch.local()`: it reads settings, prints its address, and ends with its owner."""

import json
import os
import signal
import sys
import threading
from contextlib import nullcontext

from api.start_up import without_collection
from treesearch.errors import Incompatible, TreesearchError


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
        with without_collection():
            from api import server
            from api.config import load_settings
            from treesearch.server_process import temporary_data_dir

        with nullcontext(chosen["data_dir"]) if chosen["data_dir"] else temporary_data_dir() as data_dir:
            settings = load_settings(**chosen | {"data_dir": data_dir})
            server.run(settings, lambda url, key: _tell(url=url, api_key=key), drain=0)  # Its one user has left.
    except TreesearchError as error:
        _tell(error=error.to_json())


if __name__ == "__main__":
    main()
