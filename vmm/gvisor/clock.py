"""Keeping a checkpoint's monotonic clock from running on while it is stored. It blocks.

A checkpoint records its monotonic time, and next to that the time of day. A restore moves the first on by as much as
has passed since the second, unless that is still to come. So it is changed to a time that is.
"""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger(__name__)

_STATE = "checkpoint.img"
_FAR_FUTURE = 2**62 - 1
"""In nanoseconds: the year 2116, and the last time that takes nine bytes, as all since 1971 do."""
_FRAMES = b"\0\0\0\1", b""
"""Debian's runsc puts a length before every byte of a number."""
_INTEGER_TAG = b"\1"


def stop(checkpoint: Path, began: int, ended: int) -> None:
    """The checkpoint was taken between those times, of a guest that was paused."""
    with (checkpoint / _STATE).open("r+b") as file:
        state = file.read()
        for frame in _FRAMES:
            if len(places := set(_times_of_day(state, frame, began, ended))) == 1:
                file.seek(places.pop())
                file.write(_encoded(_FAR_FUTURE, frame))
                return
    log.warning("This runsc's checkpoints have no clock that can be stopped, so an agent's calls may time out")


def _times_of_day(state: bytes, frame: bytes, began: int, ended: int) -> Iterator[int]:
    """The places of those between the two times that follow another integer."""
    first, last, unit = _encoded(began, frame), _encoded(ended, frame), len(frame) + 1
    tag = frame + _INTEGER_TAG
    integer = re.compile(rb"%s(%s[\x80-\xff]){0,8}%s[\x00-\x7f]%s\Z" % (tag, frame, frame, tag))
    # The last four bytes of a time change only every 17 seconds, so they are quick to find.
    for tail in {_encoded(time, frame)[-4 * unit :] for time in (*range(began, ended, 10**10), ended)}:
        for end in (match.end() for match in re.finditer(re.escape(tail), state)):
            start = end - len(first)
            if first[::-1] <= state[start:end][::-1] <= last[::-1] and integer.search(state, start - 11 * unit, start):
                yield start


def _encoded(time: int, frame: bytes) -> bytes:
    """As a signed varint of nine bytes, the least significant first."""
    return b"".join(frame + bytes([(2 * time >> 7 * at) & 0x7F | 0x80 * (at < 8)]) for at in range(9))
