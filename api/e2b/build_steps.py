"""A template as E2B's clients describe it, turned into a stage of a build."""

import shlex
from collections.abc import Callable, Mapping
from functools import partial
from itertools import takewhile
from pathlib import Path
from string import Template
from typing import Any

from pydantic import Field

from api.e2b.common import Body, unsupported
from treesearch.builds import plan
from treesearch.builds.copy import is_pattern
from treesearch.errors import InvalidRequest
from treesearch.models.templates import ImageSettings, Login

# E2B gives every image this account, and its SDKs count on it.
_ADD_USER = """mkdir -p /etc /home && : >> /etc/passwd && : >> /etc/group
grep -q ^user: /etc/passwd || useradd -m -s "$(command -v bash || echo /bin/sh)" user || adduser -D user || {
    echo user:x:1000:1000::/home/user:/bin/sh >> /etc/passwd && echo user:x:1000: >> /etc/group &&
    mkdir -p /home/user && chown 1000:1000 /home/user
} || exit
if [ -d /etc/sudoers.d ]; then echo 'user ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/user; fi"""


class TemplateStep(Body):
    type: str
    args: list[str] = Field(default_factory=list)
    files_hash: str = ""
    force: bool | None = None


class TemplateDefinition(Body):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: dict[str, str] | None = None
    force: bool = False
    steps: list[TemplateStep] = Field(default_factory=list, max_length=10_000)
    start_cmd: str | None = None
    ready_cmd: str | None = None

    def options(self) -> dict[str, Any]:
        return {
            "start": self.start_cmd and _in_bash(self.start_cmd),
            "ready": self.ready_cmd and _in_bash(self.ready_cmd),
            "no_cache": self.force or any(step.force for step in self.steps),
            "login": self._login(),
        }

    def stage(self, base: str | plan.BaseImage, inherited: ImageSettings, files: Callable[[str], Path]) -> plan.Stage:
        """As on E2B, steps run as `user`, at home, until they say otherwise."""
        user = inherited.user or "user"
        steps: list[plan.Step | plan.DeferredStep] = []
        if not inherited.user:
            add_user = plan.DeferredStep("Add the account `user`", lambda _: plan.RunStep(_ADD_USER, "root"))
            steps += [add_user, plan.User(user), plan.Workdir(inherited.workdir or "/home/user")]
        for step in self.steps:
            match step.type.upper(), step.args:
                case "RUN", [line, *rest]:
                    steps.append(plan.DeferredStep(f"RUN {line}", partial(_run, line, rest[0] if rest else None)))
                case "COPY", [source, destination, *rest]:
                    owner, mode, *_ = *rest, "", ""
                    steps.append(_copy(source, destination, files(step.files_hash), owner or user, mode))
                case "ENV", pairs if len(pairs) % 2 == 0:
                    steps.append(plan.DeferredStep(f"ENV {' '.join(pairs[::2])}", partial(_env, pairs)))
                case "USER", [user, *_]:
                    steps.append(plan.User(user))
                case "WORKDIR", [path, *_]:
                    steps.append(plan.Workdir(path))
                case _:
                    raise InvalidRequest(f"{step.type[:20]} with {len(step.args)} arguments is not a build step")
        return plan.Stage(base, steps)

    def _login(self) -> Login | None:
        match self.from_image_registry:
            case None:
                return None
            case {"username": username, "password": password}:
                return Login(username=username, password=password)
            case {"serviceAccountJson": key}:
                return Login(username="_json_key", password=key)
        raise unsupported("AWS keys for a registry; use the name AWS and `aws ecr get-login-password` as a password")


def _in_bash(line: str) -> str:
    return f'exec "$(command -v bash || echo sh)" -c {shlex.quote(line)}'


def _run(line: str, user: str | None, _: Mapping[str, str]) -> plan.RunStep:
    return plan.RunStep(_in_bash(line), user)


def _env(pairs: list[str], variables: Mapping[str, str]) -> plan.Env:
    values = (Template(value).safe_substitute(variables) for value in pairs[1::2])
    return plan.Env(dict(zip(pairs[::2], values, strict=True)))


def _copy(source: str, destination: str, archive: Path, owner: str, mode: str) -> plan.CopyStep:
    """The archive holds only what the client matched, so a pattern stands for the folder that it starts in."""
    if mode.strip("01234567") or len(mode) > 5:
        raise InvalidRequest("a COPY's mode must be octal")
    fixed = "/".join(takewhile(lambda part: not is_pattern(part) and "{" not in part, source.split("/")))
    return plan.CopyStep([fixed or "."], destination, archive, owner, int(mode, 8) if mode else None)
