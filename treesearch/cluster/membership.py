"""Which hosts there are. Ray knows who is alive, and restarts actors; this keeps one attached on each of its nodes."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from storage.concurrency import BackgroundTasks, gather_all
from treesearch.cluster.actor import ActorConfig, WorkerActor
from treesearch.cluster.attachment import Attachment, outcome
from treesearch.cluster.handle import WorkerHandle
from treesearch.errors import HostLost, TreesearchError, Unreachable
from treesearch.models.records import HostState
from vmm.compatibility import Compatibility, incompatibility
from vmm.probe.choice import StoredSnapshots

log = logging.getLogger(__name__)

RESOURCE = "treesearch"
"""A Ray node that has it is a host."""
_LOOK_SECONDS, _RETRY_SECONDS, _REMEMBER_SECONDS = 1, 5, 600
_REJOIN = "start Ray here again, and then this server"
_CALLS_AT_ONCE = 100_000
"""The Worker has a queue of its own, and each open stream is a call that waits."""


@dataclass
class Member:
    id: str
    name: str
    host: WorkerHandle | None = None
    compatibilities: list[Compatibility] | None = None
    """As last known."""
    draining: bool = False
    problem: str | None = None
    down: bool = False
    left: float | None = None

    @property
    def state(self) -> HostState:
        if not (host := self.host) or host.gone.is_set():
            return "down" if self.down or self.host else "starting"
        if self.draining:
            return "draining" if host.vms or host.working or host.unsent else "drained"
        return "ready"


class Membership:
    def __init__(self, background: BackgroundTasks) -> None:
        """The hosts are let go when those tasks are cancelled."""
        self._background = background
        self.all: dict[str, Member] = {}
        self._actor: Any = ray.remote(WorkerActor)
        self._changed = asyncio.Event()
        self._attaching: dict[str, asyncio.Task[None]] = {}
        self._looking = ThreadPoolExecutor(1)  # In an outage of the repository, the loop's threads may all be waiting.

    def attached(self) -> list[WorkerHandle]:
        return [each.host for each in self.all.values() if each.host and not each.host.gone.is_set()]

    def ready(self) -> list[WorkerHandle]:
        return [each.host for each in self.all.values() if each.host and each.state == "ready"]

    def are_starting(self) -> bool:
        return any(each.state == "starting" for each in self.all.values())

    def one_may_come(self, needed: Compatibility) -> bool:
        """Whether a host is starting, or one that could restore such a snapshot is down while its node lives."""
        down = [each.compatibilities for each in self.all.values() if each.state == "down" and not each.left]
        return self.are_starting() or any(each and not incompatibility(each, needed) for each in down)

    async def broadcast(self, method: str, *arguments: Any) -> list[Any]:
        """Call every host, and return the answers of those that live to give one."""
        answers = []

        async def ask(host: WorkerHandle) -> None:
            with suppress(HostLost):
                answers.append(await host.call(method, *arguments))

        await gather_all(*map(ask, self.attached()))
        return answers

    async def change(self) -> None:
        await self._changed.wait()

    def announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self, config: ActorConfig, server: str, stored: Callable[[], StoredSnapshots]) -> NoReturn:
        """Raises `Unreachable` if this process loses its place in the Ray cluster. The hosts stay attached even so."""
        self._config, self._server, self._stored = config, server, stored
        self._timeout = config.settings["host_timeout_seconds"]
        own = ray.get_runtime_context().get_node_id()
        while True:
            # Hosts live on for a minute without a head. What is left of that is the time to pause their sandboxes in.
            nodes = [node for node in await self._nodes(patience=self._timeout / 3) if node["Alive"]]
            if not any(node["NodeID"] == own for node in nodes):
                raise Unreachable(f"this machine has left the Ray cluster; {_REJOIN}")
            self._update({node["NodeID"][:12]: node for node in nodes if node["Resources"].get(RESOURCE)})
            await asyncio.sleep(_LOOK_SECONDS)

    async def _nodes(self, patience: float) -> list[dict[str, Any]]:
        """It counts looks, since time in which this process stood still is no silence of the head's."""
        asking = None
        for _ in range(math.ceil(patience / _LOOK_SECONDS)):
            asking = asking or asyncio.wrap_future(self._looking.submit(ray.nodes))
            if (await asyncio.wait([asking], timeout=_LOOK_SECONDS))[0]:
                try:
                    return list(asking.result())
                except Exception as error:
                    log.warning("Ray does not list its nodes: %s", error)
                    asking = None
                    await asyncio.sleep(_LOOK_SECONDS)
        raise Unreachable(f"Ray's head has not answered for {patience:g} s; {_REJOIN}")

    def _update(self, nodes: dict[str, dict[str, Any]]) -> None:
        for id in nodes.keys() - self._attaching.keys():
            node = nodes[id]
            named = node["NodeName"] != node["NodeManagerAddress"]
            self.all[id] = Member(id, node["NodeName" if named else "NodeManagerHostname"])
            self._attaching[id] = self._background.start(self._keep_attached(self.all[id], node))
        for id, member in list(self.all.items()):
            if id not in nodes and not member.left:
                self._attaching.pop(id).cancel()
                member.left = time.monotonic()
                self._fail(member, "it has left the Ray cluster")
            elif member.left and time.monotonic() - member.left > _REMEMBER_SECONDS:
                del self.all[id]

    async def _keep_attached(self, member: Member, node: dict[str, Any]) -> None:
        options = {
            "name": member.id,
            "get_if_exists": True,
            "lifetime": "detached",
            "max_restarts": -1,
            "max_concurrency": _CALLS_AT_ONCE,
            "num_cpus": 0,
            "enable_task_events": False,
            "runtime_env": {"env_vars": {"RAY_USE_UVLOOP": "0"}},  # The loop that a Worker is tested on.
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        }
        while True:
            try:
                actor = await asyncio.to_thread(self._actor.options(**options).remote, member.id, self._config)
                await self._serve(member, actor, node["Resources"].get("CPU") or 1)
            except Exception as error:
                self._fail(member, _cause(error))
                await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, member: Member, actor: Any, cpus: float) -> None:
        live_call = actor.live.remote()
        attachment = Attachment(actor, live_call.hex(), member.name)
        try:
            member.problem = member.problem or "its Worker is starting, or still serves another API server"
            if await _attach(actor, live_call) != self._config:
                log.info("Restarting the Worker of host %s, whose settings or release differ", member.name)
                await asyncio.to_thread(ray.kill, actor)
                return
            self._background.start(attachment.send_heartbeats(live_call, self._timeout))
            info = await attachment.call("start", self._server, self._stored())
            if member.draining:
                await attachment.call("mark_draining", True)
            member.compatibilities = info.compatibilities
            member.host = WorkerHandle(member.id, cpus, attachment, info, unsent=info.unsent)
            member.draining, member.problem, member.down = member.draining or info.draining, None, False
            log.info("Host %s has joined, with %s", member.name, info.compatibilities[0].monitor)
            self.announce()
            await attachment.gone.wait()
            self._fail(member, attachment.problem)
        finally:
            attachment.end("this API server has let it go")
            ray.cancel(live_call)

    def _fail(self, member: Member, problem: str) -> None:
        if not member.down:
            log.warning("Host %s is down: %s", member.name, problem)
        if member.host:
            member.host.attachment.end(problem)
        member.host, member.problem, member.down = None, problem, True
        self.announce()


async def _attach(actor: Any, live_call: "ray.ObjectRef[None]") -> object:
    """The actor's configuration, or None if its release has classes that this one lacks.

    Ray then knows no arguments for its methods, or cannot unpickle what they return.
    """
    with suppress(TypeError, ray.exceptions.RaySystemError):
        return await outcome(actor.attach.remote([live_call]))
    return None


def _cause(error: Exception) -> str:
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return "its Worker does not answer"
    if "Can't get attribute" in str(error):  # It lacks a class of this release.
        return "it has another release of treesearch than the API server; install the same"
    # Ray's other messages hold a traceback, which ends with the cause.
    return str(error) if isinstance(error, TreesearchError) else str(error).strip().rpartition("\n")[2]
