"""A real Ray cluster and a real S3 server, in a network namespace with no way out.

Ray probes cloud metadata addresses whatever it is told, so it must never be started anywhere else.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest

from tests import s3
from tests.servers import Server, wait_for_exit
from vmm.confinement import netns
from vmm.process import tethered

RAY = str(Path(sys.executable).with_name("ray"))
HEAD = "203.0.113.1:6379"
"""Each node has an address of its own, on the namespace's loopback."""
_QUIET_RAY = {
    "PYTHONUNBUFFERED": "1",
    "RAY_raylet_start_wait_time_s": "60",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",
}


def until(look, what, seconds=300):
    """For states that have no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.1)
    return found


def descendants(pid):
    children = []
    for listed in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += map(int, listed.read_text().split())
    return [pid, *(each for child in children for each in descendants(child))]


class ClusterHarness(ExitStack):
    """While it is open this thread, and all that it starts, is in the namespace."""

    def __enter__(self):
        if os.geteuid():
            pytest.skip("making a network namespace needs root")
        s3.seaweedfs()  # While there is still a network to fetch it over.
        with ExitStack() as stack:
            # Beside the cache for its hard links, and short for Ray's sockets.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ts", dir="/var/tmp")))
            stack.enter_context(netns.inside(None))
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            assert not subprocess.check_output(["ip", "route"])
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            s3.isolate(patch)
            for name, value in (
                _QUIET_RAY | {"RAY_TMPDIR": str(self.folder), "RAY_AUTH_TOKEN": secrets.token_hex()}
            ).items():
                patch.setenv(name, value)
            (self.folder / "s3").mkdir()
            self.nodes, self.addresses, self._commands = {}, {}, {}
            self._prepare(patch)
            stack.callback(self._stop_nodes)
            self._ray("head", "--head", "--port=6379", "--include-dashboard=false", "--num-cpus=1")
            self.s3 = stack.enter_context(s3.S3Server(self.folder / "s3"))
            self.line = stack.enter_context(s3.line_to(self.s3.port))
            self.settings = self.s3.settings() | {"ray": HEAD}
            self.server = stack.enter_context(Server(self.folder / "server"))
            self.push(stack.pop_all())
        return self

    @property
    def client(self):
        return self.server.client

    def start(self, **settings):
        return self.server.start(**self.settings | settings)

    def add(self, name, cpus=1, **settings):
        """A host with a data folder of its own. Its Worker starts in the background."""
        env = {f"TREESEARCH_{key.upper()}": str(value) for key, value in settings.items()}
        env["TREESEARCH_DATA_DIR"] = str(self.folder / name)
        options = f"--address={HEAD}", f"--node-name={name}", f"--num-cpus={cpus}", '--resources={"treesearch": 1}'
        self._ray(name, *options, env=env)

    def kill(self, name):
        """As a power cut would: every process at once, and its disk is never seen again."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            pids = descendants(self.nodes[name].pid)
            for pid in pids:
                with suppress(ProcessLookupError):
                    if b"read -r _" not in _command(pid):  # Its cgroups' janitor must outlive it.
                        os.kill(pid, number)
        wait_for_exit(pids)
        self.nodes[name].wait()
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def host(self, name):
        """One that has joined again is listed twice for a while."""
        named = [host for host in self.client.hosts() if host.name == name]
        return min(named, key=lambda host: host.state == "down", default=None)

    def await_state(self, name, state):
        return until(lambda: (host := self.host(name)) and host.state == state and host, f"{name} is {state}")

    def only(self, *names):
        """Send all new work to these hosts."""
        for name in names:
            self.client.undrain(until(partial(self.host, name), f"{name} is listed").id)
            self.await_state(name, "ready")
        for host in self.client.hosts():
            if host.name not in names and host.state == "ready":
                self.client.drain(host.id)

    def _prepare(self, patch):
        """Before any node starts."""

    def _machine(self, name):
        """Give it an address, and return what runs a command there."""
        self.addresses[name] = f"203.0.113.{len(self.addresses) + 1}"
        subprocess.run(["ip", "address", "add", f"{self.addresses[name]}/32", "dev", "lo"], check=True)
        return []

    def _ray_start(self, name, *options):
        command = [RAY, "start", "--disable-usage-stats", f"--node-ip-address={self.addresses[name]}", *options]
        # Left to choose their ports, Ray's agents must report them within a time that a busy machine can miss.
        agents = "dashboard-agent-grpc", "dashboard-agent-listen", "runtime-env-agent", "metrics-export"
        command += [f"--{agent}-port={7000 + 10 * len(self.addresses) + number}" for number, agent in enumerate(agents)]
        return [*command, f"--object-store-memory={128 << 20}"]

    def _ray(self, name, *options, env=None):
        self._commands[name] = [*self._machine(name), *self._ray_start(name, "--block", *options)], env or {}
        self.start_node(name)

    def start_node(self, name):
        """Once it has ended, this starts it again, as systemd or Kubernetes would."""
        command, env = self._commands[name]
        log = self.folder / f"{name}.log"

        def spawn():
            with log.open("w") as file:
                self.nodes[name] = subprocess.Popen(tethered(command), env=os.environ | env, stdout=file, stderr=file)

        def is_up():
            ended, said = self.nodes[name].poll(), log.read_text()
            if ended and "timed out during startup" in said:  # Ray gives its agents 15 s, however busy the machine.
                return spawn()
            assert ended is None, said
            return "Ray runtime started" in said

        spawn()
        until(is_up, f"Ray's node {name} is up")  # Two that start together take the same name for their sockets.

    def _stop_nodes(self):
        for name, process in reversed(self.nodes.items()):
            if process.poll() is None:
                self.kill(name)


def _command(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""
