"""The grader of every converted task. It runs in the guest, and prints the reward.

With `--files` it prints the files that it would compare, from which the converter makes expected.json.
"""

import json
import os
import stat
import sys

SYSTEM = {"bin", "boot", "dev", "etc", "home", "lib", "lib64", "media", "opt", "proc", "root", "run", "sbin", "srv"}
IGNORED = SYSTEM | {"sys", "usr", "var", "tmp", "lost+found", "logs", "tests", "solution"}
MAX_BYTES = 1 << 16


def files(varying):
    """Each path outside the system's folders, with all but its times. Each build gives `varying` other bytes."""
    waiting = [f"/{name}" for name in os.listdir("/") if name not in IGNORED]
    while waiting:
        status = os.lstat(path := waiting.pop())
        content = None
        if stat.S_ISLNK(status.st_mode):
            content = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        elif stat.S_ISREG(status.st_mode) and path not in varying:
            with open(path, "rb") as file:
                content = [status.st_nlink, status.st_size, file.read(MAX_BYTES).decode("latin-1")]
        yield path, [status.st_mode, status.st_uid, status.st_gid, content]
        if stat.S_ISDIR(status.st_mode):
            waiting += [f"{path}/{name}" for name in os.listdir(path)]


def lines(output, ordered):
    found = [line.rstrip() for line in output.rstrip().split("\n")]
    return found if ordered else sorted(found)


def last_output():
    """Only the last command that printed anything counts, and all of what it printed."""
    with open("/logs/agent/trajectory.json", "rb") as file:
        steps = json.load(file)["steps"]
    for step in reversed(steps):
        for result in reversed((step.get("observation") or {}).get("results", [])):
            # A result with no `extra`, such as a format error, is of no command.
            if "extra" in result and (output := result["extra"].get("stdout", result["content"])):
                return output
    return ""


def mistake(expected):
    if expected["output"] and lines(last_output(), expected["ordered"]) != expected["output"]:
        return "The last output is not the answer."
    missing = dict(expected["files"])
    for path, found in files(expected["varying"]):  # The first difference ends it, however much the agent has written.
        if missing.pop(path, None) != found:
            return f"{path!a} is not as it should be."
    return f"{min(missing)!a} is missing." if missing else None


if __name__ == "__main__":
    if sys.argv[1:2] == ["--files"]:
        print(json.dumps(dict(files(sys.argv[2:]))))
    else:
        with open("/tests/expected.json", "rb") as file:
            wrong = mistake(json.load(file))
        print(wrong or "Solved.", file=sys.stderr)
        print(0 if wrong else 1)
