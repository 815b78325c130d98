"""The OCI configuration of a guest. It is the same for all, since a restore must be given that of the checkpoint."""

import json

from vmm.gvisor.root_image import ENVD_COMMAND

ROOT_IMAGE, ROOT_FOLDER = "root.erofs", "root"
"""In the bundle. The folder stays empty."""

_CAPABILITIES = """
    AUDIT_CONTROL AUDIT_WRITE CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE
    LINUX_IMMUTABLE MKNOD NET_ADMIN NET_BIND_SERVICE NET_BROADCAST NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_ADMIN
    SYS_BOOT SYS_CHROOT SYS_MODULE SYS_NICE SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG
"""
"""Root's, in gVisor's kernel and not in the host's."""
_MOUNTS = {"/proc": "proc", "/sys": "sysfs", "/dev": "dev", "/dev/pts": "devpts", "/dev/shm": "tmpfs"}
_ROOT = {"source": f"/proc/self/cwd/{ROOT_IMAGE}", "type": "erofs", "overlay": "memory"}
"""So no process serves host files to the guest, and what it writes is part of a checkpoint."""


def configuration() -> str:
    capabilities = [f"CAP_{name}" for name in _CAPABILITIES.split()]
    process = {
        "args": ENVD_COMMAND,
        "cwd": "/",
        "env": ["HOME=/"],  # Or runsc reads the template's /etc/passwd to find one.
        "user": {"uid": 0, "gid": 0},
        "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
    }
    return json.dumps(
        {
            "ociVersion": "1.0.0",
            "process": process,
            "root": {"path": ROOT_FOLDER},
            "mounts": [{"destination": path, "type": kind} for path, kind in _MOUNTS.items()],
            "linux": {"namespaces": [{"type": "network", "path": "/proc/1/ns/net"}]},  # Unused without a network.
            "annotations": {f"dev.gvisor.spec.rootfs.{name}": value for name, value in _ROOT.items()},
        }
    )
