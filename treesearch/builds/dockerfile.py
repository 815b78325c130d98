"""From a Dockerfile to stages. All that can be refused without running anything is refused here, all at once."""

import re
from collections.abc import Callable
from functools import partial

from storage.oci.errors import ImageError
from storage.oci.references import Reference
from treesearch import dockerfile_syntax
from treesearch.builds import plan
from treesearch.builds.plan import CopyStep, DeferredStep, RunStep, Stage, Step
from treesearch.dockerfile_syntax import HEREDOC, PASSED_OVER, Instruction, Variables, blaming, instructions
from treesearch.errors import InvalidRequest
from treesearch.models.templates import TEMPLATE_NAME

_KNOWN = "FROM", "RUN", "COPY", "ADD", "ENV", "ARG", "WORKDIR", "USER", "CMD", "ENTRYPOINT", "SHELL", "VOLUME"
_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network", "security"},
    "COPY": {"from", "chown", "chmod", "link"},
    "ADD": {"chown", "chmod", "link"},
}
_SHELL = ["/bin/sh", "-c"]
_PROXIES = {f"{kind}_proxy" for kind in ("http", "https", "ftp", "no", "all")}

Expand = Callable[[str], str]


def parse(text: str, build_args: Variables, architecture: str, target: str | None = None) -> list[Stage]:
    """The stages up to `target`, or all of them. The error has a line for each instruction that is refused."""
    platform = {"PLATFORM": f"linux/{architecture}", "OS": "linux", "ARCH": architecture}
    outer = {side + name: value for side in ("TARGET", "BUILD") for name, value in platform.items()}
    proxies = {name: value for name, value in build_args.items() if name.lower() in _PROXIES}
    stages: list[Stage] = []
    steps: list[Step | DeferredStep] | None = None
    shells: dict[str | None, list[str]] = {}
    stage_name, refusals = None, list[str]()
    for each in instructions(text, refusals):
        with blaming(each.line, refusals):
            if each.verb == "FROM":
                steps = [plan.Arg(proxies)] if proxies else []
                stages.append(stage := _stage(each, outer, steps, stages))
                shells[stage_name := stage.name] = shells.get(str(stage.base).lower(), _SHELL)
                continue
            _check(each)
            if steps is not None:
                if each.verb == "SHELL":
                    shells[stage_name] = each.argv or _SHELL
                step = partial(_step, each, build_args, outer, shells.get(stage_name, _SHELL))
                steps.append(DeferredStep(f"line {each.line}: {each.verb} {each.text}", step))
            elif each.verb == "ARG":
                outer = outer | each.arguments(build_args, outer, outer)
            else:
                steps = []  # Once is enough to say so.
                raise InvalidRequest(f"{each.verb} comes before the first FROM")
    if refusals or not stages:
        raise InvalidRequest("\n".join(refusals) or "the Dockerfile has no FROM")
    names = [stage.name for stage in stages]
    if target and target.lower() not in names:
        raise InvalidRequest(f"there is no stage {target!r}; there are: {', '.join(filter(None, names))}")
    return stages[: names.index(target.lower()) + 1] if target else stages


def _stage(instruction: Instruction, outer: Variables, steps: list[Step | DeferredStep], earlier: list[Stage]) -> Stage:
    _check_form(instruction)
    base, *rest = (instruction.expand(outer, word) for word in instruction.words)
    if not base or (rest and (len(rest) != 2 or rest[0].upper() != "AS")):
        raise InvalidRequest("write FROM IMAGE, or FROM IMAGE AS NAME, and give any ARG in it a value")
    if not re.match(TEMPLATE_NAME, base):
        try:
            Reference.parse(base)
        except ImageError as error:
            raise InvalidRequest(str(error)) from None
    platform = instruction.expand(outer, dict(instruction.flags).get("platform", "$BUILDPLATFORM"))
    if not f"{platform}/".replace("x86_64", "amd64").startswith(f"{outer['BUILDPLATFORM']}/"):
        raise InvalidRequest(f"this server builds for {outer['BUILDPLATFORM']}, not {platform}")
    name = rest[1].lower() if rest else None
    if name and any(stage.name == name for stage in earlier):
        raise InvalidRequest(f"there is a stage {name!r} already")
    return Stage(base, steps, name)


def _check_form(instruction: Instruction) -> None:
    if (verb := instruction.verb) not in (*_KNOWN, *PASSED_OVER):
        advice = f"use {', '.join(_KNOWN)}, and end a line that goes on with {instruction.escape}"
        raise InvalidRequest(f"{verb[:50]} is not supported; {advice}")
    if unknown := [f"--{name}" for name, _ in instruction.flags if name not in _FLAGS.get(verb, ())]:
        raise InvalidRequest(f"{verb} {' '.join(unknown)} is not supported; remove it")
    if not instruction.text:
        raise InvalidRequest(f"{verb} needs an argument")


def _check(instruction: Instruction) -> None:
    """Mistakes show with any values, so try a step with one that suits every place."""

    class Anything(dict[str, str]):
        def __contains__(self, name: object) -> bool:
            return True

        def get(self, name: str, default: object = None) -> str:
            return "0"

    _check_form(instruction)
    _step(instruction, {}, {}, _SHELL, Anything())


def _step(
    instruction: Instruction, build_args: Variables, outer: Variables, shell: list[str], variables: Variables
) -> Step:
    expand, argv = partial(instruction.expand, variables), instruction.argv
    match instruction.verb:
        case verb if verb in PASSED_OVER:
            return plan.Note(f"passed over, since {PASSED_OVER[verb]}")
        case "VOLUME":
            return plan.MountPoints([expand(word) for word in argv or instruction.words])
        case "SHELL":
            if not argv:
                raise InvalidRequest('write SHELL as JSON, such as SHELL ["/bin/bash", "-c"]')
            return plan.Note("in force for the rest of the stage")
        case "RUN":
            return _run(instruction, shell, expand)
        case "CMD" | "ENTRYPOINT":
            kind = plan.Cmd if instruction.verb == "CMD" else plan.Entrypoint
            return kind([*shell, instruction.text] if argv is None else argv)
        case "ENV":
            return plan.Env(_assignments(instruction, expand))
        case "ARG":
            return plan.Arg(instruction.arguments(build_args, outer, variables))
        case "USER":
            return plan.User(expand(instruction.text))
        case "WORKDIR":
            return plan.Workdir(expand(instruction.text))
    return _copy(instruction, variables, expand)


def _run(instruction: Instruction, shell: list[str], expand: Expand) -> RunStep:
    if instruction.argv == []:
        raise InvalidRequest("RUN needs an argument")
    if (network := dict(instruction.flags).get("network", "default")) not in ("default", "host", "none"):
        raise InvalidRequest("--network takes default, host or none")
    folders = [_mounted(expand(value)) for name, value in instruction.flags if name == "mount"]
    command = instruction.argv or _script(instruction, shell)
    return RunStep(command, folders=list(filter(None, folders)), offline=network == "none")


def _mounted(mount: str) -> str | None:
    """The folder that takes the place of a mount which may start empty. A secret that is not required is absent."""
    fields = {name.lower(): value for name, _, value in (each.partition("=") for each in mount.split(","))}
    kind = fields.get("type", "bind").lower()
    if kind in ("secret", "ssh") and fields.get("required", "false").lower() == "false":
        return None
    if kind not in ("cache", "tmpfs") or "from" in fields:
        what = f"type={kind}{',from' if 'from' in fields else ''}"
        raise InvalidRequest(f"RUN --mount={what} is not supported; remove it, and COPY any files that the step needs")
    if not (target := fields.get("target") or fields.get("dst") or fields.get("destination")):
        raise InvalidRequest("--mount needs a target")
    return target


def _script(instruction: Instruction, shell: list[str]) -> str | list[str]:
    if not HEREDOC.fullmatch(instruction.text):
        text = "\n".join([instruction.text, *(each.body + each.name for each in instruction.heredocs)])
    elif (text := (whole := instruction.heredocs[0]).body).startswith("#!"):
        file = "/dev/shm/script"  # In memory, so it does not stay in the image.
        return f"cat > {file} <<'{whole.name}'\n{text}{whole.name}\nchmod +x {file} && exec {file}"
    return text if shell == _SHELL else [*shell, text]


def _assignments(instruction: Instruction, expand: Expand) -> dict[str, str]:
    first, *rest = instruction.words
    if "=" not in first and rest:
        return {expand(first): expand(instruction.text.removeprefix(first).strip())}
    pairs = [word.partition("=") for word in instruction.words]
    if not all(expand(name) and equals for name, equals, _ in pairs):
        raise InvalidRequest("write ENV NAME=VALUE, with quotes around a value that has spaces")
    return {expand(name): expand(value) for name, _, value in pairs}


def _copy(instruction: Instruction, variables: Variables, expand: Expand) -> CopyStep:
    flags = {name: expand(value) for name, value in instruction.flags}
    if instruction.argv is None:
        paths = [expand(word) for word in instruction.words if not HEREDOC.fullmatch(word)]
    else:
        paths = [dockerfile_syntax.expand(word, variables, quotes=False) for word in instruction.argv]
    texts = {
        each.name: each.body if each.literal else dockerfile_syntax.expand(each.body, variables, quotes=False)
        for each in instruction.heredocs
    }
    if len(paths) != 1 if texts else len(paths) < 2:
        raise InvalidRequest(f"{instruction.verb} needs either files or here-documents, and then a destination")
    if any(re.match(r"\w+://|git@", path) for path in paths[:-1]):
        raise InvalidRequest(f"{instruction.verb} takes only local files; fetch this with RUN")
    if not re.fullmatch(r"0*[0-7]{1,4}", flags.get("chmod", "0")):
        raise InvalidRequest("--chmod takes an octal mode, such as 755")
    mode = int(flags["chmod"], 8) if "chmod" in flags else None
    origin = texts or flags.get("from") or None
    return CopyStep(list(texts) or paths[:-1], paths[-1], origin, flags.get("chown"), mode, instruction.verb == "ADD")
