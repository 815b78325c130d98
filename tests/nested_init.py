"""Process 1 of the emulated host: make the shared root writable, load KVM, run one job and power off."""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import termios
from pathlib import Path

MS_MOVE = 8192
SYS_INIT_MODULE = 175
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
POWER_OFF = 0x4321FEDC

libc = ctypes.CDLL(None, use_errno=True)


def check(result, what):
    if result != 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def mount(kind, target, options="", flags=0):
    os.makedirs(target, exist_ok=True)
    check(libc.mount(kind.encode(), target.encode(), kind.encode(), flags, options.encode()), f"mount {target}")


def make_root_writable():
    mount("tmpfs", "/sys", "size=90%")  # any folder will do that is sure to exist, and to hold nothing of use
    for folder in ("/sys/upper", "/sys/work"):
        os.mkdir(folder)
    mount("overlay", "/sys/root", "lowerdir=/,upperdir=/sys/upper,workdir=/sys/work")
    os.chdir("/sys/root")
    mount(".", "/", flags=MS_MOVE)
    os.chroot(".")
    for kind, target in {"proc": "/proc", "sysfs": "/sys", "devtmpfs": "/dev", "cgroup2": "/sys/fs/cgroup"}.items():
        mount(kind, target)
    mount("devpts", "/dev/pts")
    mount("tmpfs", "/dev/shm", "size=90%")
    mount("tmpfs", "/scratch", "size=90%")
    os.symlink("/proc/self/fd", "/dev/fd")


def main():
    job = json.loads(Path(sys.argv[1]).read_text())
    for module in map(Path, job["modules"]):
        check(libc.syscall(SYS_INIT_MODULE, module.read_bytes(), module.stat().st_size, b""), f"load {module.name}")
    make_root_writable()
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    subprocess.run(job["command"], env=job["env"] | {"TMPDIR": "/scratch"}, cwd=job["cwd"])
    termios.tcdrain(sys.stdout)
    libc.reboot(POWER_OFF)


if __name__ == "__main__":
    main()
