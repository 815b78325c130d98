"""An ordinary user's way out: a namespace that stands in for the host, and pasta, which gives its packets sockets."""

import asyncio
import logging
import os
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Network, collapse_addresses

from pyroute2 import IPRoute

from storage.concurrency import BackgroundTasks, in_thread, race, uncancellable
from storage.stalls import Stalls
from vmm.confinement import netns, userns
from vmm.machine import MachineError
from vmm.network import rules
from vmm.network.helper import HelperLinks
from vmm.process import TIMEOUT

log = logging.getLogger(__name__)

_MIN_SECONDS_BETWEEN_STARTS = 1
_OUTPUT_BYTES = 500
_IPV4_ROUTE_CHANGES, _LOCAL_TABLE = 0x40, 255

# All of these mean the same in every release since Debian 12's.
_PASTA_OPTIONS = (
    *("--foreground", "--quiet", "--pid", "/proc/self/fd/1", "--ipv4-only", "--no-dhcp", "--dns", "none"),
    # Its AppArmor profile may forbid opening another process's namespaces, and it closes all other descriptors.
    *("--netns-only", "--netns", "/proc/self/fd/0", "--no-netns-quit", "--ns-ifname", netns.TAP),
    # By default it forwards every listening port, both ways, and leads the gateway's address to the host's loopback.
    *("--tcp-ports", "none", "--udp-ports", "none", "--tcp-ns", "none", "--udp-ns", "none", "--no-map-gw"),
    # Told all this, it copies nothing from the host, which need have no default route.
    *("--interface", "lo", "--mac-addr", "06:00:00:00:00:02", "--gateway", str(rules.PASTA)),
    *("--address", str(rules.ROUTER.ip), "--netmask", str(rules.ROUTER.netmask)),
)
# A change of AppArmor profile undoes a parent-death signal, so this ends pasta when the server's pipe closes.
_UNTIL_INPUT_ENDS = 'exec 3<&0 <"$0"; (read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-'

_OR_ROOT = "or run the server as root"
_NO_PASTA = f"pasta is missing; install the package passt (Ubuntu has it from 24.04), {_OR_ROOT}"
_NO_TUN = f"have root run `modprobe tun && chmod 666 {netns.TUN}` (a container needs that device), {_OR_ROOT}"
_PASTA_REFUSED = f"if the kernel's log shows that AppArmor or SELinux refused it, install a newer passt, {_OR_ROOT}"


@dataclass
class Outages:
    count: int = 0
    cause: str = ""
    ongoing: bool = False
    stops: Stalls = field(default_factory=Stalls)
    """When a signal kept pasta stopped, which delays packets and loses no connection."""


class Router:
    """Keeps pasta running, and only while the rules know the host's present addresses."""

    def __init__(self, pasta: str, namespace: int, owner: int, route_changes: socket.socket) -> None:
        self._namespace, self._route_changes = namespace, route_changes
        self._path, enter = netns.path(namespace), netns.as_owner(owner)
        self._command = [*enter, pasta, *_PASTA_OPTIONS]
        self.links = HelperLinks([*enter, f"--net={self._path}"])
        self.outages = Outages()

    async def supervise(self, ready: asyncio.Future[None]) -> None:
        """Until cancelled. Only a failure of the first start goes to `ready`."""
        while True:
            began = time.monotonic()
            try:
                await self._block_host_addresses()
                async with self._pasta() as pasta:
                    if ready.done():
                        self.outages.ongoing = False
                        log.info("Guests have their network again.")
                    else:
                        ready.set_result(None)
                    await self._watch(pasta)
            except Exception as error:  # Whatever it was, pasta is gone, and guests must not take the blame.
                if not ready.done():
                    ready.set_exception(MachineError(str(error)))
                    return
                if not self.outages.ongoing or str(error) != self.outages.cause:
                    log.warning("Guests have no network until pasta starts again: %s", error)
                self.outages.count += not self.outages.ongoing
                self.outages.cause, self.outages.ongoing = str(error), True
            await asyncio.sleep(began + _MIN_SECONDS_BETWEEN_STARTS - time.monotonic())

    @asynccontextmanager
    async def _pasta(self) -> AsyncIterator[asyncio.subprocess.Process]:
        pasta = await asyncio.create_subprocess_exec(
            *("sh", "-c", _UNTIL_INPUT_ENDS, self._path, *self._command),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"PATH": os.environ.get("PATH", os.defpath)},  # the server's environment holds its keys
            start_new_session=True,
        )
        assert pasta.stdin and pasta.stdout
        threading.Thread(target=self.outages.stops.follow_stops, args=(pasta.pid,), daemon=True).start()
        try:
            said = b""
            async with asyncio.timeout(TIMEOUT):
                while not (line := await pasta.stdout.readline()).strip().isdigit():  # Its process id, once ready.
                    if not line:
                        raise MachineError(f"pasta did not start ({_text(said)}); {_PASTA_REFUSED}")
                    said += line
            yield pasta
        except TimeoutError:
            raise MachineError(f"pasta did not start within {TIMEOUT:g} s") from None
        finally:
            pasta.stdin.close()
            await uncancellable(pasta.wait())

    async def _watch(self, pasta: asyncio.subprocess.Process) -> None:
        """Raises the first thing that goes wrong."""

        async def notice_end(output: asyncio.StreamReader) -> None:
            said = b""
            while more := await output.read(_OUTPUT_BYTES):
                said = (said + more)[-_OUTPUT_BYTES:]
            raise MachineError(f"pasta ended ({_text(said)})")

        async def follow_host() -> None:
            while True:
                with suppress(OSError):  # Too many changes to list are still a change.
                    await asyncio.get_running_loop().sock_recv(self._route_changes, 1)
                await self._block_host_addresses()

        assert pasta.stdout
        await race(notice_end(pasta.stdout), follow_host())

    async def _block_host_addresses(self) -> None:
        """pasta would connect to the host's addresses like any others, and the router does not know them as its own."""
        with suppress(OSError):
            while self._route_changes.recv(1):
                pass
        script = rules.for_router(await in_thread(_host_addresses), self.outages.count)
        await in_thread(self.links.load, self._namespace, script)


@asynccontextmanager
async def open_router() -> AsyncIterator[Router]:
    """Raises MachineError, with the cause and its fix, on a host that does not let this user have one."""
    if not (pasta := shutil.which("pasta")):
        raise MachineError(_NO_PASTA)
    try:
        os.close(os.open(netns.TUN, os.O_RDWR))
    except OSError as error:
        raise MachineError(f"{netns.TUN} cannot be opened ({error.strerror}); {_NO_TUN}") from error
    async with AsyncExitStack() as stack:
        stack.callback(os.close, namespace := await in_thread(_new_namespace))
        stack.callback(os.close, owner := netns.owner(namespace))
        changes = stack.enter_context(socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK))
        changes.bind((0, _IPV4_ROUTE_CHANGES))
        router = Router(pasta, namespace, owner, changes)
        stack.push_async_callback(in_thread, router.links.close)
        await in_thread(router.links.make_router)
        background, ready = BackgroundTasks(), asyncio.get_running_loop().create_future()
        stack.push_async_callback(background.drain, cancel=True)
        background.start(router.supervise(ready))
        await ready
        yield router


def _new_namespace() -> int:
    """A network namespace that a new user namespace owns."""
    command, pipe = ["unshare", "--net", "--map-root-user", "sh", "-c", "echo; read -r _"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as first:
        assert first.stdout and first.stderr
        if not first.stdout.readline():
            raise MachineError(userns.obstacle() or f"no namespace could be made: {_text(first.stderr.read())}")
        return os.open(f"/proc/{first.pid}/ns/net", os.O_RDONLY)


def _host_addresses() -> list[IPv4Network]:
    """The table of local routes also has broadcast addresses, and whole ranges that the host answers for."""
    with IPRoute() as host:
        routes = host.get_routes(family=socket.AF_INET, table=_LOCAL_TABLE)
        return list(collapse_addresses(IPv4Network((each.get("dst") or 0, each["dst_len"])) for each in routes))


def _text(said: bytes) -> str:
    return " ".join(said.decode(errors="replace").split()) or "it said nothing"
