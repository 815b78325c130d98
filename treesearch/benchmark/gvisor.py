"""gVisor, the fastest peer that needs no KVM, running the same commands on the same files."""

import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treesearch.benchmark.timing import ContenderUnavailable, Sample, timed
from treesearch.benchmark.workload import PROVE, START, require_proof
from vmm import bootimage
from vmm.bootimage import debian, tools
from vmm.bootimage.cache import cached

_FLAGS = "--platform=systrap", "--overlay2=root:memory", "--network=none", "--ignore-cgroups"


class Gvisor:
    def __init__(self, folder: Path) -> None:
        if os.geteuid():
            raise ContenderUnavailable("gVisor checkpoints only as root")
        self._folder, self._runsc = folder, _runsc()
        (folder / "rootfs").mkdir(parents=True, exist_ok=True)
        disk = bootimage.base_disk(bootimage.cache_dir(), print)
        tools.run([tools.find("debugfs", "e2fsprogs"), "-R", f'rdump / "{folder}/rootfs"', disk])

    def make(self, *lines: str) -> Path:
        """A bundle, with its checkpoint. The lines run in process 1, since a restore ends what `exec` started."""
        (bundle := self._folder / uuid.uuid4().hex).mkdir()
        script = "\n".join([START, *lines, "touch /tmp/ready; exec sleep infinity"])
        process = {"args": ["sh", "-c", script], "cwd": "/", "env": ["PATH=/usr/bin"], "user": {"uid": 0, "gid": 0}}
        mounts = [{"destination": "/proc", "type": "proc"}, {"destination": "/tmp", "type": "tmpfs"}]
        root = {"path": str(self._folder / "rootfs")}
        specification = {"ociVersion": "1.0.0", "process": process, "root": root, "mounts": mounts}
        (bundle / "config.json").write_text(json.dumps(specification))
        with self._container() as name:
            self._run("run", "-detach", "-bundle", bundle, name)
            self._run("exec", name, "/bin/sh", "-c", "until [ -e /tmp/ready ]; do sleep 0.1; done")
            self._checkpoint(name).rename(bundle / "image")
        return bundle

    def step(self, bundle: Path, line: str = PROVE) -> Sample:
        """Its checkpoint is not synced to disk, which is in its favour."""
        sample = Sample()
        with self._container() as name, timed(sample, "ms"):
            with timed(sample, "restore_ms"):
                self._run("restore", "-detach", "-image-path", bundle / "image", "-bundle", bundle, name)
            with timed(sample, "run_ms"):
                require_proof(self._run("exec", name, "/bin/sh", "-c", line))
            with timed(sample, "capture_ms"):
                child = self._checkpoint(name)
        sample["bytes"] = sum(file.stat().st_size for file in child.iterdir())
        shutil.rmtree(child)
        return sample

    def _checkpoint(self, name: str) -> Path:
        self._run("checkpoint", "-compression=none", "-image-path", image := self._folder / name, name)
        return image

    @contextmanager
    def _container(self) -> Iterator[str]:
        name = uuid.uuid4().hex
        try:
            yield name
        finally:
            self._run("delete", "-force", name)

    def _run(self, *arguments: str | Path) -> str:
        # A file, since a container that outlives the command would hold a pipe open.
        with (self._folder / "output").open("w+") as output:
            command = [self._runsc, f"--root={self._folder}/state", *_FLAGS, *arguments]
            failed = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            output.seek(0)
            if failed:
                raise ContenderUnavailable(f"runsc {arguments[0]} failed: {output.read()[-500:]}")
            return output.read()


def _runsc() -> Path:
    """From the same Debian release as the guest, since older ones lack these flags."""

    def build(result: Path) -> None:
        archive = result.with_suffix(".tar")
        debian.bootstrap(archive, ["--variant=extract", "--include=runsc"], "gVisor", print)
        tools.run([tools.find("tar", "tar"), "-xf", archive, "-C", result.parent, "./usr/bin/runsc"])
        (result.parent / "usr/bin/runsc").rename(result)

    try:
        return cached(bootimage.cache_dir(), "runsc", debian.SUITE, build, print)
    except bootimage.BuildError as error:
        raise ContenderUnavailable(str(error)) from error
