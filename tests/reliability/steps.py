"""The steps by which the service changes what is on disk, found by watching it and not from a list."""

import os
import sqlite3
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlite_utils

COMMIT = "commit"
_PATH_ARGUMENT = {"fsync": 0, "rename": 1, "link": 1, "symlink": 1, "unlink": 0}


def database_full():
    error = sqlite3.OperationalError("database or disk is full")
    error.sqlite_errorcode = sqlite3.SQLITE_FULL
    return error


@contextmanager
def watching(folder, before):
    """Calls `before(kind, path)` ahead of each step under `folder`, one at a time. If it raises, the step does."""
    one_at_a_time, atomic = threading.RLock(), sqlite_utils.Database.atomic

    def watched(kind, real):
        def step(*arguments, **options):
            subject = arguments[_PATH_ARGUMENT[kind]]
            path = Path(os.readlink(f"/proc/self/fd/{subject}") if kind == "fsync" else subject)
            with one_at_a_time:
                if path.is_relative_to(folder) and (kind != "unlink" or os.path.lexists(path)):
                    before(kind, path.relative_to(folder))
                return real(*arguments, **options)

        return step

    @contextmanager
    def committing(database):
        with one_at_a_time, atomic(database):
            yield
            before(COMMIT, Path())

    with pytest.MonkeyPatch.context() as patch:
        for kind in _PATH_ARGUMENT:
            patch.setattr(os, kind, watched(kind, getattr(os, kind)))
        patch.setattr(sqlite_utils.Database, "atomic", committing)
        yield
