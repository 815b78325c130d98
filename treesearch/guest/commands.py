"""Running a command or a session's input, whatever has been done to the guest.

What the action itself names is never replaced: if that is missing, the action gets exit code 126 or 127. A default that
is missing is replaced, with a note on stderr, since otherwise nothing could repair it.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from envd.features import Outdated
from envd.protocol import Refused
from treesearch import shells
from treesearch.errors import InvalidRequest
from treesearch.guest import sessions
from treesearch.guest.processes import GRACE, CommandResult, GuestProcesses
from treesearch.models.actions import NOT_STARTED, Action, Agent, Observation, Run, Sequence, Session
from treesearch.shells import Shell

_FOLDER_ERRORS = "ENOENT", "ENOTDIR", "EACCES", "ELOOP", "EUCLEAN"
_RESTARTED = re.compile(rb"\[\w+ session .{1,300} restarted; its earlier state is gone\]\n")
_ENDED = re.compile(rb"(\[\w+ session .{1,300} ended; the next input starts a new one\]\n)")

Launch = Callable[..., Awaitable[CommandResult]]
"""Takes what `GuestProcesses.run` takes."""


async def run_command(processes: GuestProcesses, action: Run | Session, launch: Launch | None = None) -> Observation:
    start = _CommandStarter(processes, action, launch or processes.run)
    outcome = await start.outcome()
    notes = "".join(f"[{note}]\n" for note in start.notes).encode(errors="replace")
    outcome.stderr = notes + (sessions.corrected(outcome.stderr) if isinstance(action, Session) else outcome.stderr)
    if action.merge_stderr:  # What is left there is not the command's: notes, or a shell that could not parse the line.
        before, *after = _ENDED.split(outcome.stderr, maxsplit=1)
        outcome.stdout, outcome.stderr = b"".join([before, outcome.stdout, *after]), b""
    return Observation.of(**dict(outcome))


def require_started(action: Action, seen: Observation | None) -> None:
    """For an action on a template's own state. No agent has been there, so a folder or user that it lacks is a typo."""
    if isinstance(action, Sequence) and seen and seen.steps:
        action, seen = action.sequence[0], seen.steps[0]
    if isinstance(action, Run | Agent) and (action.cwd or action.user) and seen and seen.exit_code in (126, 127):
        said = seen.stdout + seen.stderr
        if said.startswith(NOT_STARTED):
            raise InvalidRequest(said.strip())


class _CommandStarter:
    """Tries again only after an attempt that ran nothing, and each time with one more thing replaced."""

    def __init__(self, processes: GuestProcesses, action: Run | Session, launch: Launch) -> None:
        self._processes, self._action, self._launch = processes, action, launch
        self.notes: list[str] = []
        self._options: dict[str, Any] = {}
        self._command: str | list[str] | None = None
        """None while it is to go to a session."""
        self._shells = _shells_for(action)
        self._shell = self._shells[0] if self._shells else ()
        if isinstance(action, Run):
            self._options = action.model_dump(include={"cwd", "env", "user"}, exclude_none=True)
            if action.stdin:
                self._options["stdin"] = action.stdin.encode()
            self._use_command(action.run)

    async def outcome(self) -> CommandResult:
        while True:
            try:
                outcome = await self._attempt()
                if not (self._looks_like_no_shell(outcome) and await self._change_shell(outcome)):
                    return outcome
            except Refused as error:
                if not self._fall_back(error):
                    missing = error.code == "ENOENT" or error.message.startswith("there is no ")
                    stderr, code = f"{NOT_STARTED}{error}\n".encode(errors="replace"), 127 if missing else 126
                    return CommandResult(
                        stdout=b"", stderr=stderr, exit_code=code, timed_out=False, truncated=False, duration_ms=0
                    )

    async def _attempt(self) -> CommandResult:
        action, command = self._action, self._command
        if command is None:
            assert isinstance(action, Session)
            arguments = sessions.arguments(action, self._shell)
            return await self._processes.run_in_session(action.timeout, **arguments, **self._options)
        if self._shell:
            command = shells.command_line(self._shell, command, action.bashrc, action.merge_stderr)
        assert isinstance(command, list)
        result = await self._launch(command, action.timeout, **self._options)
        if result.exit_code == 126 and result.stderr == f"{command[0]}: Argument list too long\n".encode():
            result.stderr = f"{NOT_STARTED}Argument list too long: {shells.TOO_LONG}\n".encode()
        return result

    def _use_command(self, command: str | list[str]) -> None:
        self._command = command
        if (seed := self._action.seed) is not None:
            seeds = dict.fromkeys(("TREESEARCH_SEED", "PYTHONHASHSEED"), str(seed))
            self._options["env"] = seeds | self._options.get("env", {})

    def _fall_back(self, error: Refused) -> bool:
        """Whether another attempt may do better."""
        action, options = self._action, self._options
        in_session, no_null = self._command is None, error.message.startswith("/dev/null: ")
        if isinstance(error, Outdated) and not (in_session and options):
            raise error
        if _is_a_mistake(action, error):
            advice = f": {shells.TOO_LONG}" if error.code == "E2BIG" else ""
            raise InvalidRequest(f"{NOT_STARTED}{error}{advice}") from error
        if isinstance(action, Session) and in_session and (no_null or isinstance(error, Outdated)):
            self._use_command(sessions.as_command(action))
            self.notes.append("no session can start until that is repaired, so this input ran as a command of its own")
        elif no_null and "stdin" not in options:
            options["stdin"] = b"\n"
            self.notes.insert(0, f"{error}; stdin is an empty line instead")
        elif error.code == "EINVAL" and "user" not in options:
            options["user"] = "root"  # Only root could have damaged the account, and only root can repair it.
            self.notes.append(f"the default user is unusable: {error}; started as root instead")
        elif error.code in _FOLDER_ERRORS and not options.get("cwd"):
            options["cwd"] = "/"
            self.notes.append(f"the default folder is unusable: {error}; started in / instead")
        else:
            return False
        return True

    def _looks_like_no_shell(self, outcome: CommandResult) -> bool:
        """Whether it looks as if the shell never started. A command could print the same, so this needs confirming."""
        if not (self._shells and outcome.exit_code in (126, 127)) or outcome.stdout:
            return False
        if self._command is None and _ENDED.fullmatch(_RESTARTED.sub(b"", outcome.stderr[:2000])):
            return True  # A session's loader complains to a stderr that is unread.
        reason = rb": (error while loading shared libraries: .*|[^:\n]*)\n"
        return bool(re.fullmatch(re.escape(self._shell[0].encode()) + reason, outcome.stderr))

    async def _change_shell(self, failure: CommandResult) -> bool:
        """To the first that works. If that is the present one, the failure was the command's own."""
        candidates, self._shells = self._shells, []
        for shell in candidates:
            trial = await self._processes.run([*shell, "-c", "exit 7"], GRACE, **{"stdin": b"\n"} | self._options)
            if trial.exit_code == 7:
                if shell == self._shell:
                    return False
                if self._shell == shells.SH[0]:  # Where bash was wanted, `sh` is no surprise.
                    reason = failure.stderr.decode(errors="replace").strip()
                    self.notes.append(f"{reason}; started under {' '.join(shell)} instead")
                self._shell = shell
                return True
        self._shell = ()  # A program with arguments can do without.
        return isinstance(self._command, list) or getattr(self._action, "session", None) == "python"


def _shells_for(action: Run | Session) -> list[Shell]:
    """Best first. There are none if it needs none."""
    if isinstance(action, Session) and action.session == "shell":
        return list(dict.fromkeys([("bash",), *shells.BASH, *shells.SH]))
    if action.bashrc:
        return list(dict.fromkeys([*shells.BASH, *shells.SH]))
    return shells.SH if isinstance(action, Run) and (isinstance(action.run, str) or action.merge_stderr) else []


def _is_a_mistake(action: Run | Session, error: Refused) -> bool:
    """Whether the request is at fault, whatever state the guest's files are in."""
    if error.code == "EBUSY":
        return True
    if isinstance(action, Session):
        return error.message.startswith("a guest holds at most")
    ids = [part for part in (action.user or "").split(":") if part.isdecimal()]
    return error.code == "E2BIG" or action.user == "" or any(len(id) > 20 or int(id) >= 2**32 - 1 for id in ids)
