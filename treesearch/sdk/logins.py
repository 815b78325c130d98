"""The caller's Docker logins that go with a pull or a build: those for the registries that it names, and no others."""

import asyncio
import re
from collections.abc import Iterator, Mapping
from typing import Any

from treesearch import docker_config
from treesearch.sdk.transport import Transport

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^}]*))?\})")
_ASSIGNMENT = re.compile(r"""(\w+)(?:=("[^"]*"|'[^']*'|\S*))?""")


async def to_send(transport: Transport, body: Mapping[str, Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """The logins, and a warning for each that is left out."""
    if isinstance(dockerfile := body.get("dockerfile"), str):
        images = list(named_images(dockerfile, body.get("build_args") or {}))
    else:
        images = [] if body.get("upload") else [body["image"]]
    if not images:
        return [], []
    warnings: list[str] = []
    arguments = docker_config.default_file(), map(_registry, images), warnings.append
    if transport.blocking:
        found = docker_config.logins(*arguments)
    else:
        found = await asyncio.to_thread(docker_config.logins, *arguments)
    if found and not transport.is_private:
        warnings.append(
            f"Docker's logins are not sent to {transport.url}, which lacks HTTPS; use that, or give `login`"
        )
        found = []
    return [login.model_dump() for login in found], warnings


def named_images(dockerfile: str, build_args: Mapping[str, object]) -> Iterator[str]:
    """What FROM and --from name, but for stages. The server is what parses a Dockerfile, and reports its mistakes."""
    outer: dict[str, str] = {}
    variables = outer  # Until the first FROM. A stage's own are not seen by the FROM after it.
    stages = {"", "base", "scratch"}

    def value(found: re.Match[str]) -> str:
        known = variables.get(found[1] or found[2], "")
        return {"-": known or found[4], "+": known and found[4]}.get(found[3], known)

    def expand(word: str) -> str:
        return _VARIABLE.sub(value, re.sub("[\"']", "", word))

    dockerfile = dockerfile.lstrip("\ufeff")
    escape = "`" if re.match(r"(?i)(?:#.*\n)*?#[ \t]*escape[ \t]*=[ \t]*`", dockerfile) else r"\\"
    lines = [line for line in dockerfile.splitlines() if line.strip()[:1] not in ("", "#")]
    text = re.sub(rf"{escape}[ \t]*\n", "", "\n".join(lines))
    for verb, rest in re.findall(r"(?im)^[ \t]*(ARG|FROM|COPY)[ \t]+(.*)", text):
        name = stage = ""
        if verb.upper() == "ARG":
            for variable, default in _ASSIGNMENT.findall(rest):
                variables[variable] = str(build_args.get(variable, expand(default) or variables.get(variable, "")))
        elif verb.upper() == "COPY":
            name = "".join(re.findall(r"--from=(\S+)", rest)[:1])
        elif found := re.fullmatch(r"(?i)(?:--\S+\s+)*(\S+)(?:\s+AS\s+(\S+))?\s*", rest):
            name, stage, variables = found[1], found[2] or "", dict(outer)
        if (name := expand(name)).lower() not in stages and not name.isdecimal():
            yield name
        stages.add(stage.lower())


def _registry(image: str) -> str:
    host, slash, _ = image.strip().removeprefix("docker://").partition("/")
    return host if slash and (host == "localhost" or set(host) & set(".:")) else docker_config.HUB
