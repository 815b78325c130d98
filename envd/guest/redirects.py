"""Leading connections for one TCP port of loopback to another, with the kernel's table of address translations."""

import socket
import struct

_SET_REPLACE = 64
_HOOKS_OF_NAT = 0b11011
"""PREROUTING, INPUT, OUTPUT and POSTROUTING. There is no FORWARD between the second and the third."""
_ACCEPT = -2
_PORT_GIVEN = 2


def install(family: int, ports: dict[int, int]) -> None:
    """Replace the table with one that redirects each key to its value."""
    accept = _rule(family, b"", _extension(b"", struct.pack("i", _ACCEPT)))
    redirects = b"".join(_redirect(family, *pair) for pair in ports.items())
    rules = accept * 2 + redirects + accept * 2
    output, after = 2 * len(accept), 2 * len(accept) + len(redirects)
    starts, policies = ((0, len(accept), 0, at, after + len(accept)) for at in (output, after))
    header = struct.pack("32s3I5I5IIQ", b"nat", _HOOKS_OF_NAT, 4 + len(ports), len(rules), *starts, *policies, 0, 0)
    with socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_TCP) as control:
        level = socket.IPPROTO_IP if family == socket.AF_INET else socket.IPPROTO_IPV6
        control.setsockopt(level, _SET_REPLACE, header + rules)


def _redirect(family: int, port: int, to: int) -> bytes:
    match = _extension(b"tcp", struct.pack("4H4x", 0, 65535, port, port))
    span = struct.pack("II8x", 1, _PORT_GIVEN) if family == socket.AF_INET else struct.pack("I32x", _PORT_GIVEN)
    return _rule(family, match, _extension(b"REDIRECT", span + struct.pack(">HH", to, to)))


def _rule(family: int, match: bytes, target: bytes) -> bytes:
    """With a match it is for TCP to loopback, and without one for every packet."""
    if family == socket.AF_INET:
        packets, size = struct.pack("4x4s4x4s64xH2x", b"\x7f", b"\xff", socket.IPPROTO_TCP), 112
    else:
        address, mask, has_protocol = socket.inet_pton(family, "::1"), b"\xff" * 16, 1
        packets, size = struct.pack("16x16s16x16s64xHxB4x", address, mask, socket.IPPROTO_TCP, has_protocol), 168
    offsets = struct.pack("4xHH", size + len(match), size + len(match) + len(target))
    return ((packets if match else bytes(len(packets))) + offsets).ljust(size, b"\0") + match + target


def _extension(name: bytes, data: bytes) -> bytes:
    data += bytes(-len(data) % 8)
    return struct.pack("H30s", 32 + len(data), name) + data
