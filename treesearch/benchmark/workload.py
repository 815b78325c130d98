"""What every contender runs. A step counts only once the child has shown a number held in its parent's memory."""

import secrets
import shlex

from treesearch import TreesearchError

SECRET = secrets.randbelow(10**9)

START = (
    "mkfifo /tmp/ask /tmp/tell; exec 3<>/tmp/ask 4<>/tmp/tell; "
    f"(n={SECRET}; while read line <&3; do echo $n >&4; done) > /dev/null 2>&1 < /dev/null &"
)
PROVE = "echo > /tmp/ask; read n < /tmp/tell; echo $n"

_LOAD = """
import random, time
heap = [random.randbytes(1 << 20) for _ in range(200)]
with open("/loaded", "wb") as file:
    for _ in range(100):
        file.write(random.randbytes(1 << 20))
print(flush=True)
time.sleep(10**7)
"""
LOAD = (
    f"mkfifo /tmp/loaded; python3 -c {shlex.quote(_LOAD)} > /tmp/loaded 2> /dev/null < /dev/null & "
    "read line < /tmp/loaded && sync"
)
"""200 MiB of random heap in a live process, and 100 MiB of written files."""

COMPUTE = "python3 -c 'sum(i * i for i in range(3_000_000))'; " + PROVE


_DIRTY = {
    "memory": "held = [bytearray(block) for _ in range({mib})]",
    "disk": "to = os.open('/a', os.O_RDWR | os.O_CREAT | os.O_DIRECT); [os.write(to, block) for _ in range({mib})]",
}


def dirty(where: str, mib: int) -> str:
    """Fill that much memory or, going round the guest's page cache, that much disk."""
    block = "import mmap, os\nblock = mmap.mmap(-1, 1 << 20)\nblock.write(os.urandom(1 << 20))\n"
    return f"python3 -Sc {shlex.quote(block + _DIRTY[where].format(mib=mib))} && {{ {PROVE}; }}"


def require_proof(output: str) -> None:
    if output.strip() != str(SECRET):
        raise TreesearchError(f"a child did not have its parent's state: it printed {output[:200]!r}")
