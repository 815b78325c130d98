"""Things that last only as long as the host wants them.

The host says so by keeping a `hold` call waiting. That call survives a checkpoint, and is dropped in a restored copy,
so a fork or a resumed sandbox lets go of whatever its original had open.
"""

from envd.guest import loop
from envd.guest.operations import Waiting, operation

_CLAIM_WITHIN = 60.0

_unclaimed: dict[str, loop.Callback] = {}


def offer(name: str, close: loop.Callback) -> None:
    """Call `close` when the host lets go, or if it never takes hold."""

    def release() -> None:
        _unclaimed.pop(name, None)
        loop.unschedule(release)
        close()

    _unclaimed[name] = release
    loop.schedule(release, _CLAIM_WITHIN)


@operation("hold")
def hold(name: str) -> Waiting[None]:
    if release := _unclaimed.pop(name, None):
        loop.unschedule(release)
        try:
            yield loop.Waiter()
        finally:
            release()
