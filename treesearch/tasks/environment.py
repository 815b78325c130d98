"""A task's environment as a template, for `Task` and for the Harbor adapter."""

import hashlib
import math
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from treesearch.errors import InvalidRequest
from treesearch.local_files import DockerIgnore, folder_digest, read_text
from treesearch.models.templates import TemplateRecord
from treesearch.sdk.handle import given
from treesearch.tasks.config import EnvironmentTable, variables

MAX_TIMEOUT = 86400
"""Seconds that anything may run for."""
AGENT_FOLDER = "/opt/agent"
_MEMORY_MIB = 2048
"""A container with no limit has its host's memory, but a VM needs a number."""
_DISK_MIB = 8192
_MIN_MEMORY_MIB = 256
"""A container's limit does not count the kernel."""
_LOGS = ["/logs/agent", "/logs/artifacts", "/logs/verifier"]
_MAX_SIZES = {"cpus": 32, "memory_mb": 1 << 20, "storage_mb": 1 << 20}


@dataclass(frozen=True)
class TaskEnvironment:
    folder: Path
    table: EnvironmentTable
    network: bool | None
    """For the build. None is the server's setting."""
    user: str | None = None
    prefer_dockerfile: bool = False
    may_upload: bool = True
    agent_template: str | None = None
    """Its `AGENT_FOLDER` is copied to a prebuilt image."""

    @property
    def unsupported(self) -> list[str]:
        """What no template can give."""
        table = self.table
        problems = {
            "environment/docker-compose.yaml needs Docker Compose, and a node is one machine": self._has_compose,
            'os = "windows", and guests run Linux': table.os == "windows",
            f"gpus = {table.gpus}, and guests have no GPU": table.gpus,
            "it asks for a tpu, and guests have none": table.tpu,
        }
        for name, most in _MAX_SIZES.items():
            problems[f"{name} is over {most}, the most that a guest has"] = (getattr(table, name) or 0) > most
        return [problem for problem, found in problems.items() if found]

    @cached_property
    def digest(self) -> str:
        """Equal for environments that give the same template, wherever they are."""
        settings = repr((self._dockerfile(), self._options(None) | {"network": None})).encode()
        if not self._has_context:
            return hashlib.sha256(settings).hexdigest()
        return folder_digest(self.folder, self._ignored, settings)

    @property
    def name(self) -> str:
        """Its template's."""
        return f"task-{self.digest[:16]}{'' if self.network is False else '-online'}"

    def with_agent(self, template: str, agent_template: str) -> "TaskEnvironment":
        """Built on `template`, which is this environment's own or one that stands in for it."""
        for name in (template, agent_template):
            if not re.fullmatch(r"\w[\w.:@/+-]*", name):
                raise InvalidRequest(f"a Dockerfile cannot name the template {name!r}; give it a plainer name")
        own = template == self.name
        table = (self.table if own else EnvironmentTable()).model_copy(update={"docker_image": template})
        user = self.user if own else None
        return TaskEnvironment(self.folder, table, self.network, user, may_upload=False, agent_template=agent_template)

    @contextmanager
    def build_arguments(self, templates: Iterable[TemplateRecord]) -> Iterator[dict[str, Any]]:
        """For `client.build`, given the server's templates."""
        text = self._dockerfile()
        named = ["", *re.findall(r"(?im)^\s*FROM\s+(?:--\S+\s+)?(\S+)", text)][-1]
        base = next((template for template in templates if template.name in (named, f"{named}:latest")), None)
        options = self._options(base)
        if base and base.start and not (base.entrypoint or re.search(r"(?im)^\s*ENTRYPOINT\s", text)):
            # The template that it begins with keeps its service.
            options = {"ready": base.ready} | options | {"start": base.start, "command": None}
        with TemporaryDirectory() as scratch:
            dockerfile = self.folder / "Dockerfile"
            if not self._builds:
                (dockerfile := Path(scratch, "Dockerfile")).write_text(text)
                Path(f"{dockerfile}.dockerignore").touch()
            context = self.folder if self._has_context else scratch
            yield options | {"context": context, "dockerfile": dockerfile, "name": self.name}

    @property
    def _has_compose(self) -> bool:
        return (self.folder / "docker-compose.yaml").exists()

    @property
    def _builds(self) -> bool:
        return (self.folder / "Dockerfile").is_file() and (self.prefer_dockerfile or not self.table.docker_image)

    @property
    def _uploads(self) -> bool:
        """Harbor puts the folder's files in a prebuilt image's working folder, unless they are what it was built of."""
        if not self.table.docker_image or self._has_compose or (self.folder / "Dockerfile").exists():
            return False
        return self.may_upload and self.folder.is_dir() and any(self.folder.iterdir())

    @property
    def _has_context(self) -> bool:
        return self._builds or self._uploads

    @property
    def _ignored(self) -> DockerIgnore:
        return DockerIgnore.of_build(self.folder, self.folder / "Dockerfile") if self._builds else DockerIgnore()

    def _dockerfile(self) -> str:
        if self._builds:
            return read_text(self.folder / "Dockerfile")
        text = f"FROM {self.table.docker_image or 'base'}\n"
        if self._uploads:
            if re.search(r"""[\n"$\\]""", target := self.table.workdir or "."):
                raise InvalidRequest(f"files cannot be copied to the workdir {target!r}; choose a plainer name")
            text += f'COPY [".", "{target.rstrip("/")}/"]\n'
        if self.agent_template:
            text += f"COPY --from={self.agent_template} {AGENT_FOLDER} {AGENT_FOLDER}\n"
        return text

    def _options(self, base: TemplateRecord | None) -> dict[str, Any]:
        table, check = self.table, self.table.healthcheck
        cpus, memory, disk = (min(getattr(table, name) or 0, most) for name, most in _MAX_SIZES.items())
        memory = memory or max(_MEMORY_MIB, base.memory_mib if base else 0)
        # Disks are sparse and cannot shrink, so storage_mb is a least size.
        disk = disk if disk > (base.disk_mib if base else _DISK_MIB) else None
        options = given(vcpus=math.ceil(cpus) or None, memory_mib=max(memory, _MIN_MEMORY_MIB), disk_mib=disk)
        options |= given(env=dict(sorted(variables(table.env).items())), workdir=table.workdir, network=self.network)
        options |= given(user=self.user, folders=_LOGS, timeout=min(max(table.build_timeout_sec, 3600), MAX_TIMEOUT))
        if check:
            seconds = check.start_period_sec + max(check.retries, 1) * (check.interval_sec + check.timeout_sec)
            options["ready"] = shlex.join(["bash", "-c", check.command])
            options["ready_timeout"] = min(max(seconds, 1), MAX_TIMEOUT)
        return options | {"command": ["sh", "-c", "sleep infinity"], "cached": True}
