"""Putting a grader's files in a guest, and clearing the way for its reward."""

import errno
import os
import posixpath
import stat
from contextlib import suppress

from treesearch.errors import Conflict, Forbidden, Incompatible, InvalidRequest, NoSpace, NotFound
from treesearch.guest import sessions
from treesearch.guest.client import GuestClient
from treesearch.models.actions import Content, Session, Write
from treesearch.models.grading import Grader, NoReward

REFUSALS = InvalidRequest, NotFound, Forbidden, Conflict, NoSpace
"""What the errors of a guest's system calls become."""


class Blocked(NoReward):
    """The state of the guest's disk keeps the grader out."""


def located(grader: Grader, path: str) -> str:
    return path if path.startswith("~/") else posixpath.join(grader.cwd or "", path)


async def prepare(guest: GuestClient, grader: Grader) -> list[str]:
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


async def _write_hidden(guest: GuestClient, grader: Grader) -> list[str]:
    files = {located(grader, path): file for path, file in grader.files.items()}
    rewards = [located(grader, path) for path in grader.reward_files]
    session = sessions.name_of(action) if isinstance(action := grader.action, Session) else None
    made = await guest.files.reserve([*files], rewards, grader.cwd, grader.user, session)
    for path, file in files.items():
        content = Content(text=file) if isinstance(file, str) else file
        await guest.files.write_in_place(path, 0, content.data(), content.mode)
    return made


async def _write_visible(guest: GuestClient, grader: Grader) -> None:
    for path in (located(grader, path) for path in grader.reward_files):
        with suppress(NotFound):
            await guest.files.remove(path, user="root")
        [(folder, exists)] = await guest.scanner.resolve([posixpath.dirname(path).encode()])
        if not exists:  # The grader may not be root.
            with suppress(Conflict):
                await guest.files.place(folder, stat.S_IFDIR | 0o1777, owner=0, group=0)
    if grader.files:
        written = await guest.run(Write(write=grader.files, cwd=grader.cwd, user="root"))
        if written.exit_code:
            raise Blocked(f"the grader's files could not be written: {written.stderr.strip()}")
