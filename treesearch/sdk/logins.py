"""The caller's Docker logins that go with a pull or a build: those for the registries that it names, and no others."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from treesearch import docker_config
from treesearch.dockerfile_syntax import instructions
from treesearch.errors import InvalidRequest
from treesearch.sdk.transport import Transport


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
    """What FROM and --from name, but for stages. Mistakes are passed over, since the server reports them."""
    chosen = {name: str(value) for name, value in build_args.items()}
    outer: dict[str, str] = {}
    variables = outer  # Until the first FROM. A stage's own are not seen by the FROM after it.
    stages = {"", "base", "scratch"}
    for each in instructions(dockerfile, refusals=[]):
        name = stage = ""
        with suppress(InvalidRequest):
            if each.verb == "ARG":
                variables |= each.arguments(chosen, outer, variables)
            elif each.verb == "COPY":
                name = each.expand(variables, dict(each.flags).get("from", ""))
            elif each.verb == "FROM" and (words := each.words):
                variables = dict(outer)
                name, stage = each.expand(outer, words[0]), "".join(words[2:])
        if name.lower() not in stages and not name.isdecimal():
            yield name
        stages.add(stage.lower())


def _registry(image: str) -> str:
    host, slash, _ = image.strip().removeprefix("docker://").partition("/")
    return host if slash and (host == "localhost" or set(host) & set(".:")) else docker_config.HUB
