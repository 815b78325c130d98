"""From a Dockerfile to stages. All that can be refused without running anything is refused here, all at once."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from storage.oci.errors import ImageError
from storage.oci.references import Reference
from treesearch import dockerfile_syntax
from treesearch.builds import plan
from treesearch.builds.plan import (
    Arg,
    Cmd,
    CopyStep,
    DeferredStep,
    Entrypoint,
    Env,
    RunStep,
    Stage,
    Step,
    User,
    Workdir,
)
from treesearch.errors import InvalidRequest
from treesearch.models.templates import TEMPLATE_NAME

MAX_INSTRUCTIONS = 2000
_KNOWN = "FROM", "RUN", "COPY", "ADD", "ENV", "ARG", "WORKDIR", "USER", "CMD", "ENTRYPOINT", "SHELL", "VOLUME"
_PASSED_OVER = {
    **dict.fromkeys(("LABEL", "MAINTAINER"), "a template keeps no labels"),
    "EXPOSE": "a guest's ports need no declaring",
    "STOPSIGNAL": "a guest is captured and never shut down",
    "HEALTHCHECK": "a build waits only for its `ready` option",
    "ONBUILD": "builds that start from this one will not run it",
}
_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network", "security"},
    "COPY": {"from", "chown", "chmod", "link"},
    "ADD": {"chown", "chmod", "link"},
}
_SHELL = ["/bin/sh", "-c"]
_HEREDOC = re.compile(r"""\d*<<(-?)(["']?)([A-Za-z_][\w.-]*)\2""")
_SPACED = re.compile(r"""(?<=\s)(<<-?)[ \t]+(?=["']?([\w.-]+))""")
_PROXIES = {f"{kind}_proxy" for kind in ("http", "https", "ftp", "no", "all")}

Variables = Mapping[str, str]
Expand = Callable[[str], str]


@dataclass
class _Heredoc:
    name: str
    body: str
    literal: bool


@dataclass
class _Instruction:
    line: int
    verb: str
    flags: list[tuple[str, str]]
    text: str
    heredocs: list[_Heredoc]
    escape: str

    @property
    def words(self) -> list[str]:
        return dockerfile_syntax.split(self.text, self.escape)

    @property
    def argv(self) -> list[str] | None:
        """Its arguments, if they are written as JSON."""
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.text), list) and all(isinstance(each, str) for each in found):
                return found
        return None


def parse(text: str, build_args: Variables, architecture: str, target: str | None = None) -> list[Stage]:
    """The stages up to `target`, or all of them. The error has a line for each instruction that is refused."""
    platform = {"PLATFORM": f"linux/{architecture}", "OS": "linux", "ARCH": architecture}
    outer = {side + name: value for side in ("TARGET", "BUILD") for name, value in platform.items()}
    proxies = {name: value for name, value in build_args.items() if name.lower() in _PROXIES}
    stages: list[Stage] = []
    steps: list[Step | DeferredStep] | None = None
    shells: dict[str | None, list[str]] = {}
    stage_name, refusals = None, list[str]()
    for each in _instructions(text, refusals):
        with _blaming(each.line, refusals):
            if each.verb == "FROM":
                steps = [Arg(proxies)] if proxies else []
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
                outer = outer | _arguments(each, build_args, outer, partial(_expand, each, outer))
            else:
                steps = []  # Once is enough to say so.
                raise InvalidRequest(f"{each.verb} comes before the first FROM")
    if refusals or not stages:
        raise InvalidRequest("\n".join(refusals) or "the Dockerfile has no FROM")
    names = [stage.name for stage in stages]
    if target and target.lower() not in names:
        raise InvalidRequest(f"there is no stage {target!r}; there are: {', '.join(filter(None, names))}")
    return stages[: names.index(target.lower()) + 1] if target else stages


@contextmanager
def _blaming(line: int, refusals: list[str]) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        refusals.append(f"Dockerfile line {line}: {str(error)[:500]}")


def _instructions(text: str, refusals: list[str]) -> Iterator[_Instruction]:
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    directive = re.match(r"(?:#[ \t]*\w+[ \t]*=.*\n)*?#[ \t]*escape[ \t]*=[ \t]*([`\\])", text, re.IGNORECASE)
    escape, lines = directive[1] if directive else "\\", enumerate(text.split("\n"), 1)
    closers = {line.strip() for line in text.split("\n")}
    meant = ((number, line) for number, line in lines if line.strip() and not line.lstrip().startswith("#"))
    for count, (number, line) in enumerate(meant):
        if count == MAX_INSTRUCTIONS:
            refusals.append(f"Dockerfile line {number}: a Dockerfile is limited to {MAX_INSTRUCTIONS} instructions")
            return
        parts = [line]
        while parts[-1].rstrip().endswith(escape):
            parts[-1:] = parts[-1].rstrip()[:-1], next(meant, (0, ""))[1]
        verb, rest = (*"".join(parts).split(None, 1), "", "")[:2]
        verb, flags = verb.upper(), []
        while verb not in _PASSED_OVER and (flag := re.match(r"--([\w-]+)(?:=(\S*))?\s*", rest)):
            flags.append((flag[1], flag[2] or ""))
            rest = rest[flag.end() :]
        instruction = _Instruction(number, verb, flags, rest.strip(), [], escape)
        with _blaming(number, refusals):
            if verb in ("RUN", "COPY", "ADD", "ONBUILD") and instruction.argv is None:
                # A shell allows a space before the name. Docker has not always, so such a one may never be closed.
                joined = _SPACED.sub(lambda found: found[1] if found[2] in closers else found[0], rest)
                markers = filter(None, map(_HEREDOC.fullmatch, dockerfile_syntax.split(joined, escape)))
                instruction.heredocs = [_heredoc(marker, lines) for marker in markers]
            yield instruction


def _heredoc(marker: re.Match[str], lines: Iterator[tuple[int, str]]) -> _Heredoc:
    body: list[str] = []
    for _, line in lines:
        if (line := line.lstrip("\t") if marker[1] else line) == marker[3]:
            return _Heredoc(marker[3], "".join(body), bool(marker[2]))
        body.append(f"{line}\n")
    raise InvalidRequest(f"the here-document has no closing {marker[3]}, alone on a line with no spaces around it")


def _expand(instruction: _Instruction, variables: Variables, word: str) -> str:
    return dockerfile_syntax.expand(word, variables, instruction.escape)


def _stage(
    instruction: _Instruction, outer: Variables, steps: list[Step | DeferredStep], earlier: list[Stage]
) -> Stage:
    _check_form(instruction)
    base, *rest = (_expand(instruction, outer, word) for word in instruction.words)
    if not base or (rest and (len(rest) != 2 or rest[0].upper() != "AS")):
        raise InvalidRequest("write FROM IMAGE, or FROM IMAGE AS NAME, and give any ARG in it a value")
    if not re.match(TEMPLATE_NAME, base):
        try:
            Reference.parse(base)
        except ImageError as error:
            raise InvalidRequest(str(error)) from None
    platform = _expand(instruction, outer, dict(instruction.flags).get("platform", "$BUILDPLATFORM"))
    if not f"{platform}/".replace("x86_64", "amd64").startswith(f"{outer['BUILDPLATFORM']}/"):
        raise InvalidRequest(f"this server builds for {outer['BUILDPLATFORM']}, not {platform}")
    name = rest[1].lower() if rest else None
    if name and any(stage.name == name for stage in earlier):
        raise InvalidRequest(f"there is a stage {name!r} already")
    return Stage(base, steps, name)


def _check_form(instruction: _Instruction) -> None:
    if (verb := instruction.verb) not in (*_KNOWN, *_PASSED_OVER):
        advice = f"use {', '.join(_KNOWN)}, and end a line that goes on with {instruction.escape}"
        raise InvalidRequest(f"{verb[:50]} is not supported; {advice}")
    if unknown := [f"--{name}" for name, _ in instruction.flags if name not in _FLAGS.get(verb, ())]:
        raise InvalidRequest(f"{verb} {' '.join(unknown)} is not supported; remove it")
    if not instruction.text:
        raise InvalidRequest(f"{verb} needs an argument")


def _check(instruction: _Instruction) -> None:
    """Mistakes show with any values, so try a step with one that suits every place."""

    class Anything(dict[str, str]):
        def __contains__(self, name: object) -> bool:
            return True

        def get(self, name: str, default: object = None) -> str:
            return "0"

    _check_form(instruction)
    _step(instruction, {}, {}, _SHELL, Anything())


def _step(
    instruction: _Instruction, build_args: Variables, outer: Variables, shell: list[str], variables: Variables
) -> Step:
    expand, argv = partial(_expand, instruction, variables), instruction.argv
    match instruction.verb:
        case verb if verb in _PASSED_OVER:
            return plan.Note(f"passed over, since {_PASSED_OVER[verb]}")
        case "VOLUME":
            return plan.MountPoints([expand(word) for word in argv or instruction.words])
        case "SHELL":
            if not argv:
                raise InvalidRequest('write SHELL as JSON, such as SHELL ["/bin/bash", "-c"]')
            return plan.Note("in force for the rest of the stage")
        case "RUN":
            return _run(instruction, shell, expand)
        case "CMD" | "ENTRYPOINT":
            kind = Cmd if instruction.verb == "CMD" else Entrypoint
            return kind([*shell, instruction.text] if argv is None else argv)
        case "ENV":
            return Env(_assignments(instruction, expand))
        case "ARG":
            return Arg(_arguments(instruction, build_args, outer, expand))
        case "USER":
            return User(expand(instruction.text))
        case "WORKDIR":
            return Workdir(expand(instruction.text))
    return _copy(instruction, variables, expand)


def _run(instruction: _Instruction, shell: list[str], expand: Expand) -> RunStep:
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


def _script(instruction: _Instruction, shell: list[str]) -> str | list[str]:
    if not _HEREDOC.fullmatch(instruction.text):
        text = "\n".join([instruction.text, *(each.body + each.name for each in instruction.heredocs)])
    elif (text := (whole := instruction.heredocs[0]).body).startswith("#!"):
        file = "/dev/shm/script"  # In memory, so it does not stay in the image.
        return f"cat > {file} <<'{whole.name}'\n{text}{whole.name}\nchmod +x {file} && exec {file}"
    return text if shell == _SHELL else [*shell, text]


def _assignments(instruction: _Instruction, expand: Expand) -> dict[str, str]:
    first, *rest = instruction.words
    if "=" not in first and rest:
        return {expand(first): expand(instruction.text.removeprefix(first).strip())}
    pairs = [word.partition("=") for word in instruction.words]
    if not all(expand(name) and equals for name, equals, _ in pairs):
        raise InvalidRequest("write ENV NAME=VALUE, with quotes around a value that has spaces")
    return {expand(name): expand(value) for name, _, value in pairs}


def _arguments(instruction: _Instruction, build_args: Variables, outer: Variables, expand: Expand) -> dict[str, str]:
    values = {}
    for name, equals, default in (word.partition("=") for word in instruction.words):
        if not name:
            raise InvalidRequest("write ARG NAME, or ARG NAME=DEFAULT")
        if (value := build_args.get(name, expand(default) if equals else outer.get(name))) is not None:
            values[name] = value
    return values


def _copy(instruction: _Instruction, variables: Variables, expand: Expand) -> CopyStep:
    flags = {name: expand(value) for name, value in instruction.flags}
    if instruction.argv is None:
        paths = [expand(word) for word in instruction.words if not _HEREDOC.fullmatch(word)]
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
