"""The service's end of the disk server. Every call blocks, and any thread may make one."""

import math
import signal
import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Literal

from storage.disk.mounts import unmount
from storage.disk.ublk.control import BlockDevice, remove_abandoned
from storage.errors import StorageError, Unavailable
from storage.maps import Volume
from storage.sectors import Delta, Numbers, batches, covered, read_rows
from storage.space import allocated
from storage.stalls import Span, Stalls
from storage.store import Store

DiskTransport = Literal["nbd", "fuse", "ublk"]

TIMEOUT = 60.0
"""Seconds of silence after which the server is killed. That loses what every open sandbox has not stored."""
_TURN = 1.0


class _ServerProcess:
    def __init__(self, store: Store, mountpoint: Path) -> None:
        self._control, theirs = Pipe()
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        """Each call has a connection to itself, and leaves it here for the next."""
        self._failure: tuple[type[StorageError], str] = StorageError, "has stopped"
        with theirs:
            # -P keeps the caller's folder off sys.path: it may have a `storage` of its own.
            command = [sys.executable, "-P", "-m", "storage.disk", str(store.root), str(mountpoint)]
            self.popen = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self._control.send((store.sources, store.cache.limit))
        self.stops = Stalls()
        threading.Thread(target=self.stops.follow_stops, args=(self.popen.pid,), daemon=True).start()

    def call(self, command: str, *arguments: object, passing: socket.socket | None = None) -> Any:
        try:
            with self._connection() as connection:
                connection.send((command, arguments, bool(passing)))
                if passing:
                    send_handle(connection, passing.fileno(), self.popen.pid)
                if command == "ping":
                    self._kill_unless_heard(connection)
                while not connection.poll(_TURN):  # One disk may be slow. The server as a whole must answer.
                    self.call("ping")
                result, error = connection.recv()
        except (EOFError, OSError) as cause:
            kind, what = self._failure
            raise kind(f"the disk server {what}, and this machine's disk is lost") from cause
        if error:
            raise error
        return result

    def stop(self) -> None:
        with self._lock:
            self._control.close()
            while self._idle:
                self._idle.pop().close()
        self.popen.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(TIMEOUT)
        self.popen.kill()
        self.popen.wait()

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        with ExitStack() as on_failure:
            with self._lock:
                if self._idle:
                    ours = on_failure.enter_context(self._idle.pop())
                else:
                    ours, theirs = Pipe()
                    on_failure.enter_context(ours)
                    with theirs:
                        send_handle(self._control, theirs.fileno(), self.popen.pid)
            yield ours
            on_failure.pop_all()
        self._idle.append(ours)

    def _kill_unless_heard(self, connection: Connection) -> None:
        """It counts turns and not time, since this process may have been stopped along with the server."""
        if not any(connection.poll(_TURN) for _ in range(math.ceil(TIMEOUT / _TURN))):
            self._failure = Unavailable, f"did not answer for {TIMEOUT:g} s, so it was ended"
            self.popen.kill()
            with suppress(subprocess.TimeoutExpired):
                self.popen.wait(TIMEOUT)
            raise EOFError


class Disk:
    """One guest's disk. It reads as zeros until a volume is attached."""

    def __init__(self, process: _ServerProcess, name: str, upper: Path, endpoint: socket.socket | Path) -> None:
        self.endpoint = endpoint
        self.server_stops = process.stops
        """When a signal kept the server stopped, which can be told without asking it."""
        self._process, self._name, self._upper = process, name, upper

    @property
    def alive(self) -> bool:
        return self._process.popen.poll() is None

    def attach(self, volume: Volume) -> None:
        """Show `volume`, and forget what was written. The guest must be stopped."""
        self._process.call("attach", self._name, volume)

    def reconnect(self) -> None:
        """Renew `endpoint` for another monitor. One that has the old endpoint can go on using it."""
        if isinstance(old := self.endpoint, socket.socket):
            self.endpoint, theirs = socket.socketpair()
            with old, theirs:
                self._process.call("serve_nbd", self._name, passing=theirs)

    def changes(self) -> Iterator[Delta]:
        """What the guest has written since `attach`. It must be stopped."""
        written = self._process.call("written", self._name)
        with self._upper.open("rb") as upper:
            for sectors in batches(written):
                yield Delta(sectors, read_rows(upper.fileno(), sectors))

    def take_reads(self) -> Numbers:
        """The sectors that the guest has lately read, since `attach` or the last call. Its page cache may have them."""
        return covered(*self._process.call("take_reads", self._name))

    def scratch_bytes(self, with_backlog: bool) -> int:
        """What those writes take. The backlog is what a full disk has left in the disk server's memory."""
        return allocated(self._upper) + (int(self._process.call("backlog", self._name)) if with_backlog else 0)

    def check(self) -> None:
        """Raise the cause if the guest was ever given an I/O error."""
        if fault := self._process.call("fault", self._name):
            raise fault

    def stalls(self, since: float) -> list[Span]:
        """When it waited for another machine, for the host's own disk, or for a server that was held up."""
        return list(self._process.call("stalls", self._name, since))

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
