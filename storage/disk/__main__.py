"""The disk server's process. Its standard input brings connections for commands, and it ends when that closes.

Each connection has a thread, so a command that waits for one disk holds up no other.
"""

import os
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

from storage.disk import nbd
from storage.disk.mounts import unmount
from storage.disk.overlay import Overlay
from storage.disk.ublk import control as ublk
from storage.disk.ublk import queue
from storage.errors import StorageError
from storage.maps import Volume
from storage.sectors import Numbers
from storage.stalls import GRACE, HEARTBEAT, Span, Stalls
from storage.store import Store
from storage.volumes import Volumes


class DiskCommands:
    def __init__(self, store: Store, mountpoint: Path) -> None:
        self._volumes, self._mountpoint = Volumes(store), mountpoint
        self._disks: dict[str, Overlay] = {}
        self._devices: dict[str, ublk.DeviceId] = {}
        self._mounted, self._mounting = False, threading.Lock()
        self._stalls = Stalls()
        threading.Thread(target=self._beat, daemon=True).start()

    def ping(self) -> None:
        """It waits for no disk."""

    def open_nbd(self, name: str, size: int, upper: Path, connection: socket.socket) -> None:
        self._disks[name] = Overlay(self._volumes, size, upper)
        self.serve_nbd(name, connection)

    def serve_nbd(self, name: str, connection: socket.socket) -> None:
        threading.Thread(target=nbd.serve, args=(connection, self._disks[name]), daemon=True).start()

    def open_fuse(self, name: str, size: int, upper: Path) -> None:
        with self._mounting:
            if not self._mounted:
                from storage.disk import fuse  # It loads libfuse, which a host that runs QEMU need not have.

                fuse.mount(self._mountpoint, self._disks)
                self._mounted = True
        self._disks[name] = Overlay(self._volumes, size, upper)

    def open_ublk(self, name: str, size: int, upper: Path, device: ublk.DeviceId) -> None:
        self._disks[name], self._devices[name] = Overlay(self._volumes, size, upper), device
        queue.serve(device, self._disks[name])

    def attach(self, name: str, volume: Volume) -> None:
        self._disks[name].attach(volume)

    def written(self, name: str) -> Numbers:
        return self._disks[name].written()

    def take_reads(self, name: str) -> Numbers:
        return self._disks[name].take_reads()

    def backlog(self, name: str) -> int:
        return disk.backlog_bytes if (disk := self._disks.get(name)) else 0

    def fault(self, name: str) -> Exception | None:
        return disk.fault if (disk := self._disks.get(name)) else None

    def stalls(self, name: str, since: float) -> list[Span]:
        return self._stalls.since(since) + (disk.stalls.since(since) if (disk := self._disks.get(name)) else [])

    def fail(self, name: str, cause: Exception) -> None:
        self._disks[name].fault = self._disks[name].fault or cause

    def close(self, name: str) -> None:
        self._devices.pop(name, None)
        if disk := self._disks.pop(name, None):
            # It waits for a read that may be stalled on another machine, and the caller must not.
            threading.Thread(target=disk.close, daemon=True).start()

    def remove_devices(self) -> None:
        """Those that the service has not closed, as when it was killed."""
        for device in list(self._devices.values()):
            ublk.remove(device)

    def _beat(self) -> None:
        """Notices when the whole process is held up, as by a freezer, a debugger or swapping."""
        while True:
            with self._stalls.during(GRACE):
                time.sleep(HEARTBEAT)


def _answer(commands: DiskCommands, caller: Connection) -> None:
    with caller, suppress(EOFError, ConnectionError):
        while True:
            command, arguments, with_socket = caller.recv()
            passed = [socket.socket(fileno=recv_handle(caller))] if with_socket else []
            reply: tuple[Any, Exception | None]
            try:
                reply = getattr(commands, command)(*arguments, *passed), None
            except (StorageError, OSError) as error:
                reply = None, error
            caller.send(reply)


def main() -> None:
    control = Connection(0)
    with suppress(EOFError, ConnectionError), ExitStack() as cleanup:
        commands = DiskCommands(Store(Path(sys.argv[1]), *control.recv()), Path(sys.argv[2]))
        cleanup.callback(commands.remove_devices)
        while True:
            os.set_inheritable(caller := recv_handle(control), False)
            threading.Thread(target=_answer, args=(commands, Connection(caller)), daemon=True).start()
    unmount(Path(sys.argv[2]))
    os._exit(0)  # Threads inside libfuse never return.


main()
