"""What envd has gained since the first release. A node keeps the envd that it booted with, so it may lack any of it."""

import re

from envd.protocol import Refused

ADDED: dict[str, str] = {
    "session.cwd": "starting a session while the default folder is unusable",
    "session.user": "starting a session while the default user is unusable",
    "drop_cold_cache": "giving cold file cache back to the host",
    "limit_memory": "holding a guest on gVisor to its memory",
    "discard_input": "interrupting a terminal whose input is full",
    "reserve": "hiding a grader from running processes",
    "written_folders": "comparing only the folders that were written to",
    **dict.fromkeys(("extents", "fill"), "copying a sparse file"),
    **dict.fromkeys(("listening", "listen", "accept", "shutdown"), "grading with `ports`"),
    **dict.fromkeys(("open_relay", "start_agent", "held_call", "begin_step", "end_step"), "running an agent"),
    **dict.fromkeys(("next_call", "call_state", "end_call"), "running an agent"),
}
"""Each new `operation` or `operation.argument`, with the feature that needs it, named as a user knows it."""

# Every envd so far refuses an argument that it does not know in Python's own words.
_UNKNOWN_ARGUMENT = re.compile(r"\w+\(\) got an unexpected keyword argument '(\w+)'")


class Outdated(Refused):
    """The guest's envd is too old for the request, and has done none of it."""


def refusal(operation: str, code: str, message: str) -> Refused:
    """The error that envd's refusal of `operation` stands for."""
    if code == "ENAMETOOLONG" and not message.endswith("too long"):  # envd cuts a long message off before its reason.
        return Refused(code, f"{message[:200]}…: File name too long: a path is limited to 4,095 bytes")
    if code == "ENOSYS" and "has no operation" in message:
        lacking = operation
    elif code == "EINVAL" and (unknown := _UNKNOWN_ARGUMENT.match(message)):
        lacking = f"{operation}.{unknown[1]}"
    else:
        return Refused(code, message)
    return Outdated(code, f"{ADDED.get(lacking, f'`{lacking}`')} needs a newer envd than this guest has")
