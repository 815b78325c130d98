"""Making this process a driver in a running Ray cluster."""

import logging
import signal
import socket
from contextlib import chdir
from pathlib import Path

import ray

from treesearch.errors import InvalidRequest, Unreachable

_NAMESPACE = "treesearch"


def join(address: str, data_dir: Path) -> None:
    """Blocks."""
    if address != "auto":
        _require_answer(address)
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        # Ray puts a driver's folder on its actors' path, and the caller's may have a `storage` of its own.
        with chdir(data_dir):
            ray.init(address, namespace=_NAMESPACE, log_to_driver=False, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ValueError) as error:
        cure = "run `ray start` on this machine first"
        raise Unreachable(f"cannot join the Ray cluster at {address}; {cure}. Ray says: {error}") from None
    finally:
        signal.signal(signal.SIGTERM, on_term)  # Ray's handler would exit without pausing the sandboxes.


def _require_answer(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal():
        raise InvalidRequest(f"`ray` is `auto` or the head's HOST:PORT, as `ray start` prints it, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise Unreachable(f"no Ray head answers at {address} ({error}); start one with `ray start --head`") from None
