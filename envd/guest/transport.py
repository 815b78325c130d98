"""The guest's end of the byte stream: a virtio-serial port if the machine has one, or else vsock; in gVisor, pipes."""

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
    def __init__(self, descriptor: int, dispatcher: Dispatcher) -> None:
        self._descriptor = descriptor
        self._dispatcher = dispatcher
        self._deframer = Deframer()
        self._unsent = bytearray()
        self._events = 0
        self._connected = True
        dispatcher.send = self._send
        self._watch()

    def _send(self, payload: bytes) -> None:
        self._unsent += frame(payload)
        _write_some(self._descriptor, self._unsent)
        self._watch()

    def _on_ready(self) -> None:
        _write_some(self._descriptor, self._unsent)
        try:
            data = os.read(self._descriptor, _CHUNK)
        except BlockingIOError:
            self._connected = True
        except OSError:
            self._connected = False
        else:
            self._connected = bool(data)
            for payload in self._deframer.feed(data):
                self._dispatcher.receive(payload)
        self._watch()

    def _watch(self) -> None:
        # With no host, a stream is always "ready". A serial port's host comes back, so wait for a change.
        events = loop.READABLE | (loop.WRITABLE if self._unsent else 0) | (0 if self._connected else loop.ON_CHANGE)
        if events != self._events:
            self._events = events
            loop.watch(self._descriptor, self._on_ready, events)


class VsockTransport(SerialTransport):
    """One connection. When it ends, the host makes another."""

    def __init__(self, stream: socket.socket, dispatcher: Dispatcher) -> None:
        self._stream = stream
        super().__init__(stream.fileno(), dispatcher)

    def close(self) -> None:
        if self._stream.fileno() >= 0:
            self._dispatcher.send = lambda payload: None
            loop.unwatch(self._descriptor)
            # A snapshot's reset can hit a new connection, and ends only the guest's half. This tells the host.
            with self._stream, suppress(OSError):
                self._stream.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        if self._connected:
            super()._watch()
        else:
            self.close()


class PipeTransport:
    """A pipe each way. A restore puts new pipes behind the same descriptors."""

    def __init__(self, incoming: int, outgoing: int, dispatcher: Dispatcher) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._dispatcher = dispatcher
        self._deframer = Deframer()
        self._unsent = bytearray()
        self._connected = True
        dispatcher.send = self._send
        loop.watch(incoming, self._receive)

    def _send(self, payload: bytes) -> None:
        self._unsent += frame(payload)
        self._flush()

    def _flush(self) -> None:
        _write_some(self._outgoing, self._unsent)
        if self._unsent:
            loop.watch(self._outgoing, self._flush, loop.WRITABLE)
        else:
            loop.unwatch(self._outgoing)

    def _receive(self) -> None:
        try:
            data = os.read(self._incoming, _CHUNK)
        except BlockingIOError:
            return
        if self._connected != bool(data):  # A pipe with no writer is always "ready", so wait for a change.
            self._connected = bool(data)
            loop.watch(self._incoming, self._receive, loop.READABLE | (0 if data else loop.ON_CHANGE))
        for payload in self._deframer.feed(data):
            self._dispatcher.receive(payload)


def _write_some(descriptor: int, unsent: bytearray) -> None:
    try:
        while unsent:
            del unsent[: os.write(descriptor, unsent[:_CHUNK])]
    except BlockingIOError:
        pass
    except OSError:
        unsent.clear()  # The host asks again on its next connection.


def serve(dispatcher: Dispatcher) -> None:
    if _VIRTIO_CONSOLE in _attributes("/sys/bus/virtio/devices", "device"):
        SerialTransport(_open_serial_port(), dispatcher)
    else:
        _listen_on_vsock(dispatcher)


def _open_serial_port() -> int:
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:  # Ports, and then their names, arrive some time after the driver loads.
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


def _listen_on_vsock(dispatcher: Dispatcher) -> None:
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
        current = VsockTransport(stream, dispatcher)

    loop.watch(listener.fileno(), accept)
