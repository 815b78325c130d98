"""What E2B's clients ask of sandboxes, in this server's terms."""

import os
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from api.e2b.common import Body, Json, parse, unsupported, untagged
from treesearch.errors import InvalidRequest
from treesearch.models.fields import Name
from treesearch.models.lifetime import Labels, SandboxOptions, Seconds, Variables
from treesearch.models.network import Network
from treesearch.sandboxes import SandboxSpec

DEFAULT_TIMEOUT = 300
_IDLE_LABEL = "treesearch.idle_after"
_EVERYWHERE = "0.0.0.0/0"
_NO_NETWORK = "allow_out needs a network, and this server has none; set TREESEARCH_NETWORK=true on it"

_Rules = Annotated[list[Name], Field(max_length=1000)]


class Hardware(Body):
    vcpus: int | None = Field(None, alias="cpuCount", ge=1, le=32)
    memory_mib: int | None = Field(None, alias="memoryMB", ge=128)

    def hardware(self) -> dict[str, int]:
        if (self.memory_mib or 0) > (most := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20):
            raise InvalidRequest(f"memoryMB: this host has only {most} MiB")
        return self.model_dump(include={"vcpus", "memory_mib"}, exclude_none=True)


class Egress(Body):
    allow_out: _Rules | None = None
    deny_out: _Rules | None = None
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    rules: Any = None
    egress_proxy: Any = None
    mask_request_host: Any = None
    https_ports: Any = None

    def network(self, available: bool) -> Network | None:
        """E2B's default is the open internet. A server without networking gives none, unless a rule insists on it."""
        for name in ("rules", "egress_proxy", "mask_request_host", "https_ports"):
            if getattr(self, name):
                raise unsupported(f"the network option {name}")
        if self.expose_localhost_ports is False:
            raise unsupported("hiding a sandbox's localhost ports")
        allow = self.allow_out or []
        deny = [_EVERYWHERE] if self.allow_internet_access is False else self.deny_out or []
        if allow and not available:
            raise InvalidRequest(_NO_NETWORK)
        network = parse(Network, {"allow": allow, "deny": deny})
        return network if available and (allow or _EVERYWHERE not in network.deny) else None

    def e2b_fields(self) -> Json:
        rules = self.model_dump(include={"allow_out", "deny_out"}, by_alias=True, exclude_none=True)
        return {"network": rules, "allowInternetAccess": self.allow_internet_access}


class AutoResume(Body):
    enabled: bool = False


class CreateSandbox(Hardware):
    template: Name = Field("base", alias="templateID")
    timeout: Seconds = DEFAULT_TIMEOUT
    metadata: Labels | None = None
    env_vars: Variables | None = None
    auto_pause: bool = False  # The SDKs leave it out to mean their documented default, "kill".
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Seconds | None = None
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    network: Egress | None = None
    iam: Any = None
    volume_mounts: Any = None

    def spec(self, project: str, networking: bool, key: str | None) -> SandboxSpec:
        for what, value in (("workload identity", self.iam), ("volumes", self.volume_mounts)):
            if value:
                raise unsupported(what)
        egress = (self.network or Egress()).model_copy(update={"allow_internet_access": self.allow_internet_access})
        options = SandboxOptions(
            timeout=max(self.timeout, DEFAULT_TIMEOUT),  # What traffic that resumes it gets.
            on_timeout="pause" if self.auto_pause else "delete",
            keep_memory=self.auto_pause_memory,
            auto_resume=bool(self.auto_resume and self.auto_resume.enabled),
            idle_after=self._idle_after(),
            retention=self.paused_retention_seconds,
            metadata=self.metadata or {},
            env=self.env_vars or {},
        )
        return SandboxSpec(
            project=project,
            source=untagged(self.template),
            options=options,
            first_timeout=self.timeout,
            network=egress.network(networking) or False,
            private=None if egress.allow_public_traffic is None else not egress.allow_public_traffic,
            e2b_fields=egress.e2b_fields(),
            key=key,
        )

    def _idle_after(self) -> float | None:
        if (seconds := (self.metadata or {}).get(_IDLE_LABEL)) is None:
            return None
        try:
            return TypeAdapter[float](Seconds).validate_python(seconds)
        except ValidationError:
            raise InvalidRequest(f"the metadata {_IDLE_LABEL} must be a number of seconds") from None


class Connect(Hardware):
    timeout: Seconds = DEFAULT_TIMEOUT
    memory: bool = True


class Timeout(Body):
    timeout: Seconds


class Retention(Body):
    paused_retention_seconds: Seconds | None = None


class CreateSnapshot(Body):
    memory: bool = True
    name: Name | None = None


class Fork(Body):
    count: int = 1
    timeout: Seconds | None = None
