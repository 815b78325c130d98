"""What a VM knows of the commands that it ran under a key. The sandbox's next node takes that over."""

import hashlib
import json
from collections.abc import Awaitable
from dataclasses import replace

import zstandard

from treesearch.errors import BudgetSpent, Conflict, HostLost, TreesearchError
from treesearch.lineage.command_keys import MAX_KEYS, MAX_RESULT_BYTES, KeyedCommand
from treesearch.models.actions import Action, Observation


def answer(earlier: KeyedCommand, retry: Action) -> Observation:
    """What the first attempt was told."""
    named = f"key {retry.key!r}"
    if earlier.digest != _digest(retry):
        raise Conflict(f"{named} already names another action in this sandbox; use a new key")
    if not earlier.finished:
        raise Conflict(
            f"the action under {named} began, but a pause, a rollback, a stop or a fault kept its result from coming; "
            "look at what it did, and use a new key to run it again"
        )
    if earlier.result is None:
        raise Conflict(f"the action under {named} has run, but its result is no longer kept")
    return Observation.model_validate_json(zstandard.decompress(earlier.result))


class KeyedCommands:
    def __init__(self) -> None:
        self.by_key: dict[str, KeyedCommand] = {}
        """Oldest first."""
        self._sealed: dict[str, KeyedCommand] = {}

    async def record(self, action: Action, work: Awaitable[Observation]) -> Observation:
        """It counts from its start, since a command whose result never comes may have had its effects."""
        if (key := action.key) is None:
            return await work
        self._note(begun := KeyedCommand(key, _digest(action)))
        try:
            result = await work
        except TreesearchError as error:
            refused = error.code < 500 and not isinstance(error, BudgetSpent)  # That one stops a running command.
            if refused or isinstance(error, HostLost):  # Its effects are gone with the host.
                self.by_key.pop(key, None)
            raise
        self._note(replace(begun, finished=True, result=zstandard.compress(result.model_dump_json().encode())))
        return result

    def seal(self) -> None:
        """The next node holds the whole of those that have finished by now."""
        self._sealed = {key: each for key, each in self.by_key.items() if each.finished}

    def sealed(self) -> list[KeyedCommand]:
        """Of any other it may hold a part, even of one that began during the capture."""
        return [each if key in self._sealed else KeyedCommand(key, each.digest) for key, each in self.by_key.items()]

    def forget_sealed(self) -> None:
        self.by_key = {key: each for key, each in self.by_key.items() if key not in self._sealed}
        self._sealed = {}

    def _note(self, command: KeyedCommand) -> None:
        self.by_key.pop(command.key, None)
        self.by_key[command.key], size = command, 0
        for age, each in enumerate(reversed(list(self.by_key.values()))):
            size += len(each.result or b"")
            if age >= MAX_KEYS:
                del self.by_key[each.key]
            elif size > MAX_RESULT_BYTES:
                each.result = None


def _digest(action: Action) -> str:
    return hashlib.sha256(json.dumps(action.payload(), sort_keys=True).encode()).hexdigest()
