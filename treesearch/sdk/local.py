"""A server of one's own, as a subprocess."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from treesearch.errors import TreesearchError
from treesearch.local_files import PathLike
from treesearch.sdk.client import Client

PACKAGES_FOLDER = str(Path(__file__).parents[2])


def own_packages_first() -> dict[str, str]:
    """The variable that makes a subprocess take our `api` and `storage`, if the user has some too."""
    others = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {"PYTHONPATH": os.pathsep.join([PACKAGES_FOLDER, *others])}


@contextmanager
def local(data_dir: PathLike | None = None, **settings: Any) -> Iterator[Client]:
    """A client of a new server, which ends with the block or with this process.

    Its data is temporary unless `data_dir` is given. Any other setting, such as `runtime` or `monitor`, can be
    passed by name. Work that is still under way at the end is cancelled, and its callers get `Unreachable`.
    """
    environment = os.environ | own_packages_first()
    command = [sys.executable, "-P", "-m", "api.local_server"]  # -P keeps the caller's folder off the path.
    pipe = subprocess.PIPE
    with (
        ExitStack() as last,  # Other threads may be using the client until the server has answered them.
        subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, text=True, start_new_session=True
        ) as server,
    ):
        assert server.stdin and server.stdout
        try:
            print(json.dumps(settings | {"data_dir": data_dir}, default=os.fspath), file=server.stdin, flush=True)
            line = server.stdout.readline()
            if not line:
                raise TreesearchError("the server ended before it was ready; `treesearch doctor` may tell why")
            if "error" in (reply := json.loads(line)):
                raise TreesearchError.from_json(reply["error"])
            yield last.enter_context(Client(reply["url"], reply["api_key"]))
        finally:
            server.terminate()
            server.wait()
