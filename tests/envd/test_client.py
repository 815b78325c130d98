"""The client against a guest that misbehaves, played by the test on the far end of socket pairs."""

import asyncio
import socket

import msgpack
import pytest

from envd.client import EnvdClient
from envd.protocol import MAX_MESSAGE, NOTICE, OK, REFUSED, VERSION, Deframer, Disconnected, Refused, frame, pack


class FarEnd:
    def __init__(self, stream):
        self.stream, self.deframer, self.payloads = stream, Deframer(), []
        stream.setblocking(False)

    async def receive(self):
        while not self.payloads:
            data = await asyncio.get_running_loop().sock_recv(self.stream, 1 << 16)
            assert data
            self.payloads += self.deframer.feed(data)
        return msgpack.unpackb(self.payloads.pop(0))

    def send(self, *message):
        self.stream.sendall(frame(pack(message)))

    async def greet(self, version=VERSION):
        _, op, hello, _ = await self.receive()
        assert op == "hello"
        self.send(NOTICE, OK, {"version": version, "nonce": hello["nonce"]})
        return hello


class Wire:
    def __init__(self):
        self.ends, self.opened, self.gone = asyncio.Queue(), [], False
        self.client = EnvdClient(self.connect)

    async def connect(self):
        if self.gone:
            raise RuntimeError("the machine is gone")
        ours, theirs = socket.socketpair()
        self.opened.append(theirs)
        self.ends.put_nowait(FarEnd(theirs))
        return ours

    async def pending_call(self, deadline=60, version=VERSION):
        call = asyncio.create_task(self.client.call("work", deadline))
        self.client.handshake()
        end = await self.ends.get()
        await end.greet(version)
        return call, end, (await end.receive())[0]


@pytest.fixture
async def wire(monkeypatch):
    monkeypatch.setattr("envd.client._STALE_HELLO", 30)
    wire = Wire()
    yield wire
    wire.client.close()
    for stream in wire.opened:
        stream.close()


async def test_requests_follow_hello_at_once_and_stale_replies_are_ignored(wire):
    wire.client.handshake()
    call = asyncio.create_task(wire.client.call("work", x=1))
    end = await wire.ends.get()
    hello, (number, op, args, _) = (await end.receive())[2], await end.receive()
    assert (op, args) == ("work", {"x": 1})
    end.stream.sendall(b"half a fra")
    end.send(NOTICE, OK, {"version": VERSION, "nonce": b"an earlier one"})
    end.send(number, OK, "stale")
    end.send(NOTICE, OK, {"version": VERSION, "nonce": hello["nonce"]})
    end.send(number, OK, "fresh")
    assert await call == "fresh"


async def test_a_dropped_connection_repeats_only_what_is_unanswered(wire):
    first, end, answered = await wire.pending_call()
    end.send(answered, REFUSED, ["ENOENT", "no such thing"])
    with pytest.raises(Refused, match="no such thing") as refused:
        await first
    assert refused.value.code == "ENOENT"
    second = asyncio.create_task(wire.client.call("more"))
    request = await end.receive()
    assert request[3] == [answered]
    end.stream.close()
    end = await wire.ends.get()
    assert (await end.greet())["waiting"] == [request[0]]
    assert await end.receive() == request
    end.send(request[0], OK, 2)
    assert await second == 2


async def test_a_silent_guest_is_given_up_when_patience_ends(wire):
    wire.client.handshake(timeout=0.3)
    with pytest.raises(Disconnected, match=r"did not answer within 0\.3 s"):
        await wire.client.call("work")


async def test_a_silent_connection_is_pinged_and_replaced_only_if_that_ends_it(wire, monkeypatch):
    monkeypatch.setattr("envd.client._PING_AFTER", 0.001)
    wire.client.handshake()
    call = asyncio.create_task(wire.client.call("work"))
    dead, sent = await wire.ends.get(), b""
    while not sent.endswith(frame(b"") * 3):
        sent += await asyncio.get_running_loop().sock_recv(dead.stream, 1 << 16)
    assert len(Deframer().feed(sent)) == 2 and wire.ends.empty()  # The hello and the request, once each.
    dead.stream.close()
    end = await wire.ends.get()
    await end.greet()
    end.send((await end.receive())[0], OK, "done")
    assert await call == "done"


@pytest.mark.parametrize(
    "garbage",
    [
        frame(b"\xdd\xff\xff\xff\xff"),
        frame(pack("words")),
        frame(pack([[], OK, None])),
        frame(pack([1, REFUSED, 5])),
        frame(pack([1, OK, [[None] * 100_000] * 30])),
        frame(b"\x91" * 5000),
        frame(b"\x81\x90\x00"),
        bytes(2 * MAX_MESSAGE + 1),
    ],
    ids=["length", "shape", "id", "refusal", "bomb", "depth", "key", "endless"],
)
async def test_garbage_disconnects(wire, garbage):
    call, end, _ = await wire.pending_call()
    await asyncio.get_running_loop().sock_sendall(end.stream, garbage)
    with pytest.raises(Disconnected, match="the guest sent"):
        await call


async def test_another_version_disconnects(wire):
    call, _, _ = await wire.pending_call(version=VERSION + 1)
    with pytest.raises(Disconnected, match="speaks protocol"):
        await call


async def test_a_dead_machine_fails_present_and_later_calls(wire):
    call, end, _ = await wire.pending_call(deadline=None)
    wire.gone = True
    end.stream.close()
    for failing in (call, wire.client.call("later")):
        with pytest.raises(Disconnected, match="the machine is gone"):
            await failing


async def test_deadlines_stand_still_while_suspended(wire):
    call, _, number = await wire.pending_call(deadline=0.3)
    wire.client.suspend()
    assert not (await asyncio.wait([call], timeout=0.4))[0]
    wire.client.handshake()
    end = await wire.ends.get()
    await end.greet()
    assert (await end.receive())[0] == number
    with pytest.raises(Disconnected, match="did not answer work"):
        await call


async def test_cancelling_tells_envd(wire):
    call, end, number = await wire.pending_call()
    call.cancel()
    assert (await end.receive())[:3] == [NOTICE, "cancel", {"number": number}]


async def test_an_oversized_request_is_never_sent(wire):
    with pytest.raises(Refused, match="over the limit"):
        await wire.client.call("work", data=bytes(MAX_MESSAGE))
