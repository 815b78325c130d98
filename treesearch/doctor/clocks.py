"""Time in a guest. The wall clock follows the host's, and monotonic time stands still while a node lies idle."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from treesearch import Client, Node
from treesearch.doctor.findings import Inconclusive, require
from treesearch.doctor.guests import output, run, steps

_SLEEP = 86400
_READ_CLOCKS = "date +%s.%N; grep -A1 -e '^now at' -e hrtimer_wakeup /proc/timer_list"
_SLACK = 0.5
_MIN_IDLE, _MAX_IDLE = 3.0, 90.0
_TICKER = "while :; do date +%s.%N >> /ticks; sleep 0.2; done > /dev/null 2>&1 & until [ -s /ticks ]; do :; done"
_LATER_TICKS = (
    "n=$(wc -l < /ticks); for _ in $(seq 50); do [ $(wc -l < /ticks) -gt $((n + 1)) ] && break; sleep 0.2; done; "
    "cat /ticks"
)


@dataclass
class _Reading:
    start: str
    wall_error: float
    """Seconds by which the guest's date lay outside the time of the call."""
    monotonic: float
    sleep_left: float
    ran: float
    """The longest that its VM can have run for this step."""


class Clocks:
    """Three checks of one node, which lies idle with a `sleep` in the background and is then forked in each way."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def wall(self) -> str:
        _, forks, idle = self._readings
        for fork in forks:
            require(abs(fork.wall_error) < _SLACK, f"a {fork.start} fork's date is off by {fork.wall_error:+.1f} s")
        return f"each fork had the host's date at its first command, after {idle:.0f} s idle"

    def monotonic(self) -> str:
        return self._require_frozen("monotonic time went on by", lambda reading: reading.monotonic)

    def timers(self) -> str:
        require(self._readings[0].sleep_left, "the guest's kernel lists no timer for a background sleep")
        return self._require_frozen("a background sleep lost", lambda reading: -reading.sleep_left)

    def _require_frozen(self, what: str, value: Callable[[_Reading], float]) -> str:
        parent, forks, idle = self._readings
        passed = [(fork, value(fork) - value(parent), parent.ran + fork.ran + _SLACK) for fork in forks]
        figures = ", ".join(f"{seconds:.1f} s ({fork.start})" for fork, seconds, _ in passed)
        seen = f"after {idle:.0f} s idle, {what} {figures}"
        for _, seconds, limit in passed:
            require(-_SLACK < seconds < limit, f"{seen}; the fork with {seconds:.1f} s had run for under {limit:.1f} s")
        if max(limit for *_, limit in passed) > 2 * idle:
            raise Inconclusive(f"{seen}, but the steps took too long to tell idle time from their own")
        return seen

    @cached_property
    def _readings(self) -> tuple[_Reading, list[_Reading], float]:
        [sleeping] = steps(self._client.tree().root, f"sleep {_SLEEP} > /dev/null 2>&1 & sleep 0.2; {_READ_CLOCKS}")
        node, parent = _read(sleeping)
        began = time.monotonic()
        node.warm()
        warming = time.monotonic() - began
        time.sleep(idle := min(max(_MIN_IDLE, 2 * (parent.ran + warming)), _MAX_IDLE))
        # In turn they take the node's own VM, the warmed one and a new one, where the server still has the first two.
        forks = [_read(node)[1] for _ in range(3)]
        for fork in forks:
            fork.ran += warming * (fork is forks[1] or fork.start == "warmed")
        return parent, forks, idle


def _read(node: Node) -> tuple[Node, _Reading]:
    before = time.time()
    [child] = steps(node, _READ_CLOCKS)
    after, printed = time.time(), output(child.observation)
    [now] = re.findall(r"now at (\d+)", printed)
    left = [int(each) / 1e9 for each in re.findall(r"\[in (\d+) to", printed)]
    sleep_left = max((each for each in left if _SLEEP / 2 < each <= _SLEEP), default=0)
    error = _seconds_outside(float(printed.split()[0]), before, after)
    return child, _Reading(child.timings.start, error, int(now) / 1e9, sleep_left, after - before)


def _seconds_outside(moment: float, before: float, after: float) -> float:
    return moment - min(max(moment, before), after)


def pause(client: Client) -> str:
    """An idle sandbox is stopped and let go again with no capture between, which some monitors have not survived."""
    with client.tree().root.branch()[0] as box:
        began = time.monotonic()
        run(box, _TICKER)
        idle = min(max(_MIN_IDLE, 3 * (time.monotonic() - began)), _MAX_IDLE)
        box.update(idle_after=0)
        time.sleep(idle)
        box.update(idle_after=None)
        before = time.time()
        date = float(run(box, "date +%s.%N"))
        error = _seconds_outside(date, before, time.time())
        require(abs(error) < _SLACK, f"after a pause, the guest's date is off by {error:+.1f} s")
        ticks = [float(tick) for tick in run(box, _LATER_TICKS).split()]
    require(ticks[-1] > date, "a background process did not go on after a pause")
    gap = max(later - earlier for earlier, later in pairwise(ticks))
    require(gap > idle / 2, f"a sandbox that was idle for {idle:.0f} s was never paused")
    return f"the guest stood still for {gap:.0f} s, then answered with the right date, and its process went on"
