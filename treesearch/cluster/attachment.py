"""Calling a host's actor, for as long as the two hear from each other."""

import asyncio
import itertools
import pickle
from contextlib import suppress
from typing import Any

import ray

from storage.concurrency import BackgroundTasks
from treesearch.cluster.calls import SHARED_BYTES
from treesearch.errors import HostLost, TreesearchError
from treesearch.worker import Capture

_DIED = "its Worker has died"
_HEARTBEATS = 6
"""In the time that a host may be silent."""
_OVERTAKEN_SECONDS = 0.1
"""Before a cancellation is sent again, since Ray may deliver it ahead of its call."""


class Attachment:
    """The connection to one actor, from `attach` until either side gives the other up."""

    def __init__(self, actor: Any, id: str, host: str) -> None:
        self._actor, self._id, self._host = actor, id, host
        self.gone, self.problem = asyncio.Event(), ""
        self.is_failing = False
        """What the last heartbeat said of the host's `VmManager.is_failing`."""
        self._numbers, self._background = itertools.count(), BackgroundTasks()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        """By the number of each call under way. It gets the pickled result, or None if the host is gone."""
        self._outbox: dict[int, bytes] = {}
        """The calls that will leave together, at the next turn of the event loop."""
        self._outbox_bytes = 0

    def end(self, problem: str) -> None:
        """Every call under way fails now. Across a partition Ray would wait for many minutes."""
        if not self.gone.is_set():
            self.gone.set()
            self.problem = problem
            self._background.cancel()
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_result(None)

    async def send_heartbeats(self, live_call: "ray.ObjectRef[None]", timeout: float) -> None:
        """Until it ends. The host's own timeout begins earlier, so its VMs have ended by then."""
        died = asyncio.ensure_future(live_call)
        try:
            while not died.done():
                self.is_failing = await asyncio.wait_for(self.call("heartbeat"), timeout)
                await asyncio.wait([died], timeout=timeout / _HEARTBEATS)
        except TimeoutError:
            self.end(f"it has not answered for {timeout:g} s")
        except HostLost:
            pass
        finally:
            self.end(_DIED)
            died.cancel()
            await asyncio.gather(died, return_exceptions=True)

    async def call(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        self.require_alive()
        request, number = pickle.dumps((method, arguments, options)), next(self._numbers)
        self._replies[number] = reply = asyncio.get_running_loop().create_future()
        if not self._outbox or self._outbox_bytes + len(request) > SHARED_BYTES:
            self._outbox, self._outbox_bytes = {}, 0
            self._background.start(self._exchange(self._outbox))
        self._outbox[number] = request
        self._outbox_bytes += len(request)
        try:
            pickled = await reply
        except asyncio.CancelledError:
            self._background.start(self._abandon(number, reply))
            raise
        if pickled is None:
            self.require_alive()
        if isinstance(result := pickle.loads(pickled), Exception):
            raise result
        return result

    def require_alive(self) -> None:
        if self.gone.is_set():
            raise HostLost(f"host {self._host} has gone down: {self.problem}")

    async def _exchange(self, requests: dict[int, bytes]) -> None:
        """Send the calls that have gathered, and ask for their results until all have come."""
        if requests is self._outbox:
            self._outbox = {}
        awaited = list(requests)
        try:
            while awaited:
                results = await outcome(self._actor.serve.remote(self._id, requests, awaited))
                requests, awaited = {}, [number for number in awaited if number not in results]
                for number, pickled in results.items():
                    if (reply := self._replies.pop(number)).cancelled():
                        self._background.start(self._release(pickled))
                    else:
                        reply.set_result(pickled)
        except HostLost:
            self.end("it has not heard from this API server for too long")
        except ray.exceptions.RayError:
            self.end(_DIED)
        except Exception as error:
            self.end(f"a call to its Worker failed: {error}")

    async def _abandon(self, number: int, reply: "asyncio.Future[Any]") -> None:
        if not reply.cancelled():
            return await self._release(reply.result())
        with suppress(HostLost):
            while number in self._replies and not await self.call("cancel", number):
                await asyncio.sleep(_OVERTAKEN_SECONDS)

    async def _release(self, pickled: bytes | None) -> None:
        """A cancellation came too late."""
        with suppress(HostLost):
            if pickled and isinstance(result := pickle.loads(pickled), Capture):
                await self.call("blobs.release", result.pin, True)


async def outcome(reply: "ray.ObjectRef[Any]") -> Any:
    """What a remote call returned or raised, as if it had been local. A `RayError` says that it never ended."""
    try:
        return await reply
    except asyncio.CancelledError:
        ray.cancel(reply)
        raise
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, TreesearchError | ray.exceptions.TaskCancelledError):
            raise error.cause from None
        raise RuntimeError(str(error)) from None
