"""Running a command as an ordinary user, with the devices that distributions give one. The host's stay as they are."""

import os
import stat
import subprocess
import sys
from pathlib import Path

from storage import linux
from vmm.bootimage import cache_dir

NOBODY = 65534
DEVICES = "/dev/net/tun", "/dev/fuse", "/dev/kvm"


def as_nobody(home, folders=(), devices=DEVICES):
    """What to put before the command. It can reach `folders` and `home`, which has its `cache`, and open `devices`."""
    return [sys.executable, __file__, str(home), ":".join(map(str, folders)), ":".join(devices)]


def may_make_namespaces():
    """Not on Ubuntu 24.04 and later, as they come."""
    trial = ["unshare", "--net", "--map-root-user", "true"]
    return not subprocess.run(trial, user=NOBODY, group=NOBODY, cwd="/", capture_output=True).returncode


def give_away(folder):
    subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", folder], check=True)


def reveal(folders):
    """In this thread's own mounts, put an open folder in place of each closed one above `folders`."""
    opened = {folder: os.open(folder, os.O_PATH) for folder in sorted(folders)}
    for folder, descriptor in opened.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
                linux.mount("tmpfs", parent, "tmpfs", options="mode=755")
        if not folder.exists():
            subprocess.run(["mkdir", "-p", folder], umask=0o022, check=True)
            linux.mount(f"/proc/thread-self/fd/{descriptor}", folder, flags=linux.BIND)
        os.close(descriptor)


def main(home, folders, devices, *command):
    linux.own_mounts()
    cache = cache_dir()
    needed = sys.base_prefix, sys.prefix, Path(__file__).parents[2], cache, home, *filter(None, folders.split(":"))
    reveal({Path(each).resolve() for each in needed})
    linux.mount(Path(home, "cache"), cache, flags=linux.BIND)  # At the same path, since what is in it is found by that.
    (nodes := Path(home, "dev")).mkdir(exist_ok=True)
    linux.mount("tmpfs", nodes, "tmpfs")
    for device in filter(Path.exists, map(Path, DEVICES)):
        os.mknod(node := nodes / device.name, stat.S_IFCHR, device.stat().st_rdev)
        node.chmod(0o666 if str(device) in devices.split(":") else 0o600)
        linux.mount(node, device, flags=linux.BIND)
    os.chdir(home)
    os.environ.update(HOME=home, TREESEARCH_CACHE_DIR=str(cache))
    user = f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"
    os.execvp("setpriv", ["setpriv", *user, "--pdeathsig=KILL", *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
