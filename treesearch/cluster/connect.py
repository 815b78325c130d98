"""Making this process a driver in a running Ray cluster, and its only API server."""

import asyncio
import logging
import signal
import socket
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from treesearch.errors import InvalidRequest, Unreachable

log = logging.getLogger(__name__)

_NAMESPACE = "treesearch"
"""Of the hosts' actors, and of no other."""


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


async def become_api_server() -> object:
    """Waits for any other to go. The role is held by an idle actor's name, and lasts as long as the result does."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    # An API server of any release must ask for this same name.
    holder: Any = ray.remote(type("ApiServer", (), {})).options(
        name="front door", namespace=f"{_NAMESPACE}-title", num_cpus=0, max_restarts=-1, scheduling_strategy=here
    )
    seconds = 0
    while True:
        with suppress(ValueError):  # The name is taken.
            return await asyncio.to_thread(holder.remote)
        if (seconds := seconds + 1) == 5:
            log.warning(
                "This Ray cluster has an API server already. Waiting for it to stop, and changing nothing meanwhile"
            )
        await asyncio.sleep(1)


def _require_answer(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal():
        raise InvalidRequest(f"`ray` is `auto` or the head's HOST:PORT, as `ray start` prints it, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise Unreachable(f"no Ray head answers at {address} ({error}); start one with `ray start --head`") from None
