"""An ordinary user's links: a process that has privileges in a user namespace, which no threaded one can enter."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

from vmm.machine import MachineError
from vmm.network import rules
from vmm.network.links import Descriptors, DirectLinks, make_router
from vmm.network.policy import Policy

_BROKEN = OSError, EOFError, RuntimeError  # The last is a descriptor that this process had no room for.
TIMEOUT = 20.0
"""Seconds after which a helper that has not answered counts as dead."""


class HelperLinks:
    """The server holds all the namespaces, so a helper that has died is simply replaced."""

    def __init__(self, enter: list[str]) -> None:
        """`enter` runs a command in the router's namespaces."""
        self._enter = enter
        self._lock = threading.Lock()
        self._start()

    def make_router(self) -> None:
        self._call("make_router")

    def add(self, policy: Policy | None, learned: Iterable[str], veth: bool) -> tuple[rules.VethPair, Descriptors]:
        link, descriptors = self._call("add", policy, learned, veth)
        return link, Descriptors(*descriptors)

    def load(self, namespace: int, script: str) -> None:
        self._call("load", script, namespace=namespace)

    def forget(self, namespace: int) -> None:
        self._call("forget", namespace=namespace)

    def close(self) -> None:
        self._control.close()
        self._process.send_signal(signal.SIGCONT)
        self._process.wait()

    def _start(self) -> None:
        self._control, theirs = Pipe()
        with theirs:
            # -P keeps the caller's folder off sys.path. It ends when its input does, however the server ends.
            command = [*self._enter, sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)

    def _call(self, *request: object, namespace: int | None = None) -> tuple[Any, list[int]]:
        with self._lock:
            with suppress(*_BROKEN):
                return self._exchange(request, namespace)
            self.close()
            try:
                self._start()
                return self._exchange(request, namespace)
            except _BROKEN as error:
                self.close()
                if status := self._process.returncode:
                    raise MachineError(f"the network's helper ended with status {status}") from error
                raise MachineError(f"the network's helper failed ({error}); `ulimit -Hn` may be too low") from error

    def _exchange(self, request: tuple[object, ...], namespace: int | None) -> tuple[Any, list[int]]:
        self._control.send((request, namespace is not None))
        if namespace is not None:
            send_handle(self._control, namespace, self._process.pid)
        if not self._control.poll(TIMEOUT):
            self._process.kill()
            raise TimeoutError
        result, count = self._control.recv()
        if isinstance(result, MachineError):
            raise result
        descriptors = []
        with ExitStack() as on_failure:
            for _ in range(count):
                on_failure.callback(os.close, each := recv_handle(self._control))
                os.set_inheritable(each, False)
                descriptors.append(each)
            on_failure.pop_all()
        return result, descriptors


def _serve(server: Connection) -> None:
    links = DirectLinks()
    operations: dict[str, Any] = {each.__name__: each for each in (make_router, links.add, links.load, links.forget)}
    while True:
        (name, *arguments), with_namespace = server.recv()
        given = [recv_handle(server)] if with_namespace else []
        try:
            result, made = operations[name](*given, *arguments) or (None, ())
        except MachineError as error:
            result, made = error, ()
        server.send((result, len(made)))
        for each in made:
            send_handle(server, each, os.getppid())
        for each in (*given, *made):
            os.close(each)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(0))
