"""The same harness, with the head, each host and each API server in a network namespace of its own.

They meet on a bridge in the harness's namespace, which has the S3 server and the test, and no way out.
"""

import os
import shlex
import signal
import subprocess
import threading
from contextlib import contextmanager
from itertools import product

from tests import s3
from tests.cluster.harness import HEAD, ClusterHarness, descendants
from tests.servers import Server
from vmm.confinement import netns

BRIDGE = "203.0.113.254"
TIMEOUT = 24
"""In place of the minute that treesearch and Ray each give a silent machine."""
_OWN_PROCESSES = "unshare", "--pid", "--kill-child", "--mount-proc"
"""Or a head and a driver would take the other machines' processes for their own."""
_IMPATIENT_RAY = {
    "RAY_health_check_period_ms": 1000,
    "RAY_health_check_timeout_ms": 4000,
    "RAY_gcs_rpc_server_reconnect_timeout_s": TIMEOUT + 10,
    "RAY_raylet_liveness_self_check_interval_ms": TIMEOUT * 1000,
}


class BridgedLine(s3.Line):
    def server_bind(self):
        self.server_address = BRIDGE, 0
        super().server_bind()

    @property
    def url(self):
        return f"http://{BRIDGE}:{self.server_address[1]}"


class ApiServer(Server):
    """As in `deploy/`: a container that starts a Ray node of its own, and then becomes the server."""

    def __init__(self, data_dir, prefix, settings):
        super().__init__(data_dir)
        self._prefix, self._settings = prefix, settings
        self.log = data_dir.with_suffix(".log")

    def start(self):
        self.log.write_text("")
        return super().start(self._prefix, **self._settings)

    def stop(self, number=signal.SIGTERM):
        os.kill(descendants(self.process.pid)[1], number)
        return self.ended()

    def ended(self):
        with self.process:
            status = self.process.wait(300)
        self.client.close()
        return status

    def __exit__(self, *failure):
        if self.process and self.process.poll() is None:
            self.process.kill()
            self.process.communicate()
        super().__exit__(*failure)


class Machines(ClusterHarness):
    def __enter__(self):
        super().__enter__()
        self.lines = {}
        """Each machine's own to the S3 server."""
        self.settings["host_timeout_seconds"] = TIMEOUT
        self.settings["s3_endpoint"] = self._line("API servers").url
        return self

    def add(self, name, **settings):
        super().add(name, s3_endpoint=self._line(name).url, **settings)

    def api_server(self, name):
        """Not yet started."""
        there = self._machine(name)
        node = shlex.join(self._ray_start(name, f"--address={HEAD}", "--num-cpus=0"))
        log = self.folder / f"{name}.log"
        script = ["sh", "-c", f'exec 2>>{log}; ({node} || {node}) >&2 && exec "$@"', "sh"]
        settings = self.settings | {"host": self.addresses[name]}
        return self.enter_context(ApiServer(self.folder / name, [*there, *_OWN_PROCESSES, *script], settings))

    @contextmanager
    def partition(self, name, *others):
        """Packets between that machine and the others go to a hardware address that no one has, so none is refused."""
        pairs = [*product([name], others), *product(others, [name])]
        for here, there in pairs:
            self._ip(here, f"neighbour replace {self.addresses[there]} lladdr 02:00:00:00:00:01 dev eth0 nud permanent")
        try:
            yield
        finally:
            for here, there in pairs:
                self._ip(here, f"neighbour delete {self.addresses[there]} dev eth0")

    @contextmanager
    def unplugged(self, name):
        """Cut off from everything, the S3 server and the test included. Its own link stays up."""
        _ip(f"link set to-{name} nomaster")
        try:
            yield
        finally:
            _ip(f"link set to-{name} master bridge0")

    def _prepare(self, patch):
        self._namespaces = {}
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in _IMPATIENT_RAY.items():
            patch.setenv(name, str(value))
        _ip("link add bridge0 address 02:00:00:00:00:fe type bridge", f"address add {BRIDGE}/24 dev bridge0")
        _ip("link set bridge0 up")

    def _machine(self, name):
        self.addresses[name] = f"203.0.113.{len(self.addresses) + 1}"
        with netns.inside(None):
            held = self._namespaces[name] = netns.current()
        self.callback(os.close, held)
        path = f"/proc/{os.getpid()}/fd/{held}"
        _ip(f"link add to-{name} type veth peer name eth0 netns {path}", f"link set to-{name} master bridge0 up")
        self._ip(name, "link set lo up", f"address add {self.addresses[name]}/24 dev eth0", "link set eth0 up")
        return ["nsenter", f"--net={path}", *(_OWN_PROCESSES if name == "head" else ())]

    def _ip(self, name, *commands):
        with netns.inside(self._namespaces[name]):
            _ip(*commands)

    def _line(self, name):
        line = self.lines[name] = self.enter_context(BridgedLine(self.s3.port))
        threading.Thread(target=line.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(line.shutdown)
        return line


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
