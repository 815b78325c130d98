"""Compose files that one machine can stand for. Whatever a guest would not honour is refused by name."""

import math
import os
import re
import shlex
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeBuild, ComposeConfig, ComposeService

from treesearch import InvalidRequest
from treesearch.adapters.inspect.config import TreesearchConfig
from treesearch.adapters.inspect.source import SampleSource
from treesearch.sdk.handle import given

_HONOURED = {"image", "build", "command", "working_dir", "environment", "user", "network_mode", "cpus", "mem_limit"}
_HARMLESS = {"init", "tty", "stdin_open", "stop_grace_period", "pull_policy", "restart", "expose", "x_default"}
_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def from_compose(compose: ComposeConfig, folder: Path) -> SampleSource:
    """Its paths start from `folder`."""
    if len(compose.services) != 1:
        raise InvalidRequest(
            f"a treesearch sandbox is one machine, and this Compose file has the services {list(compose.services)}; "
            "put them in one image, whose entrypoint starts them"
        )
    [service] = compose.services.values()
    if refused := _refused(service):
        raise InvalidRequest(f"a treesearch sandbox cannot honour this in a Compose file: {', '.join(refused)}")
    config: dict[str, Any] = {"network": service.network_mode != "none"}
    config |= given(vcpus=service.cpus and math.ceil(service.cpus), memory_mib=_mebibytes(service.mem_limit))
    context = None
    if build := ComposeBuild(context=service.build) if isinstance(service.build, str) else service.build:
        context = folder / (build.context or ".")
        config["dockerfile"] = str(context / (build.dockerfile or "Dockerfile"))
    elif service.image:
        config["image"] = service.image
    else:
        raise InvalidRequest("the Compose file's service needs an `image` or a `build`")
    config |= compose.extensions.get("x-treesearch", {})
    return SampleSource(TreesearchConfig(**config), context, _template_options(service))


def _refused(service: ComposeService) -> list[str]:
    settings = service.model_dump(exclude_none=True, exclude=_HARMLESS | set(service.extensions))
    refused = sorted(settings.keys() - _HONOURED)
    if service.network_mode not in (None, "none", "bridge"):
        refused.append(f"network_mode: {service.network_mode}")
    return refused + [f"the $ in {name}" for name, value in settings.items() if "$" in str(value)]


def _template_options(service: ComposeService) -> dict[str, Any]:
    command = shlex.split(service.command) if isinstance(service.command, str) else service.command
    # Without a command, a probe is what has the image's own CMD started.
    start = {"command": command} if command else {"ready": "true"}
    return start | given(workdir=service.working_dir, user=service.user, env=_variables(service.environment or {}))


def _variables(listed: list[str] | dict[str, str | None]) -> dict[str, str]:
    """A name without a value takes the caller's, if there is one."""
    if isinstance(listed, list):
        listed = {name: value if equals else None for name, equals, value in (each.partition("=") for each in listed)}
    found = {name: os.environ.get(name) if value is None else value for name, value in listed.items()}
    return {name: value for name, value in found.items() if value is not None}


def _mebibytes(size: str | None) -> int | None:
    if size is None:
        return None
    if not (found := re.fullmatch(r"(\d+\.?\d*)([kmg]?)b?", size.lower())):
        raise InvalidRequest(f"mem_limit {size!r} is not a size; write it like 512m or 2g")
    return math.ceil(float(found[1]) * _BYTES[found[2]] / (1 << 20))
