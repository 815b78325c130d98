"""Reading a grader's output for what it lacked."""

import re

DOWNLOAD = "a download"
_RUNNERS = {"uv", "uvx", "pytest", "pip", "pip3", "python", "python3", DOWNLOAD}
"""What graders themselves run on, so an instruction that names one does not make it the agent's to supply."""

_PROGRAM = re.compile(r"([^\s:]+): (?:command not found|not found$)", re.M)
_BY_PATH = re.compile(r"([^\s:/'‘]+)['’]?: (?:No such file or directory|bad interpreter)")  # noqa: RUF001
_MODULE = re.compile(r"No module named '?([\w-]+)")
_NO_NETWORK = re.compile(
    r"Could not resolve (host|proxy)|Temporary failure (in name resolution|resolving)|Network is unreachable"
    r"|dns error|failed to lookup address|EAI_AGAIN|Name or service not known",
    re.I,
)
_TESTS_RAN = re.compile(r"^=* ?\d+ (failed|passed)\b.* in [\d.]+s", re.M)

RUN_AND_REPORT_MISSING = """
command_not_found_handle() {
    echo "$1: command not found" >> /logs/verifier/.not-found
    echo "$1: command not found" >&2
    return 127
}
export -f command_not_found_handle
/tests/test.sh 2>&1
status=$?
[ -f /logs/verifier/.not-found ] && echo "$(< /logs/verifier/.not-found)" >&2
exit $status
"""
"""Runs the tests, and names the commands that were not found even if the tests hide their errors."""


def missing(output: str) -> dict[str, str]:
    """Each program or module that was not found, or `DOWNLOAD`, with the line that says so."""
    found: dict[str, str] = {}
    for line in (line[:1000].strip() for line in ([] if _TESTS_RAN.search(output) else output.splitlines())):
        names = [*_PROGRAM.findall(line), *_MODULE.findall(line), *_RUNNERS.intersection(_BY_PATH.findall(line))]
        for name in names + [DOWNLOAD] * bool(_NO_NETWORK.search(line)):
            found.setdefault(name.rpartition("/")[2], line[:200])
    return found


def not_asked_for(lacking: dict[str, str], instruction: str) -> dict[str, str]:
    """Without what the instruction names, which the agent may be meant to make or install."""
    return {
        name: line
        for name, line in lacking.items()
        if name in _RUNNERS or not re.search(rf"(?<!\w){re.escape(name)}(?!\w)", instruction, re.I)
    }
