"""What a user's type checker sees of both clients."""

import inspect
import re
import subprocess
import sys

import treesearch
from tests.surface import async_stub, public

OPERATIONS = [
    (owner, name, inspect.isasyncgenfunction(member.__wrapped__))
    for owner in ("Client", "Tree", "Node", "Sandbox")
    for name, member in public.members(getattr(treesearch, owner)).items()
    if hasattr(member, "__wrapped__")
]


def test_the_stub_is_current():
    assert async_stub.FILE.read_text() == async_stub.current(), "run `make surface`"


def test_mypy_sees_every_operation_of_both_clients(tmp_path):
    probes = [
        f"def probe_{kind}{owner}_{name}(it: {kind}{owner}) -> None: reveal_type(it.{name})\n"
        for owner, name, _ in OPERATIONS
        for kind in ("", "Async")
    ]
    program = tmp_path / "program.py"
    program.write_text((public.CHECKOUT / "tests/surface/typed_program.py").read_text() + "".join(probes))
    options = "--strict", "--config-file=", "--follow-imports=silent", "--cache-dir", tmp_path
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, program], cwd=public.CHECKOUT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr

    without_modules = re.sub(r"\b(\w+\.)+", "", done.stdout)
    seen = re.findall(r'Revealed type is "def (\(.*\))(?: -> (.*))?"', without_modules)
    assert len(seen) == 2 * len(OPERATIONS) > 100
    for (_, name, streams), (takes, gives), awaited in zip(OPERATIONS, seen[::2], seen[1::2], strict=True):
        assert gives != "Any", name
        gives = re.sub(r"\b(Node|Sandbox|Tree)\b", r"Async\1", gives or "None")
        gives = f"Async{gives.replace(', None]', ']')}" if streams else f"Coroutine[Any, Any, {gives}]"
        takes = takes.replace("def (Node)", "def (AsyncNode)")
        takes = takes.replace("-> Score | float", "-> Awaitable[Score | float] | Score | float")
        assert awaited == (takes, gives), name
