"""Reading a program and its cases, as people really save them."""

import ast
import json
import tokenize
import warnings
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

from treesearch.decoding import decode
from treesearch.errors import InvalidRequest

MAX_PROGRAM = 64 << 10
MAX_CASES = 4 << 20
_SAMPLE = Path(__file__).with_name("sample")
_FORM = "each line is [[arguments...], expected], such as [[2, 3], 5]"


@dataclass(frozen=True)
class BuggyProgram:
    file: str
    function: str
    source: str
    cases: dict[int, Any]
    """`[arguments, expected]`, by line."""


def sample() -> BuggyProgram:
    return BuggyProgram("free_slots.py", *_program(_SAMPLE / "free_slots.py.txt"), _cases(_SAMPLE / "free_slots.jsonl"))


def load(program: Path, cases: Path) -> BuggyProgram:
    return BuggyProgram(program.name, *_program(program), _cases(cases))


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _program(path: Path) -> tuple[str, str]:
    data = _read(path, MAX_PROGRAM)
    try:
        # Python lets a source name its encoding in a comment, whose line may itself hold any bytes.
        declared, _ = tokenize.detect_encoding(BytesIO(decode(data, "latin-1").encode()).readline)
        source = decode(data, declared)
        body = parse(source).body
    except SyntaxError as error:
        raise InvalidRequest(f"{path} line {error.lineno or 1} is not valid Python: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InvalidRequest(f"{path} cannot be read as Python ({error}); save it as UTF-8") from None
    names, wanted = [node.name for node in body if isinstance(node, ast.FunctionDef)], path.name.partition(".")[0]
    alike = [name for name in names if name.lower() == wanted.lower().replace("-", "_")]
    if wanted not in names and not alike and len(names) != 1:
        found = f"it has {', '.join(names)}" if names else "it has none"
        raise InvalidRequest(f"{path} defines no function {wanted} ({found}); name the file after the function")
    return wanted if wanted in names else (alike or names)[0], source.rstrip("\n") + "\n"


def _cases(path: Path) -> dict[int, Any]:
    cases = {}
    try:
        lines = decode(_read(path, MAX_CASES)).split("\n")
    except UnicodeError as error:
        raise InvalidRequest(f"{path} is not UTF-8 ({error}); save it as that") from None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            cases[number] = case = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InvalidRequest(f"{path} line {number} is not JSON ({cause}); {_FORM}") from None
        if not (isinstance(case, list) and len(case) == 2 and isinstance(case[0], list)):
            raise InvalidRequest(f"{path} line {number} is not a case; {_FORM}")
    if not cases:
        raise InvalidRequest(f"{path} has no cases; {_FORM}")
    return cases


def _read(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    if len(data) > most:
        raise InvalidRequest(f"{path} is larger than the demo's limit of {most >> 10} KiB")
    return data
