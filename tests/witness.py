"""State that only a true snapshot keeps: a counter in a process's memory, and file writes that were never synced."""

START = (
    "mkfifo /ask /tell; : > /log; exec 3<>/ask 4<>/tell; "
    "(n=0; while read step <&3; do n=$((n + step)); echo $n >&4; done) &"
)
LOOK = 'echo 0 > /ask; read n < /tell; read -r log < /log; echo "$n$log"'


def bump(step):
    """Adds to the counter and to the log, and prints both."""
    return f"echo {step} > /ask; read n < /tell; printf ,%s {step} >> /log; {LOOK}"


def after(*steps):
    """What `LOOK` or the last `bump` prints after these steps."""
    return f"{sum(steps)}{''.join(f',{step}' for step in steps)}\n"


def started(node):
    [child] = node.expand([START])
    assert child.observation.exit_code == 0, child.observation
    return child


def seen_from(node):
    """What a new fork of the node finds."""
    [box] = node.branch()
    with box:
        return box.run(LOOK).stdout
