"""One context. Each connection brings a cell as a line of JSON, and gets the cell's events back as lines of JSON.

Cells run in a worker process, so that neither a crash nor a loop in C can take the context with it.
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

_PATIENCE = 10
"""Seconds that an interrupted cell has to end before its worker is killed."""


class _Worker:
    def __init__(self, language: str, private: list[socket.socket]) -> None:
        self.line, theirs = socket.socketpair()
        pipes = {"stdout": os.pipe(), "stderr": os.pipe()}
        self.pid = os.fork()
        if not self.pid:
            try:
                os.setpgid(0, 0)
                for handled in (signal.SIGTERM, signal.SIGHUP):
                    signal.signal(handled, signal.SIG_DFL)
                for each in (self.line, *private):
                    each.close()
                for number, (reading, writing) in enumerate(pipes.values(), 1):
                    os.dup2(writing, number)
                    os.close(reading)
                    os.close(writing)
                cells.serve(theirs, language)
            finally:
                os._exit(1)
        os.setpgid(self.pid, self.pid)
        theirs.close()
        self.status: int | None = None
        self.outputs: dict[Any, tuple[str, codecs.IncrementalDecoder]] = {}
        for name, (reading, writing) in pipes.items():
            os.close(writing)
            os.set_blocking(reading, False)
            self.outputs[reading] = name, codecs.getincrementaldecoder("utf-8")("replace")

    def printed(self) -> bytes:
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
        self.line.close()
        for descriptor in self.outputs:
            os.close(descriptor)


class _Context:
    def __init__(self, listener: socket.socket, language: str) -> None:
        self._listener, self._language = listener, language
        self._worker = _Worker(language, [listener])
        self._restarting = False
        signal.signal(signal.SIGHUP, self._restart)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())

    def serve(self) -> None:
        try:
            while True:
                ready = select.select([self._listener, *self._worker.outputs], [], [])[0]
                self._worker.printed()  # Nobody is listening between cells.
                if self._listener in ready:
                    with self._listener.accept()[0] as host, suppress(OSError):
                        self._attend(host)
        finally:
            self._worker.send_signal(signal.SIGKILL)

    def _restart(self, *_: Any) -> None:
        self._restarting = True
        self._worker.send_signal(signal.SIGKILL)

    def _attend(self, host: socket.socket) -> None:
        _, uid, _ = struct.unpack("iii", host.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if uid != 0:  # Any user can reach an abstract socket, and only envd should.
            return
        with host.makefile("rb") as lines:
            cell = lines.readline()
        if not cell.endswith(b"\n") or select.select([host], [], [], 0)[0]:
            return  # Its sender gave up while it waited its turn.
        if self._restarting or not self._worker.alive():
            self._restarting = False
            self._worker.close()
            self._worker = _Worker(self._language, [self._listener, host])
        if not self._run(self._worker, cell, host):
            self._worker.kill()
            status = self._worker.status or 0
            cause = f"signal {os.WTERMSIG(status)}" if os.WIFSIGNALED(status) else f"status {os.WEXITSTATUS(status)}"
            cause = "was restarted" if self._restarting else f"ended with {cause}"
            value = f"the context {cause}, and its variables are lost"
            host.sendall(cells.encode("error", name="ContextRestarted", value=value, traceback=""))
        host.sendall(cells.encode("end_of_execution"))

    def _run(self, worker: _Worker, cell: bytes, host: socket.socket) -> bool:
        """Tells whether the worker saw it through. The cell is interrupted if the host leaves."""
        worker.line.sendall(cell)
        unfinished, give_up = b"", None
        while give_up is None or time.monotonic() < give_up:
            ready = select.select([worker.line, *worker.outputs, *([] if give_up else [host])], [], [], 1)[0]
            data = worker.line.recv(1 << 18) if worker.line in ready else None
            if data == b"" or (data is None and not worker.alive()):  # Its children may hold the line open.
                with suppress(OSError):
                    host.sendall(worker.printed())
                return False
            events, newline, unfinished = (unfinished + data).rpartition(b"\n") if data else (b"", b"", unfinished)
            events += newline
            with suppress(OSError):
                host.sendall(worker.printed() + events.replace(cells.DONE, b""))
            if events.endswith(cells.DONE):
                return True
            if host in ready:
                give_up = time.monotonic() + _PATIENCE
                worker.send_signal(signal.SIGINT)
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
    context = _Context(listener, language)
    print("ready", flush=True)
    context.serve()
