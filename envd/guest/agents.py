"""An agent: a program that calls its model at a port on loopback. The host reads each call, and answers it.

envd knows nothing of HTTP and buffers no call. Those that the host has not asked for wait in the kernel.
"""

import socket
import time
from contextlib import suppress

from envd.guest import commands, loop
from envd.guest.children import CannotExecute
from envd.guest.commands import HeadAndTail
from envd.guest.operations import Fields, Waiting, operation
from envd.guest.tunnels import Tunnel
from envd.protocol import Refused

_MAX_CONNECTIONS = 256
_CHUNK = 1 << 16


class _RelayServer:
    def __init__(self) -> None:
        self.listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.listener.bind(("127.0.0.1", 0))
        self.listener.listen(1024)
        self.changed = loop.Waiter()
        self.connections: dict[str, Tunnel] = {}
        self.reset: set[str] = set()
        """Those that the agent closed, in this step, without reading their answers."""
        self._unread: list[Tunnel] = []
        loop.watch(self.listener.fileno(), self.changed.fire, loop.READABLE | loop.ON_CHANGE)

    def next_call(self) -> str | None:
        """The oldest connection that has something to say. A client may open one long before it does."""
        with suppress(OSError):
            while len(self.connections) < _MAX_CONNECTIONS:
                tunnel = Tunnel.of(self.listener.accept()[0], self.changed)
                self.connections[tunnel.name] = tunnel
                self._unread.append(tunnel)
        for tunnel in self._unread:
            if _peek(tunnel) is not None:
                self._unread.remove(tunnel)
                return tunnel.name
        return None

    def end(self, tunnel: Tunnel) -> None:
        """Closing it with part of a call unread would destroy the answer, so the agent closes it first."""

        def discard() -> None:
            try:
                if tunnel.socket.recv(_CHUNK):
                    return
            except BlockingIOError:
                return
            except OSError:
                self.reset.add(tunnel.name)
            self.connections.pop(tunnel.name).close()

        with suppress(OSError):
            tunnel.socket.shutdown(socket.SHUT_WR)
        loop.watch(tunnel.socket.fileno(), discard)

    def end_half_read(self) -> None:
        """Nobody will answer those calls, so their clients had better try again."""
        for tunnel in set(self.connections.values()).difference(self._unread):
            self.end(tunnel)

    def close(self) -> None:
        loop.unwatch(self.listener.fileno())
        self.listener.close()
        self._unread.clear()
        while self.connections:
            self.connections.popitem()[1].close()
        self.changed.fire()


class _RunningAgent:
    def __init__(self, relay: _RelayServer, limit: int, command: Fields) -> None:
        self.relay, self._limit = relay, limit
        self.note: bytes | None = None
        """What the host needs in order to answer the call that is held, while one is."""
        self.started, self._streams = time.monotonic(), [HeadAndTail(limit), HeadAndTail(limit)]
        sinks = (lambda data: self._streams[0].add(data)), (lambda data: self._streams[1].add(data))
        self.child, self._pipes = commands.spawn(*sinks, **command)
        self.child.exited.waiters.append(self._on_exit)

    def collect(self) -> Fields:
        """All that it wrote since the last step."""
        for pipe in self._pipes:
            pipe.drain()
        (stdout, stderr), self._streams = self._streams, [HeadAndTail(self._limit), HeadAndTail(self._limit)]
        return commands.observation(stdout, stderr, self.child.exit_code or 0, self.child.timed_out, self.started)

    def _on_exit(self) -> None:
        global _relay
        for pipe in self._pipes:
            pipe.finish()
        _relay = None
        self.relay.close()


_relay: _RelayServer | None = None
_agent: _RunningAgent | None = None


@operation("open_relay")
def open_relay() -> int:
    """The port for the next agent."""
    port: int = _free_relay().listener.getsockname()[1]
    return port


@operation("start_agent")
def start_agent(limit: int, **command: object) -> Fields | None:
    """It takes what `run` takes, and answers only if the program cannot start."""
    global _agent
    started = time.monotonic()
    try:
        _agent = _RunningAgent(_free_relay(), limit, command)
    except CannotExecute as error:
        return commands.failed_start(error, limit, started)
    return None


@operation("next_call")
def next_call() -> Waiting[str | None]:
    """A tunnel on which a call has begun, or None once the agent has exited."""
    agent = _current()
    while agent.child.exit_code is None:
        if name := agent.relay.next_call():
            return name
        yield agent.relay.changed
    return None


@operation("call_state")
def call_state(name: str) -> str:
    relay = _current().relay
    if name in relay.reset:
        return "reset"
    return "open" if name in relay.connections and _peek(relay.connections[name]) != b"" else "closed"


@operation("end_call")
def end_call(name: str) -> None:
    if tunnel := (relay := _current().relay).connections.get(name):
        relay.end(tunnel)


@operation("end_step")
def end_step(note: bytes | None) -> Fields:
    """With a note, a call is held and the agent's time stops counting, unless it has just exited."""
    agent = _current()
    agent.note = note if agent.child.exit_code is None else None
    agent.child.set_timeout(None)
    return agent.collect() | {"holding": agent.note is not None}


@operation("held_call")
def held_call() -> bytes | None:
    return _agent.note if _agent else None


@operation("begin_step")
def begin_step(note: bytes | None, timeout: float) -> None:
    """With no note, it takes up a step that a snapshot cut short."""
    if not (agent := _agent):
        raise Refused("EINVAL", "no agent has been started here")
    if agent.note != note or agent.relay.changed.waiters:
        held = "the agent waits for a reply, which cannot be null"
        raise Refused("EBUSY", held if agent.note and not note else "another step of the agent is under way")
    if not note:
        agent.relay.end_half_read()
    agent.note, agent.started = None, time.monotonic()
    agent.relay.reset.clear()
    agent.child.set_timeout(timeout)


def _free_relay() -> _RelayServer:
    global _relay
    if _agent and _agent.child.exit_code is None:
        raise Refused("EBUSY", "an agent is running here already; reply to it, end it, or start from an earlier node")
    _relay = _relay or _RelayServer()
    return _relay


def _current() -> _RunningAgent:
    if not _agent:
        raise Refused("ESRCH", "no agent has been started")
    return _agent


def _peek(tunnel: Tunnel) -> bytes | None:
    """Its next byte, no bytes if the agent has closed it, or None if it is silent."""
    try:
        return tunnel.socket.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return None
    except OSError:
        return b""
