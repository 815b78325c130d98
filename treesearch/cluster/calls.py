"""The calls of one API server, as a host runs them.

A call of Ray's costs each side more than all else that a step does there. So calls that begin together travel in one,
as do the results of those that end together. Each is pickled apart, so it fails alone, and none waits for another.
"""

import asyncio
import pickle
import traceback
from operator import attrgetter

from storage.concurrency import BackgroundTasks
from treesearch.errors import TreesearchError
from treesearch.worker.error_mapping import translating

SHARED_BYTES = 64 << 10
"""A message takes no more calls or results once it is this large."""

_CANCELLED = pickle.dumps(RuntimeError("the call was cancelled on its host"))


class Calls:
    def __init__(self, target: object) -> None:
        self._target, self._background = target, BackgroundTasks()
        self._tasks: dict[int, asyncio.Task[bytes]] = {}
        """By number, until the result has been fetched."""

    async def exchange(self, requests: dict[int, bytes], awaited: list[int]) -> dict[int, bytes]:
        """Start the `requests`. Returns what some of the `awaited` calls returned or raised, as soon as one has."""
        for number, request in requests.items():
            self._tasks[number] = self._background.start(self._run(request))
        await asyncio.wait([self._tasks[number] for number in awaited], return_when=asyncio.FIRST_COMPLETED)
        results, size = {}, 0
        for number in awaited:
            if size < SHARED_BYTES and self._tasks[number].done():
                task = self._tasks.pop(number)
                results[number] = _CANCELLED if task.cancelled() else task.result()
                size += len(results[number])
        return results

    def cancel(self, number: int) -> bool:
        """Whether there is such a call."""
        if task := self._tasks.get(number):
            task.cancel()
        return bool(task)

    async def close(self) -> None:
        await self._background.drain(cancel=True)

    async def _run(self, request: bytes) -> bytes:
        try:
            method, arguments, options = pickle.loads(request)
            with translating():
                return pickle.dumps(await attrgetter(method)(self._target)(*arguments, **options))
        except TreesearchError as error:
            return pickle.dumps(error)
        except Exception:
            return pickle.dumps(RuntimeError(traceback.format_exc()))
