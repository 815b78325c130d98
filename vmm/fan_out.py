"""How many forks of one node have lately been asked for at once. The next expand is likely to be as wide."""

import time
from dataclasses import dataclass

_MAX_FORKS = 16
REMEMBERED_SECONDS, _AT_ONCE_SECONDS = 120, 0.1


@dataclass
class _Burst:
    state: str = ""
    forks: int = 0
    ended: float = 0


class FanOut:
    def __init__(self) -> None:
        self._latest = self._widest = _Burst()

    @property
    def widest(self) -> int:
        recent = time.monotonic() - self._widest.ended < REMEMBERED_SECONDS
        return min(self._widest.forks, _MAX_FORKS) if recent else 0

    def note(self, state: str) -> None:
        """A fork of the snapshot with that state needs a process."""
        now = time.monotonic()
        if state != self._latest.state or now - self._latest.ended > _AT_ONCE_SECONDS:
            self._latest = _Burst(state)
        self._latest.forks += 1
        self._latest.ended = now
        if self._latest.forks >= self.widest:
            self._widest = self._latest
