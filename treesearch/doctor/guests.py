"""Steps in guests, for checks to build on. A command that fails is a failed check."""

from treesearch import Client, Node, Observation, Sandbox
from treesearch.doctor.findings import require

_TIMEOUT = 300

# State that only a true snapshot keeps: a sum in a live process's memory, and a file that was never synced.
_COUNTER = (
    "mkfifo /ask /tell; : > /log; exec 3<>/ask 4<>/tell; "
    "(sum=0; while read n <&3; do sum=$((sum + n)); echo $sum >&4; done) > /dev/null 2>&1 &"
)


def output(seen: Observation | None) -> str:
    assert seen
    require(not seen.timed_out, f"a command in the guest did not end within {_TIMEOUT} s")
    require(not seen.exit_code, f"a command in the guest ended with status {seen.exit_code}: {seen.stderr[-300:]}")
    return seen.stdout.strip()


def steps(node: Node, *commands: str) -> list[Node]:
    """Siblings, one for each command."""
    children = node.expand(commands, timeout=_TIMEOUT)
    for child in children:
        output(child.observation)
    return children


def run_in_fork(node: Node, command: str) -> str:
    return output(steps(node, command)[0].observation)


def run(box: Sandbox, command: str) -> str:
    return output(box.run(command, timeout=_TIMEOUT))


def counter_node(client: Client) -> Node:
    """A node of a new tree, in which a process waits for `add`."""
    return steps(client.tree().root, _COUNTER)[0]


def add(number: int) -> str:
    """A command that adds to the process's sum and to the file, and prints both."""
    return f'echo {number} > /ask; read sum < /tell; printf +{number} >> /log; read -r log < /log; echo "$sum=$log"'


def require_sum(found: str, numbers: list[int], where: str) -> None:
    wanted = f"{sum(numbers)}={''.join(f'+{number}' for number in numbers)}"
    require(found == wanted, f"{where}, a live process and its file gave {found[:100]!r} and not {wanted!r}")


def fork(client: Client) -> str:
    [child] = steps(client.tree().root, "echo forked > /proof")
    require(child.read("/proof") == b"forked\n", "a fork lost its parent's file")
    return "a guest was forked, captured and read back"
