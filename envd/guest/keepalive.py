"""Things that last only as long as the host wants them.

The host says so by keeping a `hold` call waiting. That call survives a checkpoint, and is dropped in a restored copy,
so a fork or a resumed sandbox closes whatever its original had open.
"""

from envd.guest import loop
from envd.guest.operations import Waiting, operation

_HOLD_WITHIN = 60.0

_awaiting_hold: dict[str, loop.Callback] = {}


def register(name: str, close: loop.Callback) -> None:
    """Call `close` when the host's `hold` call ends, or if that call does not come in time."""

    def release() -> None:
        _awaiting_hold.pop(name, None)
        loop.unschedule(release)
        close()

    _awaiting_hold[name] = release
    loop.schedule(release, _HOLD_WITHIN)


@operation("hold")
def keep_alive(name: str) -> Waiting[None]:
    if release := _awaiting_hold.pop(name, None):
        loop.unschedule(release)
        try:
            yield loop.Waiter()
        finally:
            release()
