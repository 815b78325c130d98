"""Plain gVisor as a contender: `runsc restore`, `exec` and `checkpoint`, in the fastest way that we know."""

import json
import shlex
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from treesearch.benchmark.cpu import CpuClock
from treesearch.benchmark.runner import Result, Runner, Step, grading_line, reward_in
from treesearch.benchmark.shell import Shell
from treesearch.benchmark.template import VARIABLES, WORKDIR
from treesearch.benchmark.timing import Sample, timed
from treesearch.benchmark.workload import PROOF, PROVE

_FLAGS = "--platform=systrap --network=none --ignore-cgroups"

# A restore ends whatever `exec` started, so process 1 is the shell that stays.
_SESSION = """
mkfifo /tmp/input /tmp/output; exec 8<> /tmp/input 9<> /tmp/output; : > /tmp/ready
while read -r line <&8; do eval "$line" >&9 2>&9; echo "exit $?" >&9; done
"""
_ASK = 'echo {} > /tmp/input; while read -r line; do case $line in exit*) $line; esac; echo "$line"; done < /tmp/output'


class RunscRunner(Runner[str]):
    """A state is a checkpoint's name. They are kept on tmpfs, uncompressed and never synced, which is in its favour.

    `setup` runs in process 1 before the first checkpoint.
    """

    def __init__(self, cpu: CpuClock, shell: Shell, runsc: Path, image: Path, folder: Path, setup: str = "") -> None:
        super().__init__(cpu)
        self._shell, self._program = shell, f"{shlex.quote(str(runsc))} --root=state {_FLAGS}"
        self._containers: list[str] = []
        self._hot: dict[str, str] = {}
        """The containers that are still in the state of a checkpoint, by its name."""
        self._phases = Sample()
        specification = shlex.quote(json.dumps(_specification(image, setup)))
        place = shlex.quote(str(folder))
        shell.require(f"mount -t tmpfs runsc {place} && cd {place} && mkdir root checkpoints")
        shell.require(f"printf %s {specification} > config.json")
        name = self._start("run")
        shell.require(self._exec(name, "until [ -e /tmp/ready ]; do sleep 0.1; done"))
        self._first = self._checkpoint(name)

    def prove(self) -> Sample:
        """One trivial step from the first checkpoint, with its phases."""
        sample = self.measure(self._first, [Step(PROVE, PROOF)])
        return sample | self._phases

    def _template(self) -> str:
        return self._first

    def _step(self, state: str, step: Step) -> Result[str]:
        line = _ASK.format(shlex.quote(step.line)) if step.session else step.line
        restored = state not in self._hot
        with self._call():
            with timed(self._phases, "restore_ms"):
                name = self._fork(state)
            with timed(self._phases, "run_ms"):
                exit_code, output = self._shell.run(self._exec(name, line))
            with timed(self._phases, "capture_ms"):
                return Result(self._checkpoint(name), exit_code, output, restored)

    def _grade(self, state: str, tests: Mapping[str, str]) -> float | None:
        with self._call():
            return reward_in(self._shell.run(self._exec(self._fork(state), grading_line(tests)))[1])

    def _settle(self) -> None:
        """`runsc delete` is slow, and these need only be killed."""
        self._hot.clear()
        while self._containers:
            self._shell.require(f"{self._program} kill {self._containers.pop()} KILL")
        super()._settle()

    def _stored_bytes(self) -> int:
        return int(self._shell.require("du -s --block-size=1 checkpoints").split()[0])

    def _discard(self, states: Sequence[str]) -> None:
        self._shell.require(f"rm -r {' '.join(f'checkpoints/{state}' for state in states)} state/*")

    def _fork(self, state: str) -> str:
        return self._hot.pop(state, None) or self._start(f"restore -image-path checkpoints/{state}")

    def _start(self, command: str) -> str:
        self._containers.append(name := uuid.uuid4().hex)
        self._shell.require(f"{self._program} {command} -detach {name} &> log || ! cat log")
        return name

    def _exec(self, name: str, line: str) -> str:
        return f"{self._program} exec {name} /bin/sh -c {shlex.quote(line)}"

    def _checkpoint(self, name: str) -> str:
        state, options = uuid.uuid4().hex, "-compression=none -exclude-committed-zero-pages -leave-running"
        self._shell.require(f"{self._program} checkpoint {options} -image-path checkpoints/{state} {name}")
        self._hot[state] = name
        return state


def _specification(image: Path, setup: str) -> dict[str, object]:
    process = {"args": ["bash", "-c", setup + _SESSION], "cwd": WORKDIR, "env": VARIABLES, "user": {"uid": 0, "gid": 0}}
    root = {"source": str(image), "type": "erofs", "overlay": "memory"}
    return {
        "ociVersion": "1.0.0",
        "process": process,
        "root": {"path": "root"},
        "mounts": [{"destination": "/proc", "type": "proc"}, {"destination": "/tmp", "type": "tmpfs"}],
        "annotations": {f"dev.gvisor.spec.rootfs.{name}": value for name, value in root.items()},
    }
