"""The host's typed client, directly over a real envd."""

import asyncio
import os

import pytest

from envd.protocol import Refused
from treesearch.errors import GuestDied
from treesearch.guest.client import EnvdOperations
from treesearch.guest.files import CHUNK


@pytest.fixture
def guest(envd):
    return EnvdOperations(envd.call)


async def test_a_file_moves_in_chunks_and_any_range_of_it_can_be_read(guest):
    data = os.urandom(CHUNK + 10)
    assert (await guest.files.write("/tmp/typed/whole", data)).size == len(data)
    assert [chunk async for chunk in guest.files.read("/tmp/typed/whole")] == [data[:CHUNK], data[CHUNK:]]
    assert [chunk async for chunk in guest.files.read("/tmp/typed/whole", start=5, end=9)] == [data[5:9]]
    assert await guest.files.read_all("/tmp/typed/whole", limit=len(data)) == data
    assert await guest.files.read_all("/tmp/typed/whole", limit=len(data) - 1) is None


async def test_a_write_whose_source_fails_leaves_the_old_file_and_nothing_else(guest):
    async def failing():
        yield bytes(CHUNK + 1)
        raise ConnectionError

    await guest.files.write("/tmp/abandoned/file", b"old")
    with pytest.raises(ConnectionError):
        await guest.files.write("/tmp/abandoned/file", failing())
    assert [(each.name, each.size) for each in await guest.files.list_folder("/tmp/abandoned")] == [("file", 3)]


@pytest.mark.parametrize("fault", ["close", "suspend"])
async def test_a_cancelled_write_stays_cancelled_though_envd_is_gone_or_silent(guest, envd, fault, monkeypatch):
    monkeypatch.setattr("treesearch.guest.files._ABANDON_SECONDS", 0.1)

    async def cancelled():
        yield bytes(CHUNK + 1)
        getattr(envd, fault)()
        raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await guest.files.write("/tmp/cancelled/file", cancelled())


async def test_output_resumes_at_an_offset(guest):
    process = await guest.processes.start(["sh", "-c", "printf one; cat; exit 3"], stdin=True)
    async with process.follow() as outputs:
        first = await anext(outputs)
    await process.send(b"two")
    await process.close_stdin()
    async with guest.processes.get(process.pid).follow(first.offset) as outputs:
        rest = [output async for output in outputs]
    assert (first.data, b"".join(output.data for output in rest), rest[-1].exit_code) == (b"one", b"two", 3)


async def test_inside_the_worker_a_refusal_keeps_its_errno(guest):
    with pytest.raises(Refused) as refused:
        await guest.files.stat("/etc/passwd/below")
    assert refused.value.code == "ENOTDIR"


async def test_a_reply_of_another_shape_is_refused(envd):
    confused = EnvdOperations(lambda operation, deadline, **arguments: envd.call("health"))
    for asking in (confused.files.stat("/"), confused.processes.run(["true"]), confused.scanner.resolve([b"/"])):
        with pytest.raises(GuestDied, match="reply is malformed"):
            await asking
