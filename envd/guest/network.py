"""The guest's network interfaces, which are the same in every guest. The host decides what they reach."""

import fcntl
import os
import socket
import struct
from contextlib import suppress

GUEST, GATEWAY, NETMASK = "169.254.0.21", "169.254.0.22", "255.255.255.252"

_NIC = b"eth0"
_SIOCADDRT, _SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x890B, 0x8914, 0x8916, 0x891C
_IFF_UP, _RTF_UP_GATEWAY = 1, 3
_RESOLV_CONF = "/etc/resolv.conf"

_SETTINGS = {
    "ipv6/conf/eth0/disable_ipv6": "1",  # Or an idle guest asks for routers for ever.
    # With no network, a connection fails after one second.
    "ipv4/neigh/eth0/retrans_time_ms": "200",
    "ipv4/neigh/eth0/mcast_solicit": "5",
    "ipv4/neigh/eth0/ucast_solicit": "5",
    # And after a few more in a snapshot that was taken with one.
    "ipv4/neigh/eth0/base_reachable_time_ms": "2000",
    "ipv4/neigh/eth0/delay_first_probe_time": "1",
}


def bring_up() -> None:
    for name, value in _SETTINGS.items():
        with suppress(OSError), open(f"/proc/sys/net/{name}", "w") as setting:
            setting.write(value)
    for step in (_configure_interfaces, write_resolv_conf):
        try:
            step()
        except OSError as error:  # A user's kernel may have no driver, and a disk may be full.
            print(f"envd: the network is not set up: {error}")


def _configure_interfaces() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))  # First: there may be no other.
        fcntl.ioctl(control, _SIOCSIFADDR, struct.pack("16s24s", _NIC, _address(GUEST)))
        fcntl.ioctl(control, _SIOCSIFNETMASK, struct.pack("16s24s", _NIC, _address(NETMASK)))
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", _NIC, _IFF_UP))
        anywhere = _address("0.0.0.0")
        route = struct.pack("8x16s16s16sH62x", anywhere, _address(GATEWAY), anywhere, _RTF_UP_GATEWAY)
        fcntl.ioctl(control, _SIOCADDRT, route)


def write_resolv_conf() -> None:
    os.makedirs("/etc", exist_ok=True)
    with suppress(FileNotFoundError):
        os.unlink(_RESOLV_CONF)  # Often a link to a service that does not run here.
    with open(_RESOLV_CONF, "w") as file:
        file.write(f"nameserver {GATEWAY}\n")


def _address(text: str) -> bytes:
    return struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(text))
