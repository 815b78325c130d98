"""From a Dockerfile to stages. All that can be refused without running anything is refused here, by line number."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from treesearch.errors import InvalidRequest
from treesearch.service.building import words
from treesearch.service.building.plan import Arg, Cmd, Copy, Entrypoint, Env, Later, Run, Stage, Step, User, Workdir

MAX_INSTRUCTIONS = 2000
_KNOWN = "FROM", "RUN", "COPY", "ADD", "ENV", "ARG", "WORKDIR", "USER", "CMD", "ENTRYPOINT"
_FLAGS = {"FROM": {"platform"}, "COPY": {"from", "chown", "chmod", "link"}, "ADD": {"chown", "chmod", "link"}}
_INSTEAD = {
    **dict.fromkeys(("LABEL", "MAINTAINER"), "remove it, since a template keeps no labels"),
    "EXPOSE": "remove it, since a sandbox's ports need no declaring",
    "VOLUME": "remove it, since the whole disk forks with a node",
    "STOPSIGNAL": "remove it, since a guest is captured and never shut down",
    "HEALTHCHECK": "remove it, and give its command as the build's `ready` option",
    "SHELL": 'remove it, and name the shell in each step that needs it: RUN ["bash", "-c", "..."]',
    "ONBUILD": "move its instruction to the Dockerfiles that build on this one",
    "RUN --mount": "remove it, and COPY any files that the step needs",
    "RUN --network": "remove it, and set the build's `network` option",
}
_HEREDOC = re.compile(r"""\d*<<(-?)(["']?)([A-Za-z_][\w.-]*)\2""")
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
    flags: dict[str, str]
    text: str
    heredocs: list[_Heredoc]
    escape: str

    @property
    def words(self) -> list[str]:
        return words.split(self.text, self.escape)

    @property
    def argv(self) -> list[str] | None:
        """Its arguments, if they are written as JSON."""
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.text), list) and all(isinstance(each, str) for each in found):
                return found
        return None


def parse(text: str, build_args: Variables, architecture: str, target: str | None = None) -> list[Stage]:
    """The stages up to `target`, or all of them."""
    platform = {"PLATFORM": f"linux/{architecture}", "OS": "linux", "ARCH": architecture}
    outer = {side + name: value for side in ("TARGET", "BUILD") for name, value in platform.items()}
    proxies = {name: value for name, value in build_args.items() if name.lower() in _PROXIES}
    stages: list[Stage] = []
    steps: list[Step | Later] = []
    for each in _instructions(text):
        with _blaming(each.line):
            if each.verb == "FROM":
                steps = [Arg(proxies)] if proxies else []
                stages.append(_stage(each, outer, steps, stages))
            elif stages:
                _check(each)
                title = f"line {each.line}: {each.verb} {each.text}"
                steps.append(Later(title, partial(_step, each, build_args, outer)))
            elif each.verb == "ARG":
                outer = outer | _arguments(each, build_args, outer, partial(_expand, each, outer))
            else:
                raise InvalidRequest(f"{each.verb} comes before the first FROM")
    if not stages:
        raise InvalidRequest("the Dockerfile has no FROM")
    names = [stage.name for stage in stages]
    if target and target.lower() not in names:
        raise InvalidRequest(f"there is no stage {target!r}; there are: {', '.join(filter(None, names))}")
    return stages[: names.index(target.lower()) + 1] if target else stages


@contextmanager
def _blaming(line: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"Dockerfile line {line}: {error}") from None


def _instructions(text: str) -> Iterator[_Instruction]:
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    directive = re.match(r"(?:#[ \t]*\w+[ \t]*=.*\n)*?#[ \t]*escape[ \t]*=[ \t]*([`\\])", text, re.IGNORECASE)
    escape, lines = directive[1] if directive else "\\", enumerate(text.split("\n"), 1)
    meant = ((number, line) for number, line in lines if line.strip() and not line.lstrip().startswith("#"))
    for count, (number, line) in enumerate(meant):
        parts = [line]
        while parts[-1].rstrip().endswith(escape):
            parts[-1:] = parts[-1].rstrip()[:-1], next(meant, (0, ""))[1]
        verb, rest = (*"".join(parts).split(None, 1), "", "")[:2]
        with _blaming(number):
            if count == MAX_INSTRUCTIONS:
                raise InvalidRequest(f"a Dockerfile is limited to {MAX_INSTRUCTIONS} instructions")
            if (verb := verb.upper()) not in _KNOWN:
                raise _unsupported(verb[:50], f"use {', '.join(_KNOWN)}, and end a line that goes on with {escape}")
            flags = {}
            while flag := re.match(r"--([\w-]+)(?:=(\S*))?\s*", rest):
                if flag[1] not in _FLAGS.get(verb, ()):
                    raise _unsupported(f"{verb} --{flag[1]}", "remove it")
                flags[flag[1]], rest = flag[2] or "", rest[flag.end() :]
            if not rest.strip():
                raise InvalidRequest(f"{verb} needs an argument")
            instruction = _Instruction(number, verb, flags, rest.strip(), [], escape)
            if verb in ("RUN", "COPY", "ADD") and instruction.argv is None:
                joined = re.sub(r"(?<=\s)(<<-?)[ \t]+", r"\1", rest)  # A shell allows a space before the name.
                markers = filter(None, map(_HEREDOC.fullmatch, words.split(joined, escape)))
                instruction.heredocs = [_heredoc(marker, lines) for marker in markers]
        yield instruction


def _unsupported(what: str, usual_advice: str) -> InvalidRequest:
    return InvalidRequest(f"{what} is not supported; {_INSTEAD.get(what, usual_advice)}")


def _heredoc(marker: re.Match[str], lines: Iterator[tuple[int, str]]) -> _Heredoc:
    body: list[str] = []
    for _, line in lines:
        if (line := line.lstrip("\t") if marker[1] else line) == marker[3]:
            return _Heredoc(marker[3], "".join(body), bool(marker[2]))
        body.append(f"{line}\n")
    raise InvalidRequest(f"the here-document has no closing {marker[3]}, alone on a line with no spaces around it")


def _expand(instruction: _Instruction, variables: Variables, word: str) -> str:
    return words.expand(word, variables, instruction.escape)


def _stage(instruction: _Instruction, outer: Variables, steps: list[Step | Later], earlier: list[Stage]) -> Stage:
    base, *rest = (_expand(instruction, outer, word) for word in instruction.words)
    if not base or (rest and (len(rest) != 2 or rest[0].upper() != "AS")):
        raise InvalidRequest("write FROM IMAGE, or FROM IMAGE AS NAME, and give any ARG in it a value")
    platform = _expand(instruction, outer, instruction.flags.get("platform", "$BUILDPLATFORM"))
    if not f"{platform}/".replace("x86_64", "amd64").startswith(f"{outer['BUILDPLATFORM']}/"):
        raise InvalidRequest(f"this server builds for {outer['BUILDPLATFORM']}, not {platform}")
    name = rest[1].lower() if rest else None
    if name and any(stage.name == name for stage in earlier):
        raise InvalidRequest(f"there is a stage {name!r} already")
    return Stage(base, steps, name)


def _check(instruction: _Instruction) -> None:
    """Mistakes show with any values, so try a step with one that suits every place."""

    class Anything(dict[str, str]):
        def __contains__(self, name: object) -> bool:
            return True

        def get(self, name: str, default: object = None) -> str:
            return "0"

    _step(instruction, {}, {}, Anything())


def _step(instruction: _Instruction, build_args: Variables, outer: Variables, variables: Variables) -> Step:
    expand, argv = partial(_expand, instruction, variables), instruction.argv
    match instruction.verb:
        case "RUN":
            if argv == []:
                raise InvalidRequest("RUN needs an argument")
            return Run(argv or _script(instruction))
        case "CMD" | "ENTRYPOINT":
            kind = Cmd if instruction.verb == "CMD" else Entrypoint
            return kind(["/bin/sh", "-c", instruction.text] if argv is None else argv)
        case "ENV":
            return Env(_assignments(instruction, expand))
        case "ARG":
            return Arg(_arguments(instruction, build_args, outer, expand))
        case "USER":
            return User(expand(instruction.text))
        case "WORKDIR":
            return Workdir(expand(instruction.text))
    return _copy(instruction, variables, expand)


def _script(instruction: _Instruction) -> str:
    if not _HEREDOC.fullmatch(instruction.text):
        return "\n".join([instruction.text, *(each.body + each.name for each in instruction.heredocs)])
    [whole] = instruction.heredocs
    if not whole.body.startswith("#!"):
        return whole.body
    file = "/dev/shm/script"  # In memory, so it does not stay in the image.
    return f"cat > {file} <<'{whole.name}'\n{whole.body}{whole.name}\nchmod +x {file} && exec {file}"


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


def _copy(instruction: _Instruction, variables: Variables, expand: Expand) -> Copy:
    flags = {name: expand(value) for name, value in instruction.flags.items()}
    if instruction.argv is None:
        paths = [expand(word) for word in instruction.words if not _HEREDOC.fullmatch(word)]
    else:
        paths = [words.expand(word, variables, quotes=False) for word in instruction.argv]
    texts = {
        each.name: each.body if each.literal else words.expand(each.body, variables, quotes=False)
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
    return Copy(list(texts) or paths[:-1], paths[-1], origin, flags.get("chown"), mode, instruction.verb == "ADD")
