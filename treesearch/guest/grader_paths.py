"""Putting a grader's files in a guest, and clearing the way for its reward."""

import errno
import os
import posixpath
from contextlib import suppress

from treesearch.context import Guest
from treesearch.errors import Conflict, Forbidden, Incompatible, InvalidRequest, NoSpace, NotFound
from treesearch.guest import sessions
from treesearch.guest.file_scan import ask, resolve
from treesearch.guest.transfers import CHUNK
from treesearch.models.actions import Content, Session, Write
from treesearch.models.grading import Grader, NoReward

REFUSALS = InvalidRequest, NotFound, Forbidden, Conflict, NoSpace
"""What the errors of a guest's system calls become."""


class Blocked(NoReward):
    """The state of the guest's disk keeps the grader out."""


def located(grader: Grader, path: str) -> str:
    return path if path.startswith("~/") else posixpath.join(grader.cwd or "", path)


async def prepare(guest: Guest, grader: Grader) -> list[str]:
    """Returns the reward files that it had to make, empty. The processes of a clean guest are trusted."""
    if grader.mode == "fork" and (grader.files or grader.reward_files):
        try:
            return await _write_hidden(guest, grader)
        except Incompatible:
            pass  # The first release's envd cannot hide anything, and its nodes must still be graded.
        except REFUSALS as error:
            # If the hiding itself fails, as it may on a user's kernel, that must not become the node's score.
            blocked = isinstance(error, NoSpace | Forbidden) or os.strerror(errno.EROFS) in error.message
            raise (Blocked if blocked else NoReward)(f"the grader's files could not be written: {error}") from error
    await _write_visible(guest, grader)
    return []


async def _write_hidden(guest: Guest, grader: Grader) -> list[str]:
    files = {located(grader, path): file for path, file in grader.files.items()}
    rewards = [located(grader, path) for path in grader.reward_files]
    session = sessions.name_of(action) if isinstance(action := grader.action, Session) else None
    made = await ask(
        guest, "reserve", list[str], paths=[*files], rewards=rewards, cwd=grader.cwd, user=grader.user, session=session
    )
    for path, file in files.items():
        content = Content(text=file) if isinstance(file, str) else file
        data = content.data()
        for at in range(0, len(data) or 1, CHUNK):
            await guest.call("fill", path=path, offset=at, data=data[at : at + CHUNK], mode=content.mode)
    return made


async def _write_visible(guest: Guest, grader: Grader) -> None:
    for path in (located(grader, path) for path in grader.reward_files):
        with suppress(NotFound):
            await guest.call("remove", path=path, user="root")
        with suppress(Conflict):
            [(folder, _)] = await resolve(guest, [posixpath.dirname(path).encode()])
            await guest.call("mkdir", path=os.fsdecode(folder), user="root")
            await guest.call("place", path=folder, mode=0o1777, owner=0, group=0)  # The grader may not be root.
    if grader.files:
        written = await guest.run(Write(write=grader.files, cwd=grader.cwd, user="root"))
        if written.exit_code:
            raise Blocked(f"the grader's files could not be written: {written.stderr.strip()}")
