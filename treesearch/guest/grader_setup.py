"""Setting a grader up in a guest: its variables, its files, and a clear way for its reward."""

import errno
import os
import posixpath
import shlex
import stat
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

from treesearch.errors import Conflict, Forbidden, Incompatible, InvalidRequest, NoSpace, NotFound
from treesearch.guest import sessions
from treesearch.guest.client import GuestClient, GuestDefaults
from treesearch.guest.files import content_of, within
from treesearch.models.actions import Run, Session, Write
from treesearch.models.grading import Grader, NoReward
from vmm.manifest import Manifest

REFUSALS = InvalidRequest, NotFound, Forbidden, Conflict, NoSpace
"""What the errors of a guest's system calls become."""
_PRINT_ENV = r"printf '\0'; exec cat /proc/self/environ"  # Start-up files may have printed something first.
_OF_ONE_SHELL = "PWD", "OLDPWD", "SHLVL", "_"
_MAX_CACHED = 256

_env_cache: dict[tuple[str, str | None, bool], dict[str, str]] = {}


class Blocked(NoReward):
    """The state of the guest's disk keeps the grader out."""


async def environment(
    guest: GuestClient, grader: Grader, trusted: Manifest, fork: Callable[[], AbstractAsyncContextManager[GuestClient]]
) -> dict[str, str] | None:
    """The `env` to run the grader with. bash's start-up files are read in a `fork` of the `trusted` state."""
    # Every bash script reads the file that BASH_ENV names, which is often ~/.bashrc.
    if grader.session or not ((await _defaults(guest)).env.get("BASH_ENV") or grader.bashrc):
        return grader.env
    key = trusted.model_dump_json(), grader.user, grader.bashrc
    if (found := _env_cache.pop(key, None)) is None:
        async with fork() as untouched:
            found = await _read_env(untouched, grader)
    _env_cache[key] = found
    if len(_env_cache) > _MAX_CACHED:
        del _env_cache[next(iter(_env_cache))]
    return found | (grader.env or {})


async def _defaults(guest: GuestClient) -> GuestDefaults:
    try:
        return await guest.configure()
    except InvalidRequest:
        # The first release's envd refuses this, and `resolve`, once the default user is gone. Root would run anyway.
        return await guest.configure(user="root")


async def _read_env(guest: GuestClient, grader: Grader) -> dict[str, str]:
    in_bash = f"command -v bash >/dev/null && exec bash -c {shlex.quote(_PRINT_ENV)}"
    line = _PRINT_ENV if grader.bashrc else f"{in_bash}; {_PRINT_ENV}"
    seen = await guest.run(Run(run=line, bashrc=grader.bashrc, user=grader.user, timeout=300))
    if seen.exit_code or seen.truncated:
        ending = "timed out" if seen.timed_out else f"exited with {seen.exit_code}: {seen.stderr[-500:]!r}"
        raise NoReward(f"the bash that was to read the start-up files of the template, or of `base`, {ending}")
    pairs = (each.partition("=") for each in seen.stdout.split("\0")[1:])
    return {name: value for name, _, value in pairs if name and name not in _OF_ONE_SHELL} | {"BASH_ENV": ""}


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
    files = {within(grader.cwd, path): file for path, file in grader.files.items()}
    rewards = [within(grader.cwd, path) for path in grader.reward_files]
    session = sessions.name_of(action) if isinstance(action := grader.action, Session) else None
    made = await guest.files.reserve([*files], rewards, grader.cwd, grader.user, session)
    for path, file in files.items():
        await guest.files.write_in_place(path, 0, *content_of(file))
    return made


async def _write_visible(guest: GuestClient, grader: Grader) -> None:
    for path in (within(grader.cwd, path) for path in grader.reward_files):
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
