"""What Linux does for a terminal, and gVisor leaves undone."""

import os
import signal
import termios
from contextlib import suppress

from envd.guest import kernel, namespaces

_LOCAL_MODES, _CHARACTERS = 3, 6


def announce_size(session: int) -> None:
    """Only the session itself may ask which of its groups is in the foreground, so all of them are told."""
    for pid in namespaces.processes() if kernel.GVISOR else ():
        with suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGWINCH)


def typed(terminal: int, data: bytes) -> bytes:
    """A key that sends a signal also stays in the line, where the next program would read it. So it is erased."""
    if not kernel.GVISOR:
        return data
    modes = termios.tcgetattr(terminal)
    if modes[_LOCAL_MODES] & termios.ICANON:
        keys = modes[_CHARACTERS]
        for key in {keys[termios.VINTR], keys[termios.VQUIT], keys[termios.VSUSP]} - {b"\0"}:
            data = data.replace(key, key + keys[termios.VERASE])
    return data
