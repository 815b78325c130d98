"""Landlock, with which even an ordinary user can hide files from a program (Linux 5.13 and later)."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from storage import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_EXECUTE, _WRITE, _READ, _LIST = 1, 2, 4, 8
_PR_SET_NO_NEW_PRIVS = 38


def restrict(readable: Iterable[Path], writable: Iterable[Path]) -> None:
    """For good, this thread and its children can open nothing else, and can make, rename or remove nothing."""
    version = linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    everything = (1 << (12 + min(version, 3))) - 1  # Versions 2 and 3 each added a right.
    with open(linux.call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0), "rb") as ruleset:
        for paths, rights in ((readable, _READ | _EXECUTE), (writable, _READ | _WRITE)):
            for path in filter(os.path.exists, paths):
                opened = os.open(path, os.O_PATH)
                try:
                    rule = struct.pack("=Qi", rights | (_LIST if path.is_dir() else 0), opened)
                    linux.call("syscall", _ADD_RULE, ruleset.fileno(), _PATH_BENEATH, rule, 0)
                finally:
                    os.close(opened)
        linux.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        linux.call("syscall", _RESTRICT_SELF, ruleset.fileno(), 0)
