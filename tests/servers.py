"""Real servers and commands, run as a user runs them."""

import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import treesearch
from storage import linux
from storage.formats.byte_source import File
from storage.remote.reader import plain_size
from vmm.process import tethered

COMMAND = str(Path(sys.executable).with_name("treesearch"))
RUNTIME = os.environ.get("TREESEARCH_RUNTIME", "vm")
"""The default of every server in this run. tests/test_gvisor.py runs tests again with another."""


def cli(*arguments, client=None, env=None, **options):
    address = {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key} if client else {}
    environment = os.environ | address | (env or {})
    return subprocess.run([COMMAND, *map(str, arguments)], env=environment, capture_output=True, text=True, **options)


class Server:
    """`treesearch serve` on one data directory. It can be stopped or killed, and started again."""

    def __init__(self, data_dir):
        self.data_dir, self.process, self.client = data_dir, None, None

    def start(self, prefix=(), **settings):
        """`prefix` is a command to run it under. Returns a client."""
        env = os.environ | {f"TREESEARCH_{name.upper()}": str(value) for name, value in settings.items()}
        command = [*prefix, COMMAND, "serve", "--data-dir", str(self.data_dir), "--port", str(settings.get("port", 0))]
        self.process = subprocess.Popen(tethered(command), env=env, stdout=subprocess.PIPE, text=True)
        # Ray prints its own notices there too.
        url = re.search(r"https?://\S+", next((line for line in self.process.stdout if "Serving " in line), ""))
        assert url, "the server did not start"
        self.client = treesearch.Client(url[0], settings.get("api_key") or (self.data_dir / "api-key").read_text())
        return self.client

    def stop(self, number=signal.SIGTERM):
        with self.process, closing(self.client):
            self.process.send_signal(number)
            return self.process.wait()

    def kill(self):
        self.stop(signal.SIGKILL)

    def blobs(self):
        return {path.name: path for path in (self.data_dir / "store" / "blobs").iterdir()}

    def stored_bytes(self):
        """What its files hold, before compression."""
        return sum(plain_size(File(path), name) for name, path in self.blobs().items() if not path.is_symlink())

    def disk_bytes(self):
        """What they take after it."""
        self.wait_for_compression()
        return sum(path.stat().st_size for path in self.blobs().values() if not path.is_symlink())

    def wait_for_compression(self):
        if self.process and self.process.poll() is None:
            wait_for_compression(self.data_dir)

    def processes(self):
        """Its monitors and its disk server, by process id, whether or not it still lives."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            try:
                command = (process / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
                if f"{self.data_dir}/run" in f"{command} {os.readlink(process / 'cwd')}":
                    found[int(process.name)] = command
            except OSError:
                continue
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process and self.process.poll() is None:
            self.stop()
        shutil.rmtree(self.data_dir, ignore_errors=True)


def wait_for_compression(data_dir):
    """Until the server that is using it has compressed all that it will."""
    deadline = time.monotonic() + 300
    while waiting := os.listdir(Path(data_dir, "store/to-compress")):
        assert time.monotonic() < deadline, f"{waiting} were never compressed"
        time.sleep(0.02)


def open_process(pid):
    """`os.pidfd_open`, which conda's Pythons and many of uv's were built without."""
    return linux.call("syscall", 434, pid, 0)


def wait_for_exit(pids):
    for pid in pids:
        with suppress(ProcessLookupError), open(open_process(pid)) as process:
            assert select.select([process], [], [], 120)[0], f"process {pid} lives on"


def keeps_hot_vms(client):
    """Firecracker, which `auto` takes where KVM works, keeps one for too short a time to count on."""
    return client.server()["monitor"] != "firecracker"
