"""Terminals, by their controlling ends. gVisor leaves undone some of what Linux does for them."""

import fcntl
import os
import signal
import struct
import termios
from contextlib import suppress

from envd.guest import kernel, libc, namespaces

_LOCAL_MODES, _CHARACTERS = 3, 6
_LONGEST_LINE = 4096
_TIOCGPTN = 0x80045430


def name_of(terminal: int) -> str:
    [number] = struct.unpack("I", fcntl.ioctl(terminal, _TIOCGPTN, bytes(4)))
    return f"/dev/pts/{number}"


def discard_input(terminal: int) -> None:
    with suppress(OSError), libc.closing(os.open(name_of(terminal), os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)) as far:
        if not kernel.GVISOR:
            return termios.tcflush(far, termios.TCIFLUSH)
        with suppress(BlockingIOError):
            while os.read(far, 1 << 16):
                pass
        if (modes := termios.tcgetattr(terminal))[_LOCAL_MODES] & termios.ICANON:  # Half a line cannot be read.
            os.write(terminal, modes[_CHARACTERS][termios.VERASE] * _LONGEST_LINE)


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
