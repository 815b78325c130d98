"""Finding what a model meant to run. A reply that leaves it unclear raises ValueError, whose text is for the model."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from treesearch.models.agent_calls import Message
from treesearch.models.conversations import arguments_of

_SHELLS = "bash", "sh", "shell"
_FENCE = re.compile(r"([ \t]*)(`{3,})[ \t]*([^`]*?)[ \t]*(</think\w*>.*)?$")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?[ \t]*['"\\]?([A-Za-z_][\w.-]*)""")
_REASONING = re.compile(  # Unless it is quoted as code.
    r"(?:(?<!`)|(?<=``))(?P<open><|\[(?=/?THINK]))(?P<end>/?)(?P<name>(?i:think|thinking|thought|reasoning)[]>])"
)
# After one of these, a block with no label is some output, or the prose between two blocks.
_STRANGE_FENCE = re.compile(r"^[ \t]*[^`\s].*```\w*[ \t]*$|```[ \t]*(\w*sh\b|shell|console|terminal|cmd)", re.I | re.M)
_PROGRAMS = """apt apt-get awk base64 basename bash cargo cat cd chmod chown cmp conda cp curl cut date df diff dirname
du echo env export file find free g++ gcc git go grep gunzip gzip head hostname id jq kill ln ls lscpu lsof make man
md5sum mkdir mv nano node npm nproc perl pip pip3 printenv printf ps pwd pytest python python3 readlink realpath rm
rmdir sed seq sh sha256sum sleep sort source stat sudo tac tail tar tee touch tr tree uname uniq unzip uptime uv vim wc
wget which whoami xargs xxd zip""".split()  # noqa: SIM905
_SHELL_SYNTAX = re.compile(r"\$ \w|#!/|\.{0,2}/[\w./-]+( |$)|[a-z][\w.+-]*( \S+)*? (--?[a-zA-Z]|\||&&|>)|\w+=\S")
_SUGGESTED = re.compile(r"(?:^|:|\b(?:run|use|try|execute|type)(?: the)?(?: command)?)\s*`([^`\n]+)`", re.I | re.M)
_OTHER_MARKUP = re.compile(
    r"``|^[ \t>]*~~~|</?(bash|shell|command|execute\w*|tool_call|function\w*)\b[^>\n]*>|\[(/bash|TOOL_CALLS)]"
    r'|[{,]\s*"(command|cmd)"\s*:|^(Command|Action|Run): *[a-z./]',
    re.M,
)
_SHELL_TOOL = re.compile(r"bash|shell|^sh$|terminal|exec|run|command", re.I)


@dataclass(frozen=True)
class _Block:
    language: str
    code: str | None
    """None if its fence is never closed."""
    span: range


def command_in(reply: str, strict: bool = False) -> str:
    """The first block that is labelled as shell, or else the first with no label. Reasoning is passed over."""
    answer = _without_reasoning(reply)
    blocks = list(_blocks(answer))
    chosen = [block for block in blocks if block.language in _SHELLS]
    if not chosen and not (strict and _says_done(answer)):  # A last report may quote some output.
        chosen = [it for it in blocks if not (it.language or _STRANGE_FENCE.search(answer, 0, it.span.start))]
    commands = [block.code.rstrip() for block in chosen if block.code and block.code.strip()]
    if strict and len(set(commands)) > 1:
        raise ValueError(f"there are {len(commands)} blocks, and only one can run")
    return next(iter(commands), "")


def leaves_block_open(reply: str) -> bool:
    return any(block.code is None for block in _blocks(reply))


def require_finish(reply: str, strict: bool) -> None:
    """For a reply with no command: raises unless it says that the task is done."""
    answer = _without_reasoning(reply).strip()
    if not answer:
        raise ValueError("the reply has no answer")
    if leaves_block_open(answer):
        raise ValueError("a block is not closed")
    if strict and _says_done(answer):
        return
    if _OTHER_MARKUP.search(answer):
        raise ValueError("there is no bash block with a command in it")
    if any(map(_is_command, [*answer.splitlines(), *_SUGGESTED.findall(answer)])):
        raise ValueError("the command is not in a bash block")
    if strict:
        raise ValueError("there is neither a command nor the line DONE")


def command_of(call: Message) -> str:
    """Of a call to a tool that runs shell commands, whatever it is named."""
    name, text = call["function"]["name"], call["function"]["arguments"]
    if (arguments := arguments_of(call)) is None:
        raise ValueError(f"the arguments of {name} are not a JSON object: {text[:200]}")
    command = arguments.get("command", arguments.get("cmd"))
    if isinstance(command, list) and all(isinstance(word, str) for word in command):
        command = shlex.join(command)
    # An editor's `command` is a verb of its own, and comes with a path.
    if not (isinstance(command, str) and command.strip() and (len(arguments) == 1 or _SHELL_TOOL.search(name))):
        raise ValueError(f"the call to {name} has no shell command as its `command`")
    return command


def _says_done(answer: str) -> bool:
    return answer.strip().rpartition("\n")[2].strip(" \t*_`.!").upper() == "DONE"


def _is_command(line: str) -> bool:
    words = line.split()
    is_sentence = len(words) > 2 and re.search(r"\w[.!?:]$", words[-1]) and not re.match(r"--?\w", words[1])
    return bool(words and not is_sentence and (words[0] in _PROGRAMS or _SHELL_SYNTAX.match(" ".join(words[:20]))))


def _without_reasoning(reply: str) -> str:
    """A tag inside a block is part of the command. A chat template may have opened the reasoning for the model."""
    reply = reply.replace("\r\n", "\n")
    while True:
        code = [block.span for block in _blocks(reply) if block.code is not None]
        tag = next((tag for tag in _REASONING.finditer(reply) if not any(tag.start() in span for span in code)), None)
        if not tag:
            return reply
        before, after = reply[: tag.start()], reply[tag.end() :]
        reply = after if tag["end"] else before + after.partition(f"{tag['open']}/{tag['name']}")[2]


def _blocks(text: str) -> Iterator[_Block]:
    lines, at, offset = text.split("\n"), 0, 0
    while at < len(lines):
        end = at
        if opening := _FENCE.match(lines[at]):
            closing = _closing_line(lines, at + 1, len(opening[2]))
            end = len(lines) if closing is None else closing
            # Inside a list, the fence's own indentation is not part of the command.
            code = "\n".join(line.removeprefix(opening[1]) for line in lines[at + 1 : end])
            span = range(offset, offset + sum(len(line) + 1 for line in lines[at:end]))
            yield _Block(opening[3].lower(), None if closing is None else code, span)
        offset += sum(len(line) + 1 for line in lines[at : end + 1])
        at = end + 1


def _closing_line(lines: list[str], at: int, ticks: int) -> int | None:
    """Unlike in Markdown, blocks nest and a here-document may hold fences, as when a command writes a README."""
    depth = 1
    while at < len(lines):
        if (fence := _FENCE.match(lines[at])) and len(fence[2]) >= ticks:
            if not (depth := depth + (1 if fence[3] else -1)):
                return at
        elif lines[at].rstrip().endswith("`" * ticks):  # What follows may be prose, up to some later fence.
            return None
        elif document := _HERE_DOCUMENT.search(lines[at]):
            at = next((end for end in range(at + 1, len(lines)) if lines[end].strip() == document[1]), at)
        at += 1
    return None
