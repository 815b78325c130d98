"""The service's end of the disk server. Every call blocks, briefly, and any thread may make one."""

import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Literal

from storage.disk.mounts import unmount
from storage.disk.ublk.control import BlockDevice, remove_abandoned
from storage.errors import StorageError
from storage.maps import Volume
from storage.sectors import Delta, batches, read_rows
from storage.store import Store

DiskTransport = Literal["nbd", "fuse", "ublk"]


class _ServerProcess:
    def __init__(self, store: Store, mountpoint: Path) -> None:
        self._control, theirs = Pipe()
        self._lock = threading.Lock()
        with theirs:
            # -P keeps the caller's folder off sys.path: it may have a `storage` of its own.
            command = [sys.executable, "-P", "-m", "storage.disk", str(store.root), str(mountpoint)]
            self.popen = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self._control.send((store.sources, store.cache.limit))

    def call(self, *command: object, passing: socket.socket | None = None) -> Any:
        with self._lock:
            try:
                self._control.send(command)
                if passing:
                    send_handle(self._control, passing.fileno(), self.popen.pid)
                result, error = self._control.recv()
            except (EOFError, OSError) as cause:
                raise StorageError("the disk server has stopped, and with it this machine's disk") from cause
        if error:
            raise error
        return result

    def stop(self) -> None:
        self._control.close()
        self.popen.wait()


class Disk:
    """One guest's disk. It reads as zeros until a volume is attached."""

    def __init__(self, process: _ServerProcess, name: str, upper: Path, endpoint: socket.socket | Path) -> None:
        self.endpoint = endpoint
        self._process, self._name, self._upper = process, name, upper

    @property
    def alive(self) -> bool:
        return self._process.popen.poll() is None

    def attach(self, volume: Volume) -> None:
        """Show `volume`, and forget what was written. The guest must be stopped."""
        self._process.call("attach", self._name, volume)

    def changes(self) -> Iterator[Delta]:
        """What the guest has written since `attach`. It must be stopped."""
        written = self._process.call("written", self._name)
        with self._upper.open("rb") as upper:
            for sectors in batches(written):
                yield Delta(sectors, read_rows(upper.fileno(), sectors))

    def check(self) -> None:
        """Raise the cause if the guest was ever given an I/O error."""
        if fault := self._process.call("fault", self._name):
            raise fault

    def waited(self) -> float:
        """The seconds that its reads have spent on fetches from other machines, with any that is under way."""
        return float(self._process.call("waited", self._name))

    def close(self) -> None:
        if isinstance(self.endpoint, socket.socket):
            self.endpoint.close()
        with suppress(StorageError):
            self._process.call("close", self._name)


class _UblkDisk(Disk):
    """The monitor's reads and writes go through the host's page cache."""

    def __init__(self, process: _ServerProcess, name: str, upper: Path, size: int) -> None:
        serve = partial(process.call, "open_ublk", name, size, upper)
        try:
            self._device = BlockDevice(size, process.popen.pid, serve)
        except (StorageError, OSError):
            process.call("close", name)
            raise
        super().__init__(process, name, upper, self._device.path)

    def attach(self, volume: Volume) -> None:
        self._flush()
        super().attach(volume)
        self._device.drop_cache()

    def changes(self) -> Iterator[Delta]:
        self._flush()
        yield from super().changes()

    def close(self) -> None:
        self._device.close()
        super().close()

    def _flush(self) -> None:
        try:
            self._device.flush()
        except OSError as error:
            # The kernel reports a lost write only once, and without its cause.
            self._process.call("fail", self._name, StorageError(f"a write to {self.endpoint} was lost: {error}"))
            self.check()


class DiskServer:
    """Owns the process, and starts another if it has died."""

    def __init__(self, store: Store, mountpoint: Path) -> None:
        self._store, self._mountpoint = store, mountpoint
        self._lock = threading.Lock()
        self._clean_up()  # The last server may have been killed together with its disk server.
        self._process = _ServerProcess(store, mountpoint)

    def open(self, size: int, upper: Path, transport: DiskTransport) -> Disk:
        """A disk whose writes go to the new file `upper`, which the caller removes."""
        with self._lock:
            if self._process.popen.poll() is not None:
                self.close()
                self._process = _ServerProcess(self._store, self._mountpoint)
        process, name = self._process, uuid.uuid4().hex
        if transport == "ublk":
            return _UblkDisk(process, name, upper, size)
        if transport == "fuse":
            process.call("open_fuse", name, size, upper)
            return Disk(process, name, upper, self._mountpoint / name)
        ours, theirs = socket.socketpair()
        with theirs:
            process.call("open_nbd", name, size, upper, passing=theirs)
        return Disk(process, name, upper, ours)

    def close(self) -> None:
        self._process.stop()
        self._clean_up()

    def _clean_up(self) -> None:
        unmount(self._mountpoint)
        remove_abandoned()
