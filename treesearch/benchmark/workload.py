"""The commands that measure a fork itself. One counts only if the child shows a number from its parent's memory."""

import secrets
import shlex

from treesearch import TreesearchError

SECRET = secrets.randbelow(10**9)

START = (
    "mkfifo /tmp/ask /tmp/tell; exec 3<>/tmp/ask 4<>/tmp/tell; "
    f"(n={SECRET}; while read line <&3; do echo $n >&4; done) > /dev/null 2>&1 < /dev/null &"
)
PROVE = "echo > /tmp/ask; read n < /tmp/tell; echo $n"
PROOF = f"{SECRET}\n"

_FILL = "import random, time\nheap = [random.randbytes(1 << 20) for _ in range({mib})]\n"
_WRITE_FILES = """
with open("/loaded", "wb") as file:
    for _ in range(100):
        file.write(random.randbytes(1 << 20))
"""
_WRITE_DIRECTLY = """
import mmap, os, random
block, file = mmap.mmap(-1, 1 << 20), os.open("/a", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
for _ in range({mib}):
    block[:] = random.randbytes(1 << 20)
    os.write(file, block)
"""


def _left_running(program: str) -> str:
    """Returns when the program has come to its end, where it then stays."""
    program = shlex.quote(program + "print(flush=True)\ntime.sleep(10**7)")
    return f"mkfifo /tmp/done; python3 -Sc {program} > /tmp/done 2> /dev/null < /dev/null & read line < /tmp/done"


LOAD = _left_running(_FILL.format(mib=200) + _WRITE_FILES) + " && sync"
"""200 MiB of random heap in a live process, and 100 MiB of written files."""

ALLOCATE_AND_EXIT = f"python3 -c {shlex.quote(_FILL.format(mib=200) + 'print(sum(map(len, heap)) >> 20)')}"


def dirty(where: str, mib: int) -> str:
    """Fill that much memory or, going round the guest's page cache, that much disk.

    The bytes are random and stay in use, since a capture would leave out what is repeated or freed.
    """
    if where == "memory":
        return f"{_left_running(_FILL.format(mib=mib))} && {{ {PROVE}; }}"
    return f"python3 -Sc {shlex.quote(_WRITE_DIRECTLY.format(mib=mib))} && {{ {PROVE}; }}"


def require_proof(output: str) -> None:
    if output.strip() != str(SECRET):
        raise TreesearchError(f"a child did not have its parent's state: it printed {output[:200]!r}")
