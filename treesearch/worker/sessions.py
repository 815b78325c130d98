"""How a shell and Python are driven as sessions. envd/guest/sessions.py describes their descriptors."""

import secrets
from importlib.resources import files
from typing import Any

from treesearch.actions import Session

# Only an interactive shell outlives an interrupt or a syntax error. Its prompts go to its own stderr, which is unread.
_SHELL = "command -v bash >/dev/null && HISTFILE= exec bash --norc --noediting -i +m; exec sh -i +m"
_PYTHON = files(__package__).joinpath("python_session.py").read_text()


def arguments(action: Session) -> dict[str, Any]:
    """Those of envd's `session` operation."""
    token, seed = secrets.token_hex(4), action.seed
    if action.session == "python":
        argv, script = ["python3", "-u", "-c", _PYTHON], action.input
        begin, recover = f"{token} {'' if seed is None else seed}\n", ""
    else:
        argv, script = ["/bin/sh", "-c", _SHELL], action.input + "\n"
        seeding = "" if seed is None else f"RANDOM={seed}; export TREESEARCH_SEED={seed} PYTHONHASHSEED={seed}; "
        # An interrupt drops the rest of the line, so the report is then asked for again.
        recover = f"\\command echo {token} $? >&7\n"
        begin = f"{seeding}. /dev/fd/8 8<&5 </dev/null 2>&6 5<&- 6>&- 7>&-; {recover}"
    name = f"{action.session} session {action.name!r}"
    return {"name": name, "argv": argv, "script": script.encode(), "token": token, "begin": begin, "recover": recover}
