"""task.toml, with the names and the defaults that Harbor gives it."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from treesearch.errors import InvalidRequest
from treesearch.local_files import read_text
from treesearch.models.actions import Environment, GuestPath
from treesearch.models.network import Destination

NetworkSetting = dict[str, list[str]] | bool

_FROM_HOST = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_MIB = {"G": 1024, "M": 1, "K": 1 / 1024}

Lowercase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
User = Annotated[str | None, BeforeValidator(lambda value: str(value) if type(value) is int else value or None)]
Seconds = Annotated[float, Field(gt=0)]
Count = Annotated[int | None, Field(ge=0)]


class TomlTable(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class NetworkTable(TomlTable):
    network_mode: Annotated[Literal["public", "no-network", "allowlist"] | None, Lowercase] = None
    allowed_hosts: list[Destination] | None = None

    @model_validator(mode="after")
    def _lists_only_if_asked(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('allowed_hosts needs network_mode = "allowlist"')
        return self

    def network(self, inherited: NetworkSetting) -> NetworkSetting:
        if self.network_mode is None:
            return inherited
        if self.allowed_hosts:  # Guests have no IPv6.
            return {"allow": [host for host in self.allowed_hosts if ":" not in host], "deny": ["0.0.0.0/0"]}
        return self.network_mode == "public"


class HealthcheckTable(TomlTable):
    command: str = Field(min_length=1)
    interval_sec: float = Field(5, ge=0)
    timeout_sec: float = Field(30, ge=0)
    start_period_sec: float = Field(0, ge=0)
    retries: int = Field(3, ge=0)


class EnvironmentTable(NetworkTable):
    docker_image: str | None = Field(None, pattern=r"^([A-Za-z0-9][A-Za-z0-9_.:@/+-]*)?$")
    build_timeout_sec: Seconds = 600
    os: Annotated[Literal["linux", "windows"], Lowercase] = "linux"
    cpus: float | None = Field(None, ge=0)
    memory_mb: Count = None
    storage_mb: Count = None
    gpus: Count = None
    tpu: dict[str, Any] | None = None
    mcp_servers: list[Any] = Field(default_factory=list)
    skills_dir: str | None = None
    env: Environment = Field(default_factory=dict)
    healthcheck: HealthcheckTable | None = None
    workdir: Annotated[GuestPath | None, BeforeValidator(lambda path: path or None)] = None
    allow_internet: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _older_sizes(cls, table: Any) -> Any:
        for name in ("memory", "storage") if isinstance(table, dict) else ():
            if name in table:
                if not (size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([GMK])", str(table[name]).strip().upper())):
                    raise ValueError(f'{name} = {table[name]!r} is no size; write "2G", or {name}_mb = 2048')
                table = {f"{name}_mb": (mib := int(float(size[1]) * _MIB[size[2]]))} | table
                if table[f"{name}_mb"] != mib:
                    raise ValueError(f"{name} and {name}_mb disagree; keep only {name}_mb")
        return table


class AgentTable(NetworkTable):
    timeout_sec: Seconds | None = None
    user: User = None


class VerifierTable(NetworkTable):
    timeout_sec: Seconds = 600
    env: Environment = Field(default_factory=dict)
    user: User = None
    environment_mode: Annotated[Literal["shared", "separate"] | None, Lowercase] = None
    environment: dict[str, Any] | None = None
    collect: list[Any] = Field(default_factory=list)


class SolutionTable(TomlTable):
    env: Environment = Field(default_factory=dict)


class ArtifactTable(TomlTable):
    source: GuestPath
    exclude: list[GuestPath] = Field(default_factory=list)


class TaskConfig(TomlTable):
    environment: EnvironmentTable = Field(default_factory=EnvironmentTable)
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    solution: SolutionTable = Field(default_factory=SolutionTable)
    steps: list[Any] | None = None
    artifacts: list[
        Annotated[ArtifactTable, BeforeValidator(lambda entry: {"source": entry} if isinstance(entry, str) else entry)]
    ] = Field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path) if path.exists() else ""
        try:
            return cls.model_validate(tomllib.loads(text))
        except tomllib.TOMLDecodeError as error:
            # Quoted with escapes, since the cause is often a character that looks like a space or a quote.
            at = re.search(r"line (\d+), column \d+\)$", str(error))
            line = text.split("\n")[int(at[1]) - 1] if at else text.rstrip().rpartition("\n")[2]
            raise InvalidRequest(f"{path} is not TOML: {error}: {line[:200]!a}") from None
        except ValidationError as error:
            first = error.errors()[0]
            key, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
            if first["type"] == "string_pattern_mismatch" and key.endswith("docker_image"):
                cause = "it must name an image or a template; give an archive a name with `treesearch pull`"
            value = "" if isinstance(first["input"], dict) else f" = {first['input']!a:.200}"
            raise InvalidRequest(f"{path}: {key}{value}: {cause}") from None

    @property
    def networks(self) -> tuple[NetworkSetting, NetworkSetting]:
        """What Harbor would give the agent, and the verifier."""
        baseline = self.environment.network(self.environment.allow_internet is not False)
        return self.agent.network(baseline), self.verifier.network(baseline)


def variables(table: dict[str, str]) -> dict[str, str]:
    """Harbor fills in `${NAME}` from the host, where a stranger's task could name a secret. Only defaults count."""
    filled = {name: found[2] if (found := _FROM_HOST.fullmatch(value)) else value for name, value in table.items()}
    return {name: value for name, value in filled.items() if value is not None}


def host_variable_problems(title: str, table: dict[str, str]) -> list[str]:
    """A problem for each variable that only the host could fill in."""
    return [
        f"[{title}] takes {name} from the host's variables, which are never read; write its value or a default there"
        for name in sorted(table.keys() - variables(table).keys())
    ]
