"""The conformance suite again, on real Firecracker: directly where KVM works, otherwise in an emulated host."""

import compileall
import os
import re
import sys
import sysconfig
from pathlib import Path

import pytest

from tests import nested
from tests.storage.helpers import ublk_obstacle
from treesearch.settings import Settings
from treesearch.worker.bootstrap import preview_choice
from vmm.bootimage import base_disk, cache_dir

CHECKOUT = Path(__file__).parents[2]
MONITOR_TESTS = CHECKOUT / "tests/vmm/test_machine.py"
QUICK = f"{MONITOR_TESTS.name} and not slow"
"""Tests with a server are all in the slow part, so that only one emulated host makes a trial and boots `base`."""


def conformance_files():
    """Named one by one, because merely importing the other tests takes the emulated host a long time."""
    marked = re.compile(r"pytest\.mark\.conformance\b")
    return sorted(str(path) for path in CHECKOUT.glob("tests/**/test_*.py") if marked.search(path.read_text()))


def compile_bytecode():
    for folder in (sysconfig.get_path("purelib"), *(init.parent for init in CHECKOUT.glob("*/__init__.py"))):
        compileall.compile_dir(folder, quiet=2, rx=re.compile(r"/(mypy|mypyc|pip|tests)/"))


@pytest.mark.timeout(2700)
@pytest.mark.parametrize("part", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
async def test_the_conformance_suite_passes_on_firecracker(part):
    cache = cache_dir()
    base_disk(cache, print)
    choice = await preview_choice(Settings(monitor="auto"), print)
    direct = choice.monitor.compatibility.monitor == "firecracker"
    marked = "conformance and not ublk" if direct and ublk_obstacle() else "conformance"
    chosen = ["-k", f"not ({QUICK})", *conformance_files()] if part == "slow" else ["-k", QUICK, str(MONITOR_TESTS)]

    command = [sys.executable, "-m", "pytest", "-m", marked, "-vv", "--color=no", "--tb=short"]
    command += ["-p", "no:cacheprovider", "-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", *chosen]
    env = {
        "PATH": os.environ["PATH"],
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TREESEARCH_CACHE_DIR": str(cache),
        "TREESEARCH_MONITOR": "firecracker",
    }
    if direct:
        lines = nested.run(command, env | {"TREESEARCH_FIRECRACKER": str(choice.monitor.binary)}, CHECKOUT)
    else:
        compile_bytecode()
        env["TREESEARCH_FIRECRACKER"] = str(nested.firecracker_for_tests(cache))
        lines = nested.run_nested(command, env, CHECKOUT, cache)

    printed = []
    for line in lines:
        print(f"  firecracker | {line}", flush=True)
        printed.append(line)
    # A skip, an error or an empty run all read differently. Some slow tests need root, which the emulated host gives.
    harmless = "deselected|warnings?" + "|skipped" * (direct and part == "slow" and os.geteuid() != 0)
    all_passed = re.compile(rf"=+ \d+ passed(, \d+ ({harmless}))* in .* =+")
    assert any(map(all_passed.fullmatch, printed)), "\n".join(printed[-80:])


# Runs a page of code and frees it. The next page of the file then tends to get the same memory, and the same address.
REUSE_PAGES = r"""
import ctypes, mmap, sys

def call(page):
    return ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()

private, answers = (mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC), set()
with open(sys.argv[1], "rb") as file:
    for offset in range(0, file.seek(0, 2), 4096):
        with mmap.mmap(-1, 4096, *private) as page:
            page.write(b"\xb8\1\0\0\0\xc3")
            assert call(page) == 1
        with mmap.mmap(file.fileno(), 4096, *private, offset=offset) as page:
            page.madvise(mmap.MADV_RANDOM)
            answers.add(call(page))
print("answers:", answers)
"""


@pytest.mark.slow
def test_the_emulated_host_runs_a_files_code_and_not_what_its_memory_held_before(tmp_path):
    return_two = b"\xb8\2\0\0\0\xc3"
    (tmp_path / "code").write_bytes(return_two.ljust(4096, b"\0") * 256)
    command = [sys.executable, "-IS", "-c", REUSE_PAGES, str(tmp_path / "code")]
    assert "answers: {2}" in list(nested.run_nested(command, {}, tmp_path, cache_dir()))
