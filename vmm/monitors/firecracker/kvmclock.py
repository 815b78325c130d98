"""Keeps an older Firecracker from advancing a restored guest's monotonic clock by the age of its snapshot.

KVM does that if the saved `kvm_clock_data` has the flag KVM_CLOCK_REALTIME. From 1.14.4, but for 1.15.0, Firecracker
clears the flag as it loads. For the releases before, it is cleared here, in the device state.
"""

import re
from functools import lru_cache

_REALTIME = 4
# Up to 1.14, each of KVM's structures is stored whole after its length. The clock (48) precedes the first PIC (520).
_CLOCK_FLAGS = re.compile(rb"\x30\0{7}.{8}(.)\0{7}.{16}\0{16}\x08\x02\0{6}", re.DOTALL)
_CRC64_JONES = 0x95AC9329AC4BC9B5


def without_realtime(state: bytes) -> bytes:
    found = _CLOCK_FLAGS.search(state)
    if not found or not state[at := found.start(1)] & _REALTIME:
        return state
    body, checksum = bytearray(state[:-8]), int.from_bytes(state[-8:], "little")
    body[at] ^= _REALTIME
    return bytes(body) + (checksum ^ _checksum_change(len(body) - at)).to_bytes(8, "little")


@lru_cache
def _checksum_change(distance: int) -> int:
    """A CRC is linear, so what the flag adds depends only on its distance from the end. Damage stays detectable."""
    change = _REALTIME
    for _ in range(8 * distance):
        change = change >> 1 ^ (_CRC64_JONES if change & 1 else 0)
    return change
