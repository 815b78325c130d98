"""What a process needs before it can run VMs: limits, threads, and a data directory to itself."""

import asyncio
import ctypes
import fcntl
import gc
import itertools
import os
import resource
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from treesearch.errors import Conflict
from vmm import bootimage

_TEMPORARY, _ABANDONED_AFTER = ".treesearch-temporary-", 60
TRIM_SECONDS = 10
_M_ARENA_MAX = -8
_YOUNG_OBJECTS, _FULL_EVERY = 50_000, 6


def prepare_process() -> None:
    os.umask(0o077)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _keep_heap_small()
    _collect_cycles_seldom()


def _collect_cycles_seldom() -> None:
    """By default Python looks for cycles every few steps, and walks the objects of all the steps that are in flight.

    A cycle may hold a large buffer, so a quiet process still looks now and then. Each look resets the count by which
    Python would start its own, so some must be full ones, or what had outlived a look would never be freed.
    """

    def collect() -> None:
        for look in itertools.count(1):
            time.sleep(TRIM_SECONDS)
            gc.collect(1 if look % _FULL_EVERY else 2)

    gc.set_threshold(_YOUNG_OBJECTS)
    threading.Thread(target=collect, daemon=True).start()


def _keep_heap_small() -> None:
    """Give freed memory back to the host. By itself, glibc keeps the most that each thread's heap has ever held.

    A capture takes and frees buffers of some MiB, and small things that live longer land between them. Threads lose
    little by sharing one heap, since they mostly allocate under Python's own lock.
    """

    def trim() -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            libc.malloc_trim(0)

    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(_M_ARENA_MAX, 1)
        threading.Thread(target=trim, daemon=True).start()


def enlarge_thread_pool(max_vms: int) -> None:
    """Threads here mostly wait on the disk, and each VM's may wait on a repository. That must not hold up the rest."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64 + max_vms))


def lock_folder(data_dir: Path) -> TextIO:
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = (data_dir / "lock").open("w")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise Conflict(f"another server is using {data_dir}; stop it, or choose another --data-dir") from None
    return file


@contextmanager
def temporary_data_dir(home: Path | None = None) -> Iterator[Path]:
    """For the caller to lock. By default it is beside the cache, so that base's layers can be hard links."""
    prefix = _TEMPORARY if home else ""
    home = home or bootimage.cache_dir() / "temporary"
    home.mkdir(parents=True, exist_ok=True)
    for left in home.glob(f"{prefix}*"):  # By processes that were killed. A live one holds its lock.
        with suppress(OSError), (left / "lock").open() as lock:
            if time.time() - os.fstat(lock.fileno()).st_mtime > _ABANDONED_AFTER:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=home) as folder:
        yield Path(folder)
