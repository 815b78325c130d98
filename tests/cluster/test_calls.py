"""Calls to a host share Ray's, and nothing else. Both ends are real, and what lies between them stands in for Ray."""

import asyncio
from types import SimpleNamespace

import pytest

from tests.repository.small import BLANK
from treesearch import HostLost, NotFound
from treesearch.cluster import attachment
from treesearch.cluster.attachment import Attachment
from treesearch.cluster.calls import SHARED_BYTES, Calls
from treesearch.models.records import Size, Timings
from treesearch.worker import Capture


class Host:
    def __init__(self):
        self.calls, self.messages = Calls(self), []
        self.began, self.released, self.blobs = asyncio.Event(), asyncio.Queue(), self
        self.serve = SimpleNamespace(remote=self._serve)

    def _serve(self, _, requests, awaited):
        self.messages.append(len(requests))
        return self.calls.exchange(requests, awaited)

    async def cancel(self, number):
        return self.calls.cancel(number)

    async def echo(self, value):
        if isinstance(value, Exception):
            raise value
        return value

    async def hang(self):
        self.began.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:  # As if it had just finished.
            return Capture(BLANK, "pin", [], Size(), Timings())

    async def release(self, *arguments):
        self.released.put_nowait(arguments)


@pytest.fixture
async def host(monkeypatch):
    monkeypatch.setattr(attachment.ray, "cancel", lambda _: None)
    host = Host()
    host.attachment = Attachment(host, "id", "a")
    host.call = host.attachment.call
    yield host
    host.attachment.end("the test is over")
    await host.calls.close()


async def test_calls_travel_together_but_wait_and_fail_alone(host):
    slow = asyncio.create_task(host.call("hang"))
    values = 1, NotFound("that one"), KeyError("a bug"), 2
    one, missing, bug, two = await asyncio.gather(*(host.call("echo", each) for each in values), return_exceptions=True)
    assert (one, type(missing), type(bug), two) == (1, NotFound, RuntimeError, 2) and "KeyError: 'a bug'" in str(bug)
    assert host.messages == [5, 0] and not slow.done()

    host.attachment.end("it was cut off")
    for call in (slow, host.call("echo", 3)):
        with pytest.raises(HostLost, match="it was cut off"):
            await call


async def test_a_large_call_travels_alone(host):
    values = [1, 2, bytes(SHARED_BYTES), 3]
    assert await asyncio.gather(*(host.call("echo", each) for each in values)) == values
    assert host.messages == [2, 1, 1]


async def test_a_cancellation_reaches_the_host_and_a_capture_that_it_came_too_late_for_is_abandoned(host):
    call = asyncio.create_task(host.call("hang"))
    await host.began.wait()
    call.cancel()
    assert await host.released.get() == ("pin", True)
    assert call.cancelled()
