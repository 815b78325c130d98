"""What is known of Firecracker's releases. docs/monitors.md lists them."""

Version = tuple[int, ...]

OLDEST = (1, 12)
FIRST_WITH_SAFE_BALLOON = (1, 16, 2)
"""Before it, a restored guest can use its balloon to read and write the monitor's memory: CVE-2026-122192."""
HANGING = (1, 16, 0), (1, 16, 1)
"""After a pause with no snapshot, their vsock waits for ever for the guest to acknowledge a reset."""


def numbers(version: str) -> Version:
    return tuple(map(int, version.split(".")))


def defect(version: str) -> str | None:
    """Why no guest is booted on that release, and what to use instead."""
    if numbers(version) in HANGING:
        return f"Firecracker {version} never reaches a guest again after a pause: use 1.16.2 or later"
    if numbers(version) < OLDEST:
        return f"Firecracker {version} is too old: use {'.'.join(map(str, OLDEST))} or later"
    return None
