"""A grader's variables from bash's start-up files, which are read where the agent has not been."""

import shlex
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from treesearch.errors import InvalidRequest
from treesearch.guest.client import GuestClient, GuestDefaults
from treesearch.models.actions import Run
from treesearch.models.grading import Grader, NoReward
from vmm.manifest import Manifest

_PRINT = r"printf '\0'; exec cat /proc/self/environ"  # The files may have printed something first.
_OF_ONE_SHELL = "PWD", "OLDPWD", "SHLVL", "_"
_MAX_CACHED = 256

_cache: dict[tuple[str, str | None, bool], dict[str, str]] = {}


async def environment(
    guest: GuestClient, grader: Grader, trusted: Manifest, fork: Callable[[], AbstractAsyncContextManager[GuestClient]]
) -> dict[str, str] | None:
    """The `env` to run the grader with in `guest`. `fork` gives a VM in the `trusted` state."""
    # Every bash script reads the file that BASH_ENV names, which is often ~/.bashrc.
    if grader.session or not ((await _defaults(guest)).env.get("BASH_ENV") or grader.bashrc):
        return grader.env
    key = trusted.model_dump_json(), grader.user, grader.bashrc
    if (found := _cache.pop(key, None)) is None:
        async with fork() as untouched:
            found = await _read(untouched, grader)
    _cache[key] = found
    if len(_cache) > _MAX_CACHED:
        del _cache[next(iter(_cache))]
    return found | (grader.env or {})


async def _defaults(guest: GuestClient) -> GuestDefaults:
    try:
        return await guest.configure()
    except InvalidRequest:
        # The first release's envd refuses this, and `resolve`, once the default user is gone. Root would run anyway.
        return await guest.configure(user="root")


async def _read(guest: GuestClient, grader: Grader) -> dict[str, str]:
    line = _PRINT if grader.bashrc else f"command -v bash >/dev/null && exec bash -c {shlex.quote(_PRINT)}; {_PRINT}"
    seen = await guest.run(Run(run=line, bashrc=grader.bashrc, user=grader.user, timeout=300))
    if seen.exit_code or seen.truncated:
        ending = "timed out" if seen.timed_out else f"exited with {seen.exit_code}: {seen.stderr[-500:]!r}"
        raise NoReward(f"the bash that was to read the start-up files of the template, or of `base`, {ending}")
    pairs = (each.partition("=") for each in seen.stdout.split("\0")[1:])
    return {name: value for name, _, value in pairs if name and name not in _OF_ONE_SHELL} | {"BASH_ENV": ""}
