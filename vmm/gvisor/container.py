"""One gVisor container, driven through runsc's command line, which stays alike from release to release.

runsc leaves its sandbox running in the background, and finds it again by its process id. So all of its commands run in
a process namespace of the container's own, whose process 1 is a shell that takes them from a FIFO. Everything in there
ends with that shell, and the shell ends with the server.

runsc takes 15 ms to start, so pausing and resuming, which have no arguments, go straight to the sandbox's own socket.
"""

import asyncio
import errno
import json
import os
import re
import select
import signal
import socket
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from envd.connection import Pipes
from storage import linux
from storage.concurrency import in_thread, uncancellable
from storage.space import allocated
from storage.stalls import HEARTBEAT
from vmm import process
from vmm.confinement import netns
from vmm.confinement.cgroups import Cgroup
from vmm.gvisor import spec
from vmm.gvisor.runsc import UNSHARE, Runsc
from vmm.machine import MachineConfig, MachineError, MachineGone, MachineStalled
from vmm.process import MonitorProcess, tethered, with_console
from vmm.runtime import Unsupported

_FLAGS = "--root=state", "--platform=systrap", "--ignore-cgroups", "--panic-log=panic", "--net-raw"
"""Raw sockets are those of the guest's own network stack, as in a VM. envd needs one to redirect a grader's ports."""
_WITH_NETWORK = "--network=sandbox", "--net-disconnect-ok"
"""A checkpoint cannot hold a connection to the outside. It resets them, even in the guest that runs on."""
# The first line comes once the process is in its cgroup, so that no child starts outside. If the host runs out of
# memory, it is to end a guest and not the server.
_ENTER = 'exec 3<commands 4>statuses; echo 1000 > /proc/self/oom_score_adj; read -r _ <&3 && exec "$@"'
# runsc tells the guest that it has as much memory as /proc/meminfo says. And it takes a namespace that has the settings
# in net/core for the host's own, which it refuses, though recent kernels show them in every namespace.
# Its own records are kept in memory, so that a full disk cannot cost a guest its life.
_SERVE = """
mount --no-mtab --bind meminfo /proc/meminfo
case "$*" in *--network=sandbox*) mount --no-mtab --bind root /proc/sys/net/core; esac
mount --no-mtab --types tmpfs tmpfs state
"$@" create --pid-file pid guest <to-envd >from-envd 3<&- 4>&-
while printf '%s %.1000s' $? "$said" >&4 && read -r line <&3; do said=$("$@" $line guest 2>&1 3<&- 4>&-); done
"""
_BYTES_A_SECOND = 4 << 20
"""A checkpoint or a restore that is slower than this has hung."""
_BUSY_SHARE, _MAX_WAITS = 0.02, 10
"""Unless it takes that much of a core, as it does to save many processes. Then it gets its time again."""
_EXIT_GRACE = 1.0
_CANNOT_SAVE = re.compile(r"encoding error: (.* does not support save/restore[^.:\n]*)")


class Container:
    """Created, then started or restored, then checkpointed, paused and resumed any number of times, then killed."""

    process: MonitorProcess

    def __init__(self, folder: Path) -> None:
        """`folder` is its bundle, and holds the root image. The caller removes it once the container is killed."""
        self.folder = folder
        self._descriptors = ExitStack()
        self._turn = asyncio.Lock()
        self._lost = False
        self._idle = False

    async def create(
        self,
        runsc: Runsc,
        config: MachineConfig,
        cgroup: Cgroup,
        network: int | None = None,
        cores: Collection[int] = (),
    ) -> None:
        """It takes over the interfaces of the namespace `network`. With `cores`, it runs only on those."""
        (self.folder / "meminfo").write_text(f"MemTotal: {config.memory_mib << 10} kB\n")
        for name in (spec.ROOT_FOLDER, "state"):
            (self.folder / name).mkdir()
        (self.folder / "config.json").write_text(spec.configuration())
        self._commands, self._statuses = self._fifo("commands", os.O_RDWR), self._fifo("statuses", os.O_RDWR)
        self._pipes = Pipes(self._fifo("from-envd", os.O_RDONLY), self._fifo("to-envd", os.O_RDWR))
        flags = *_FLAGS, *runsc.flags, *(_WITH_NETWORK if network else ["--network=none"])
        serve = ["sh", "-c", _SERVE, "sh", str(runsc.program), *flags]

        def command(held: ExitStack) -> list[str]:
            unshare = [*netns.join_as_root(network, held), *UNSHARE] if network else runsc.unshare
            return tethered(["sh", "-c", _ENTER, "sh", *unshare, *serve])

        self.process = await MonitorProcess.start(command, self.folder, (), huge_pages=False)
        await in_thread(cgroup.admit, self.process.pid)
        if cores:
            os.sched_setaffinity(self.process.pid, cores)
        await self._run("create a sandbox", "")

    @property
    def alive(self) -> bool:
        if self._lost or self.process.ended.is_set():
            return False
        (poller := select.poll()).register(self._pipes.reading, select.POLLHUP)
        return not poller.poll(0)  # Only the sandbox holds the other end.

    def set_idle(self, idle: bool) -> None:
        """gVisor's kernel wakes 2,500 times a second even with nothing to do, so an idle one is stopped by a signal.

        It must be paused, or have yet to start. Its next command continues it.
        """
        self.process.set_idle(idle)
        if idle != self._idle:
            self._idle = idle
            with suppress(OSError):  # It has ended.
                linux.signal_process(self._sandbox, signal.SIGSTOP if idle else signal.SIGCONT)

    async def follow_stops(self) -> None:
        """Until cancelled, record when a signal has the sandbox stopped. Only its parent could wait for that."""
        while True:
            await asyncio.sleep(HEARTBEAT)
            if self._stopped:
                with self.process.stalls.during():
                    while self._stopped:
                        await asyncio.sleep(HEARTBEAT)

    async def start(self) -> None:
        await self._run("start the guest", "start")

    async def restore(self, checkpoint: str, size: int) -> None:
        """`checkpoint` is a folder in the bundle."""
        await self._run("restore the guest", f"restore --detach --image-path {checkpoint}", size)

    async def checkpoint(self, name: str) -> None:
        """Write a new folder in the bundle. The guest then runs on, unless it was paused."""
        options = "--compression=none --exclude-committed-zero-pages --leave-running"
        await self._run("checkpoint the guest", f"checkpoint {options} --image-path {name}", self.memory_bytes())

    async def pause(self) -> None:
        await self._call("pause the guest", "containerManager.Pause")

    async def resume(self) -> None:
        await self._call("resume the guest", "containerManager.Resume")

    async def connect(self) -> Pipes:
        if not self.alive:
            raise self._failure("reach envd", "its sandbox has ended", MachineGone)
        return self._pipes

    def memory_bytes(self) -> int:
        """What the guest's processes and the files that it has written take together."""
        with suppress(OSError, ValueError):  # It has ended.
            return allocated(self._memory_file)
        return 0

    def resident_bytes(self) -> int:
        """Blocks."""
        with suppress(OSError, IndexError):
            own = int((self._sandbox / "status").read_text().partition("\nRssAnon:")[2].split()[0]) << 10
            return own + self.memory_bytes()
        return 0

    def explain(self, message: str) -> str:
        """With what the guest, runsc and a crash of gVisor's kernel have printed."""
        panic = ""
        with suppress(OSError), (self.folder / "panic").open(errors="replace") as file:
            panic = "".join(file.read(process.CONSOLE_BYTES).splitlines(keepends=True)[:12])
        return with_console(message, self.process.console() + panic)

    async def kill(self) -> None:
        """Safe to repeat."""
        was_lost, self._lost = self._lost, True
        with self._descriptors:
            if not hasattr(self, "process"):
                return
            # When the shell exits by itself, `unshare` outlasts all of the namespace, which leaves the cgroup empty.
            if not (was_lost or self._turn.locked()):
                self._descriptors.close()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.process.ended.wait(), 10 * _EXIT_GRACE)
            await self.process.kill()
            async with self._turn:
                pass

    @property
    def _stopped(self) -> bool:
        return self._stat()[:1] == [b"T"]

    def _cpu_seconds(self) -> float:
        return sum(map(int, self._stat()[11:13])) / os.sysconf("SC_CLK_TCK")

    def _stat(self) -> list[bytes]:
        """The sandbox's fields, from its state on. There are none unless it exists."""
        with suppress(OSError):
            return (self._sandbox / "stat").read_bytes().rpartition(b") ")[2].split()
        return []

    @cached_property
    def _sandbox(self) -> Path:
        return Path(f"/proc/{self.process.pid}/root/proc", (self.folder / "pid").read_text().strip())

    @cached_property
    def _memory_file(self) -> Path:
        """A restore makes a second one and leaves the first empty, so ask only once the guest runs."""
        sizes = {}
        for descriptor in (self._sandbox / "fd").iterdir():
            with suppress(FileNotFoundError):
                if os.readlink(descriptor).startswith("/memfd:runsc-memory"):
                    sizes[descriptor] = allocated(descriptor)
        return max(sizes, key=sizes.__getitem__)

    def _fifo(self, name: str, mode: int) -> int:
        os.mkfifo(self.folder / name, 0o600)
        descriptor = os.open(self.folder / name, mode | os.O_NONBLOCK)
        self._descriptors.callback(os.close, descriptor)
        return descriptor

    async def _run(self, task: str, line: str, size: int = 0) -> None:
        """A command cannot be taken back, so a cancelled caller waits for its end."""
        async with self._turn:
            self._wake(task)
            os.write(self._commands, f"{line}\n".encode())
            reply = await uncancellable(self._reply(task, self._statuses, process.TIMEOUT + size / _BYTES_A_SECOND))
            status, _, said = reply.partition(" ")
            if status == "0":
                return
            if "no space left on device" in said or "disk quota exceeded" in said:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if refusal := _CANNOT_SAVE.search(said):
                raise Unsupported(f'gVisor cannot save this guest: {refusal[1]}. Close it, or use runtime="vm"')
            await self._readable(self._pipes.reading, _EXIT_GRACE)  # A sandbox that crashes hangs up on runsc first.
            raise self._failure(task, said or "runsc failed", MachineError if self.alive or not line else MachineGone)

    async def _call(self, task: str, method: str) -> None:
        async with self._turn:
            self._wake(task)
            with socket.socket(socket.AF_UNIX) as control, suppress(ConnectionError, FileNotFoundError):
                control.setblocking(False)
                control.connect(f"/proc/{self.process.pid}/cwd/state/runsc-guest.sock")
                control.sendall(json.dumps({"method": method, "arg": None}).encode())
                if reply := await uncancellable(self._reply(task, control.fileno(), process.TIMEOUT)):
                    if not (answer := json.loads(reply))["success"]:
                        raise self._failure(task, answer["err"], MachineError)
                    return
            self._lost = True
            raise self._failure(task, "its sandbox has ended", MachineGone)

    def _wake(self, task: str) -> None:
        if not self.alive:
            raise self._failure(task, "its sandbox has ended", MachineGone)
        self.set_idle(False)

    async def _reply(self, task: str, descriptor: int, timeout: float) -> str:
        waited = 0.0
        for _ in range(_MAX_WAITS):
            used = self._cpu_seconds()
            if await self._readable(descriptor, timeout):
                return os.read(descriptor, select.PIPE_BUF).decode(errors="replace")
            waited += timeout
            if self._cpu_seconds() - used < _BUSY_SHARE * timeout:
                break
        self._lost = True
        if self.process.ended.is_set():
            raise self._failure(task, self.process.ending, MachineGone)
        raise self._failure(task, f"no answer in {waited:.0f} s", MachineStalled)

    async def _readable(self, descriptor: int, timeout: float) -> bool:
        """It gives up early if the container's processes end."""
        loop, ready, deadline = asyncio.get_running_loop(), asyncio.Event(), asyncio.timeout(timeout)
        loop.add_reader(watched := os.dup(descriptor), ready.set)  # envd's client may be watching the original.
        try:
            with suppress(TimeoutError):
                async with deadline:
                    self.process.deadlines.add(deadline)
                    if not self.process.ended.is_set():
                        await ready.wait()
        finally:
            self.process.deadlines.discard(deadline)
            loop.remove_reader(watched)
            os.close(watched)
        return ready.is_set()

    def _failure(self, task: str, cause: str, kind: type[MachineError]) -> MachineError:
        return kind(self.explain(f"gVisor could not {task}: {cause}"))
