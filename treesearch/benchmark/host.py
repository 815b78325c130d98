"""The bare host as a contender: the template's own programs, with no sandbox and no snapshots."""

import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from treesearch.benchmark.cpu import CpuClock
from treesearch.benchmark.runner import Result, Runner, Step, grading_line, reward_in
from treesearch.benchmark.shell import Shell
from treesearch.benchmark.template import VARIABLES, WORKDIR
from vmm.bootimage import tools


class HostRunner(Runner[Path]):
    """A shell in a chroot of the template's files. A state is a copy of WORKDIR, and copying is not counted."""

    def __init__(self, cpu: CpuClock, shell: Shell, root: Path, folder: Path) -> None:
        super().__init__(cpu)
        self._shell, self._folder, self._workdir = shell, folder, root / WORKDIR[1:]
        self._first = self._save()
        self._current: Path | None = self._first
        shell.require(f"cd {shlex.quote(str(root))} && mount --rbind /dev dev && mount --rbind /proc proc")
        shell.send(shlex.join(["exec", tools.find("chroot", "coreutils"), ".", "env", "-i", *VARIABLES, "bash"]))
        shell.require("true")

    def _template(self) -> Path:
        return self._first

    def _step(self, state: Path, step: Step) -> Result[Path]:
        exit_code, output = self._run(state, step.line, step.session)
        self._current = self._save()
        return Result(self._current, exit_code, output, restored=False)

    def _grade(self, state: Path, tests: Mapping[str, str]) -> float | None:
        return reward_in(self._run(state, grading_line(tests))[1])

    def _stored_bytes(self) -> int:
        return 0

    def _discard(self, states: Sequence[Path]) -> None:
        for state in states:
            shutil.rmtree(state)

    def _run(self, state: Path, line: str, session: bool = False) -> tuple[int, str]:
        self._check_out(state)
        self._current = None
        with self._call():
            return self._shell.run(line if session else f"(cd {WORKDIR}; exec sh -c {shlex.quote(line)})")

    def _check_out(self, state: Path) -> None:
        if state != self._current:
            shutil.rmtree(self._workdir)
            shutil.copytree(state, self._workdir, symlinks=True)
            self._current = state

    def _save(self) -> Path:
        state = Path(tempfile.mkdtemp(dir=self._folder))
        shutil.copytree(self._workdir, state, symlinks=True, dirs_exist_ok=True)
        return state
