"""The host's way to call envd. A call runs exactly once, however often the connection is lost on the way."""

import asyncio
import itertools
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

from envd.connection import Connection, Stream
from envd.features import refusal
from envd.protocol import NOTICE, OK_ACK_NOW, REFUSED, VERSION, Disconnected, pack

log = logging.getLogger(__name__)

_PING_AFTER = 0.5
"""Seconds of silence on a new connection. The first release's envd does not say when a reset has hit one."""
_LONGEST_PAUSE = 0.1
"""Between connections that the other end closes, as it does until the guest has booted."""
_PROMPT_RETRIES = 3
"""A restored guest turns down a connection or two, and is then ready at once."""
_STALE_HELLO = 0.5
"""A hello that took longer than this to answer has left the guest's clock too far behind."""
_LATE, _CATCH_UP = 1.0, 5.0
"""A timer that is so late was held up with the event loop. The reply may be waiting, and gets that long to be read."""


class _PendingCall:
    """An unanswered request, with a deadline that can be stopped."""

    def __init__(self, operation: str, request: bytes, deadline: float | None) -> None:
        self._loop = asyncio.get_running_loop()
        self.operation = operation
        self._deadline = self._remaining = deadline
        self._timer: asyncio.TimerHandle | None = None
        self.request = request
        self.reply: asyncio.Future[Any] = self._loop.create_future()

    def start_clock(self) -> None:
        if self._remaining is not None:
            self._timer = self._loop.call_later(self._remaining, self._expire)

    def stop_clock(self) -> None:
        if self._timer:
            self._remaining = self._timer.when() - self._loop.time()
            self._timer.cancel()
            self._timer = None

    def fail(self, error: Exception) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)

    def _expire(self) -> None:
        if self._timer and self._loop.time() - self._timer.when() > _LATE:
            self._timer = self._loop.call_later(_CATCH_UP, self._expire)
        else:
            self.fail(Disconnected(f"envd did not answer {self.operation} within {self._deadline:g} s"))


class EnvdClient:
    """Talks to the envd of one VM. A VM restored from that one's snapshot needs a new client."""

    def __init__(self, connect: Callable[[], Awaitable[Stream]], explain: Callable[[str], str] = str) -> None:
        """`explain` adds what else is known to the news that envd is silent."""
        self._connect, self._explain = connect, explain
        self._epoch = os.urandom(16)
        self._numbers = itertools.count(NOTICE + 1)
        self._calls: dict[int, _PendingCall] = {}
        self._acks: list[int] = []
        self._connection: Connection | None = None
        self._connector: asyncio.Task[None] | None = None
        self._failure: str | None = None
        self._closed = False
        self._earlier_seconds, self._greeted_at = 0.0, math.inf

    def clock(self) -> float:
        """Seconds that pass only while the guest can be called: not before it has answered, nor while it is stopped."""
        return self._earlier_seconds + max(time.monotonic() - self._greeted_at, 0)

    def handshake(self, timeout: float = 60) -> None:
        """Start connecting, after a boot, restore or resume. Calls fail if envd is silent for `timeout` seconds."""
        if self._closed:
            return
        self.suspend()
        self._failure = None
        self._connector = asyncio.create_task(self._stay_connected(timeout))
        for call in self._calls.values():
            call.start_clock()

    def suspend(self) -> None:
        """Drop the connection before a capture. Calls wait, with their deadlines stopped, for the next handshake."""
        self._earlier_seconds, self._greeted_at = self.clock(), math.inf
        if self._connector:
            self._connector.cancel()
            self._connector = None
        if self._connection:
            self._connection.close()
            self._connection = None
        for call in self._calls.values():
            call.stop_clock()

    async def call(self, op: str, deadline: float | None = 60, /, **args: Any) -> Any:
        """Raises `Refused` or `Disconnected`. Cancelling ends the wait, but does not undo what envd has begun."""
        if self._failure:
            raise Disconnected(self._failure)
        number = next(self._numbers)
        call = self._calls[number] = _PendingCall(op, self._request(number, op, args), deadline)
        if self._connector:
            call.start_clock()
        if self._connection:
            self._connection.send(call.request)
        try:
            return await call.reply
        finally:
            call.stop_clock()
            if self._calls.pop(number, None):
                self._notify("cancel", number=number)

    def close(self) -> None:
        self._closed = True
        self._fail("the connection to envd was closed")

    def _request(self, number: int, op: str, args: dict[str, Any]) -> bytes:
        request = pack([number, op, args, self._acks])
        self._acks.clear()
        return request

    def _notify(self, op: str, **args: Any) -> None:
        if self._connection:
            self._connection.send(self._request(NOTICE, op, args))

    def _on_reply(self, number: int, status: int, value: Any) -> None:
        call = self._calls.get(number)
        if call is None or call.reply.done():
            return
        del self._calls[number]
        self._acks.append(number)
        if status == REFUSED:
            call.fail(refusal(call.operation, *value))
        else:
            call.reply.set_result(value)
        if status == OK_ACK_NOW:
            self._notify("ack")

    def _fail(self, reason: str) -> None:
        self.suspend()
        self._failure = reason
        for call in self._calls.values():
            call.fail(Disconnected(reason))

    async def _stay_connected(self, timeout: float) -> None:
        try:
            while True:
                async with asyncio.timeout(timeout):
                    connection = await self._greet()
                self._greeted_at = min(self._greeted_at, time.monotonic())
                await asyncio.wait([connection.ended])
                if violation := connection.ended.result():
                    raise Disconnected(violation)
                await asyncio.sleep(_LONGEST_PAUSE / 10)
        except TimeoutError:
            reason = self._explain(f"envd did not answer within {timeout:g} s")
        except Exception as error:  # Whatever `connect` raises, the machine is gone.
            reason = str(error) or repr(error)
        if self._connector is asyncio.current_task():
            self._fail(reason)

    async def _greet(self) -> Connection:
        """Try connections until the guest speaks on one."""
        for attempt in itertools.count(1):
            connection = self._open(await self._connect())
            sent_at, pinged = time.monotonic(), False
            outcomes: list[asyncio.Future[Any]] = [connection.greeted, connection.ended]
            while not (await asyncio.wait(outcomes, timeout=_PING_AFTER, return_when=asyncio.FIRST_COMPLETED))[0]:
                connection.send(b"")  # A slow guest skips an empty frame. On a dead connection it gets a reset.
                pinged = True
            if connection.greeted.done() or connection.ended.result():
                break
            if pinged or attempt > _PROMPT_RETRIES:
                log.debug("Connection %d to envd ended unanswered, and cost a wait", attempt)
            await asyncio.sleep(min(max(0, attempt - _PROMPT_RETRIES) / 200, _LONGEST_PAUSE))
        if time.monotonic() - sent_at > _STALE_HELLO:
            self._notify("set_clock", time=time.time())
        return connection

    def _open(self, stream: Stream) -> Connection:
        """Send hello and, without waiting for its answer, every unanswered request."""
        if self._connection:
            self._connection.close()
        connection = self._connection = Connection(stream, self._on_reply)
        self._notify(
            "hello",
            version=VERSION,
            epoch=self._epoch,
            nonce=connection.nonce,
            time=time.time(),
            seed=os.urandom(32),
            waiting=list(self._calls),
        )
        for call in self._calls.values():
            connection.send(call.request)
        return connection
