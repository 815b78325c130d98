"""The disk server's process. It takes commands on its standard input and ends when that closes."""

import os
import socket
import sys
import threading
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
from storage.store import Store
from storage.volumes import Volumes


class DiskCommands:
    def __init__(self, control: Connection, store: Store, mountpoint: Path) -> None:
        self._control, self._volumes, self._mountpoint = control, Volumes(store), mountpoint
        self._disks: dict[str, Overlay] = {}
        self._devices: dict[str, ublk.DeviceId] = {}
        self._mounted = False

    def open_nbd(self, name: str, size: int, upper: Path) -> None:
        connection = socket.socket(fileno=recv_handle(self._control))
        disk = self._disks[name] = Overlay(self._volumes, size, upper)
        threading.Thread(target=nbd.serve, args=(connection, disk), daemon=True).start()

    def open_fuse(self, name: str, size: int, upper: Path) -> None:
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

    def fault(self, name: str) -> Exception | None:
        return self._disks[name].fault

    def waited(self, name: str) -> float:
        return self._disks[name].fetch_timer.seconds

    def fail(self, name: str, cause: Exception) -> None:
        self._disks[name].fault = self._disks[name].fault or cause

    def close(self, name: str) -> None:
        self._devices.pop(name, None)
        if disk := self._disks.pop(name, None):
            # It waits for a read that may be stalled on another machine, and the other disks' commands must not.
            threading.Thread(target=disk.close, daemon=True).start()

    def remove_devices(self) -> None:
        """Those that the service has not closed, as when it was killed."""
        for device in self._devices.values():
            ublk.remove(device)


def main() -> None:
    control = Connection(0)
    with suppress(EOFError, ConnectionError), ExitStack() as cleanup:
        commands = DiskCommands(control, Store(Path(sys.argv[1]), *control.recv()), Path(sys.argv[2]))
        cleanup.callback(commands.remove_devices)
        while True:
            command, *arguments = control.recv()
            reply: tuple[Any, Exception | None]
            try:
                reply = getattr(commands, command)(*arguments), None
            except (StorageError, OSError) as error:
                reply = None, error
            control.send(reply)
    unmount(Path(sys.argv[2]))
    os._exit(0)  # Threads inside libfuse never return.


main()
