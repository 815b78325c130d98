"""One context. Each connection brings a cell as a line of JSON, and gets the cell's events back as lines of JSON.

Cells run in a child process, so that neither a crash nor a loop in C can take the context with it.
"""

from __future__ import annotations

import codecs
import os
import select
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from typing import Any

from . import cells

_INTERRUPT_GRACE = 10
"""Seconds that an interrupted cell has to end before its process is killed."""


class _CellProcess:
    def __init__(self, language: str, to_close: list[socket.socket]) -> None:
        self.channel, childs_end = socket.socketpair()
        pipes = {"stdout": os.pipe(), "stderr": os.pipe()}
        self.pid = os.fork()
        if not self.pid:
            try:
                os.setpgid(0, 0)
                for handled in (signal.SIGTERM, signal.SIGHUP):
                    signal.signal(handled, signal.SIG_DFL)
                for each in (self.channel, *to_close):
                    each.close()
                for number, (reading, writing) in enumerate(pipes.values(), 1):
                    os.dup2(writing, number)
                    os.close(reading)
                    os.close(writing)
                cells.serve(childs_end, language)
            finally:
                os._exit(1)
        os.setpgid(self.pid, self.pid)
        childs_end.close()
        self.status: int | None = None
        self.outputs: dict[Any, tuple[str, codecs.IncrementalDecoder]] = {}
        for name, (reading, writing) in pipes.items():
            os.close(writing)
            os.set_blocking(reading, False)
            self.outputs[reading] = name, codecs.getincrementaldecoder("utf-8")("replace")

    def output_events(self) -> bytes:
        events = b""
        for descriptor, (name, decoder) in list(self.outputs.items()):
            with suppress(BlockingIOError):
                if not (data := os.read(descriptor, 1 << 20)):
                    os.close(descriptor)
                    del self.outputs[descriptor]
                if text := decoder.decode(data, not data):
                    events += cells.encode(name, text=text, timestamp=time.time_ns())
        return events

    def alive(self) -> bool:
        if self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = ended[1]
        return self.status is None

    def send_signal(self, number: int) -> None:
        with suppress(OSError):
            os.killpg(self.pid, number)

    def kill(self) -> None:
        if self.status is None:
            self.send_signal(signal.SIGKILL)
            self.status = os.waitpid(self.pid, 0)[1]

    def close(self) -> None:
        self.kill()
        self.channel.close()
        for descriptor in self.outputs:
            os.close(descriptor)


class _Supervisor:
    def __init__(self, listener: socket.socket, language: str) -> None:
        self._listener, self._language = listener, language
        self._child = _CellProcess(language, [listener])
        self._restarting = False
        signal.signal(signal.SIGHUP, self._restart)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())

    def serve(self) -> None:
        try:
            while True:
                ready = select.select([self._listener, *self._child.outputs], [], [])[0]
                self._child.output_events()  # Nobody is listening between cells.
                if self._listener in ready:
                    with self._listener.accept()[0] as host, suppress(OSError):
                        self._serve_cell(host)
        finally:
            self._child.send_signal(signal.SIGKILL)

    def _restart(self, *_: Any) -> None:
        self._restarting = True
        self._child.send_signal(signal.SIGKILL)

    def _serve_cell(self, host: socket.socket) -> None:
        _, uid, _ = struct.unpack("iii", host.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid != 0:  # Any user can reach an abstract socket, and only envd should.
            return
        with host.makefile("rb") as lines:
            cell = lines.readline()
        if not cell.endswith(b"\n") or select.select([host], [], [], 0)[0]:
            return  # Its sender gave up while it waited its turn.
        if self._restarting or not self._child.alive():
            self._restarting = False
            self._child.close()
            self._child = _CellProcess(self._language, [self._listener, host])
        if not self._run(self._child, cell, host):
            self._child.kill()
            status = self._child.status or 0
            cause = f"signal {os.WTERMSIG(status)}" if os.WIFSIGNALED(status) else f"status {os.WEXITSTATUS(status)}"
            cause = "was restarted" if self._restarting else f"ended with {cause}"
            value = f"the context {cause}, and its variables are lost"
            host.sendall(cells.encode("error", name="ContextRestarted", value=value, traceback=""))
        host.sendall(cells.encode("end_of_execution"))

    def _run(self, child: _CellProcess, cell: bytes, host: socket.socket) -> bool:
        """Returns whether the cell ran to its end. The cell is interrupted if the host leaves."""
        child.channel.sendall(cell)
        unfinished, kill_at = b"", None
        while kill_at is None or time.monotonic() < kill_at:
            ready = select.select([child.channel, *child.outputs, *([] if kill_at else [host])], [], [], 1)[0]
            data = child.channel.recv(1 << 18) if child.channel in ready else None
            if data == b"" or (data is None and not child.alive()):  # Its children may hold the channel open.
                with suppress(OSError):
                    host.sendall(child.output_events())
                return False
            events, newline, unfinished = (unfinished + data).rpartition(b"\n") if data else (b"", b"", unfinished)
            events += newline
            with suppress(OSError):
                host.sendall(child.output_events() + events.replace(cells.DONE, b""))
            if events.endswith(cells.DONE):
                return True
            if host in ready:
                kill_at = time.monotonic() + _INTERRUPT_GRACE
                child.send_signal(signal.SIGINT)
        return False


def main() -> None:
    address, language = sys.argv[1:]
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0{address}")
    except OSError:  # Two first cells came at once, and the other's kernel serves both.
        print("ready", flush=True)
        return
    listener.listen(1024)
    supervisor = _Supervisor(listener, language)
    print("ready", flush=True)
    supervisor.serve()
