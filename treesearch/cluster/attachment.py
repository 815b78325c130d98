"""Calling a host's actor, for as long as the two hear from each other."""

import asyncio
from contextlib import suppress
from typing import Any

import ray

from storage.concurrency import BackgroundTasks
from treesearch.errors import HostLost, TreesearchError
from treesearch.worker import Capture

_DIED = "its Worker has died"
_HEARTBEATS = 6
"""In the time that a host may be silent."""


class Attachment:
    """The connection to one actor, from `attach` until either side gives the other up."""

    def __init__(self, actor: Any, id: str, host: str) -> None:
        self._actor, self._id, self._host = actor, id, host
        self.gone, self.problem = asyncio.Event(), ""
        self.is_failing = False
        """What the last heartbeat said of the host's `VmManager.is_failing`."""
        self._waits: set[asyncio.Timeout] = set()
        self._background = BackgroundTasks()

    def end(self, problem: str) -> None:
        """Every call under way fails now. Across a partition Ray would wait for many minutes."""
        if not self.gone.is_set():
            self.gone.set()
            self.problem = problem
            for wait in self._waits:
                wait.reschedule(0)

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
        if not self.gone.is_set():
            reply = self._actor.serve.remote(self._id, method, arguments, options)
            try:
                async with asyncio.timeout(None) as wait:
                    self._waits.add(wait)
                    try:
                        return await outcome(reply)
                    finally:
                        self._waits.remove(wait)
            except asyncio.CancelledError:
                self._background.start(self._abandon(reply))
                raise
            except HostLost:
                self.end("it has not heard from this API server for too long")
            except (ray.exceptions.RayError, TimeoutError):
                self.end(_DIED)
        self.require_alive()

    def require_alive(self) -> None:
        if self.gone.is_set():
            raise HostLost(f"host {self._host} has gone down: {self.problem}")

    async def _abandon(self, reply: "ray.ObjectRef[Any]") -> None:
        """A cancellation may have come too late."""
        with suppress(ray.exceptions.RayError, HostLost):
            if isinstance(result := await reply, Capture):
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
