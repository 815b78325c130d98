"""What a sandbox has done since its node: each action with its own result, within bounds."""

import time
from collections import deque
from collections.abc import Awaitable
from typing import Any

from treesearch.errors import BudgetSpent, TreesearchError
from treesearch.models.actions import MAX_OUTPUT, Observation
from treesearch.models.sizes import json_size
from treesearch.sandboxes.keys import KeyedCommands

MAX_STEPS = 1000
"""As many as a sequence takes, so that a checkpoint's action can be run again."""
MAX_TEXT = 64 << 20
"""Bytes of UTF-8, of all the actions."""


class RecordedAction:
    """An action and its result, which for a command may still be coming in."""

    def __init__(self, action: dict[str, Any], result: Observation | None = None) -> None:
        self.action, self.result, self.size = action, result, json_size(action)
        self.offset = 0
        """How far into the command's output it has come, since several clients may follow one command."""
        self.truncated = False
        self._streams = {"stdout": bytearray(), "stderr": bytearray()}
        self._limit, self._began = MAX_OUTPUT, time.monotonic()

    def add(self, stream: str, data: bytes) -> None:
        kept, half = self._streams[stream], self._limit // 2
        kept += data
        if len(kept) > self._limit:
            del kept[half:-half]
            self.truncated = True

    def clip(self, limit: int) -> None:
        if limit < self._limit:
            self._limit = limit
            self.result = self.result and self.result.clipped(limit)
            for stream in self._streams:
                self.add(stream, b"")

    def end(self, result: Observation) -> None:
        self.result = result if self._limit == MAX_OUTPUT else result.clipped(self._limit)
        for kept in self._streams.values():
            kept.clear()

    def so_far(self, **fields: Any) -> Observation:
        fields["duration_ms"] = (time.monotonic() - self._began) * 1000
        return Observation.of(*map(bytes, self._streams.values()), truncated=self.truncated, **fields)


class _Steps:
    """The latest steps. The last keeps all its output, and those before it share as much between them."""

    def __init__(self) -> None:
        self.kept: deque[RecordedAction] = deque()
        self.dropped = 0
        self.dropped_failure: Observation | None = None
        self._size, self._share = 0, MAX_OUTPUT

    def append(self, step: RecordedAction) -> None:
        share = MAX_OUTPUT >> len(self.kept).bit_length()
        for earlier in self.kept if share < self._share else [self.kept[-1]] if self.kept else ():
            earlier.clip(share)
        self.kept.append(step)
        self._size, self._share = self._size + step.size, share
        while len(self.kept) > MAX_STEPS or (self._size > MAX_TEXT and len(self.kept) > 1):
            oldest = self.kept.popleft()
            self._size -= oldest.size
            self.note_dropped(1, oldest.result)

    def discard(self, step: RecordedAction) -> None:
        if step in self.kept:
            self.kept.remove(step)
            self._size -= step.size

    def note_dropped(self, count: int, result: Observation | None) -> None:
        self.dropped += count
        if result and result.exit_code and not (result.unfinished or self.dropped_failure):
            self.dropped_failure = Observation(exit_code=result.exit_code, timed_out=result.timed_out)


class History:
    def __init__(self) -> None:
        self.keyed = KeyedCommands()
        self._recent = _Steps()
        self._captured = _Steps()
        """Those whose work is in a capture that has no node yet."""
        self._processes: dict[int, RecordedAction | None] = {}
        """By pid. None for one whose end is recorded."""

    def begin(self, step: RecordedAction, pid: int | None = None) -> RecordedAction:
        self._recent.append(step)
        if pid is not None:
            self._track(pid, step)
        return step

    async def record(self, action: dict[str, Any], work: Awaitable[Observation]) -> Observation:
        """It is listed from its start, since a pause or a stopping server may keep its result from coming."""
        step = self.begin(RecordedAction(action))
        try:
            result = await work
        except TreesearchError as error:
            # It was refused. One that the service failed or stopped may have run in part.
            if error.code < 500 and not isinstance(error, BudgetSpent):
                self._recent.discard(step)
            raise
        self.end(step, result)
        return result

    def follow(self, pid: int, action: dict[str, Any]) -> RecordedAction | None:
        """The step of a process, which may have begun in an earlier VM."""
        if pid not in self._processes:
            self._track(pid, RecordedAction(action))
        return self._processes[pid]

    def end(self, step: RecordedAction, result: Observation, pid: int | None = None) -> None:
        """One that an earlier node has as unfinished comes again, so that its result is not lost."""
        if step.result is None:
            step.end(result)
            if pid is not None:
                self._track(pid, None)
            if step not in reversed(self._recent.kept):
                self._recent.append(step)

    def seal(self) -> None:
        """Whatever happens from here on belongs to the node after the next."""
        self.keyed.seal()
        recent, self._recent = self._recent, _Steps()
        self._captured.note_dropped(recent.dropped, recent.dropped_failure)
        for step in recent.kept:
            result = step.result or step.so_far(exit_code=-1, unfinished=True)
            self._captured.append(RecordedAction(step.action, result))

    def forget_sealed(self) -> None:
        self.keyed.forget_sealed()
        self._captured = _Steps()

    def sealed(self) -> tuple[dict[str, Any] | None, Observation | None]:
        """As one action and its observation. Several read as a sequence does."""
        steps = self._captured
        actions, results = [step.action for step in steps.kept], [step.result for step in steps.kept if step.result]
        if not results:
            return None, None
        if len(results) == 1 and not (steps.dropped or results[0].unfinished):
            return actions[0], results[0]
        failure = steps.dropped_failure or next((one for one in results if one.exit_code and not one.unfinished), None)
        flags = "timed_out", "truncated", "restarted", "unfinished"
        whole = Observation.of(
            b"".join(one.stdout_bytes for one in results),
            b"".join(one.stderr_bytes for one in results),
            exit_code=failure.exit_code if failure else 0,
            exit_codes=[one.exit_code for one in results],
            duration_ms=sum(one.duration_ms for one in results),
            dropped=steps.dropped,
            **{flag: any(getattr(one, flag) for one in [*results, failure] if one) for flag in flags},
        ).clipped(MAX_OUTPUT)
        whole.request, whole.request_path = results[-1].request, results[-1].request_path
        whole.steps = [one.clipped(MAX_OUTPUT) for one in results]
        went_on = any(one.exit_code for one in results[:-1])
        return {"sequence": actions} | ({"keep_going": True} if went_on else {}), whole

    def _track(self, pid: int, step: RecordedAction | None) -> None:
        self._processes.pop(pid, None)
        self._processes[pid] = step
        if len(self._processes) > MAX_STEPS:
            ended = (old for old, known in self._processes.items() if not known)
            del self._processes[next(ended, next(iter(self._processes)))]
