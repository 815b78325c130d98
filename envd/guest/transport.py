"""The guest's end of the byte stream: a virtio-serial port if the machine has one, or else vsock."""

import os
import socket
import sys
import time
from contextlib import suppress

from envd.guest import loop
from envd.guest.server import Dispatcher
from envd.protocol import PORT_NAME, VSOCK_PORT, Deframer, frame

_CHUNK = 1 << 16
_VIRTIO_CONSOLE = "0x0003"


class SerialTransport:
    def __init__(self, descriptor: int, server: Dispatcher) -> None:
        self.descriptor = descriptor
        self._server = server
        self._deframer = Deframer()
        self._unsent = bytearray()
        self._events = 0
        self._host_is_there = True
        server.send = self._send
        self._watch()

    @property
    def quiet(self) -> bool:
        """Whether both directions are between frames."""
        return self._host_is_there and not self._unsent and not self._deframer.within_frame

    def take_over(self, unsent: bytes, unread: bytes) -> None:
        """Go on from where the shortcut stopped."""
        self._unsent += unsent
        self._receive(unread)
        self._watch()

    def _send(self, payload: bytes) -> None:
        self._unsent += frame(payload)
        self._flush()
        self._watch()

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(self.descriptor, self._unsent[:_CHUNK])]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The host asks again on its next connection.

    def _on_ready(self) -> None:
        self._flush()
        try:
            data = os.read(self.descriptor, _CHUNK)
        except BlockingIOError:
            self._host_is_there = True
        except OSError:
            self._host_is_there = False
        else:
            self._host_is_there = bool(data)
            self._receive(data)
        self._watch()

    def _receive(self, data: bytes) -> None:
        for payload in self._deframer.feed(data):
            self._server.receive(payload)

    def _watch(self) -> None:
        # With no host, a stream is always "ready". A serial port's host comes back, so wait for a change.
        events = loop.READABLE | (loop.WRITABLE if self._unsent else 0) | (0 if self._host_is_there else loop.ON_CHANGE)
        if events != self._events:
            self._events = events
            loop.watch(self.descriptor, self._on_ready, events)


class VsockTransport(SerialTransport):
    """One connection. When it ends, the host makes another."""

    def __init__(self, stream: socket.socket, server: Dispatcher) -> None:
        self._stream = stream
        super().__init__(stream.fileno(), server)

    def close(self) -> None:
        if self._stream.fileno() >= 0:
            self._server.send = lambda payload: None
            loop.unwatch(self.descriptor)
            # A snapshot's reset can hit a new connection, and ends only the guest's half. This tells the host.
            with self._stream, suppress(OSError):
                self._stream.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        if self._host_is_there:
            super()._watch()
        else:
            self.close()


def serve(server: Dispatcher) -> SerialTransport | None:
    """Returns the link if it is a serial port's, which lasts for good."""
    if _VIRTIO_CONSOLE in _attributes("/sys/bus/virtio/devices", "device"):
        return SerialTransport(_open_serial_port(), server)
    _listen_on_vsock(server)
    return None


def _open_serial_port() -> int:
    give_up = time.monotonic() + 30
    while time.monotonic() < give_up:  # Ports, and then their names, arrive some time after the driver loads.
        if port := _attributes("/sys/class/virtio-ports", "name").get(PORT_NAME):
            return os.open(f"/dev/{port}", os.O_RDWR | os.O_NONBLOCK)
        time.sleep(0.01)
    sys.exit(f"envd: there is no virtio-serial port named {PORT_NAME}. The kernel needs virtio-console.")


def _attributes(folder: str, attribute: str) -> dict[str, str]:
    """The devices in a sysfs folder, by their value of one attribute."""
    devices = {}
    for device in os.listdir(folder) if os.path.isdir(folder) else ():
        with suppress(FileNotFoundError), open(f"{folder}/{device}/{attribute}") as value:
            devices[value.read().strip()] = device
    return devices


def _listen_on_vsock(server: Dispatcher) -> None:
    listener = socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.bind((socket.VMADDR_CID_ANY, VSOCK_PORT))
    listener.listen()
    current: VsockTransport | None = None

    def accept() -> None:
        nonlocal current
        try:
            stream, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        stream.setblocking(False)
        if current:
            current.close()
        current = VsockTransport(stream, server)

    loop.watch(listener.fileno(), accept)
