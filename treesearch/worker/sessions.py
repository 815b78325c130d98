"""How a shell and Python are driven as sessions. envd/guest/sessions.py describes their descriptors."""

import secrets
import shlex
from importlib.resources import files
from typing import Any

from treesearch.actions import Session
from treesearch.worker import shells

# Only an interactive shell outlives an interrupt or a syntax error. Its prompts go to its own stderr, which is unread.
_SHELL = "command -v bash >/dev/null && HISTFILE= exec bash --norc --noediting -i +m; exec sh -i +m"
_BASHRC = (
    "case ${BASH_VERSION:+bash}${_ts_bashrc-} in bash) _ts_bashrc=read; "
    f"\\eval {shlex.quote(shells.READ_BASHRC)} 5<&- 6>&- 7>&-;; esac; "
)
_PYTHON = files(__package__).joinpath("python_session.py").read_text()


def arguments(action: Session) -> dict[str, Any]:
    """Those of envd's `session` operation."""
    token, seed = secrets.token_hex(4), action.seed
    if action.session == "python":
        argv, script = shells.command_line(["python3", "-u", "-c", _PYTHON], bashrc=action.bashrc), action.input
        begin, recover = f"{token} {'' if seed is None else seed}\n", ""
    else:
        argv, script = ["/bin/sh", "-c", _SHELL], action.input + "\n"
        seeding = "" if seed is None else f"RANDOM={seed}; export TREESEARCH_SEED={seed} PYTHONHASHSEED={seed}; "
        # An interrupt drops the rest of the line, so the report is then asked for again.
        recover = f"\\command echo {token} $? >&7\n"
        reading, stderr = _BASHRC if action.bashrc else "", 1 if action.merge_stderr else 6
        begin = f"{reading}{seeding}. /dev/fd/8 8<&5 </dev/null 2>&{stderr} 5<&- 6>&- 7>&-; {recover}"
    name = f"{action.session} session {action.name!r}"
    return {"name": name, "argv": argv, "script": script.encode(), "token": token, "begin": begin, "recover": recover}
