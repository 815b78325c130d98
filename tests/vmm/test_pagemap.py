"""This process stands in for the monitor: all that matters is a private mapping of an image."""

import mmap
import os
import subprocess

import numpy as np
import pytest

from vmm.machine import PAGE, MachineError
from vmm.memory import pagemap
from vmm.memory.pagemap import GuestMemory, private_mappings

PAGES = 40_000
LOW = 30_000


@pytest.fixture(params=["scan", "entries"], autouse=True)
def kernel(request, monkeypatch):
    if request.param == "entries":
        monkeypatch.setattr(pagemap, "_PAGEMAP_SCAN", pagemap._PAGEMAP_SCAN + 1)  # refused, as by an old kernel


@pytest.fixture
def image(tmp_path):
    path = tmp_path / "an image"
    with path.open("wb") as file:
        file.write(b"\x07" * 8 * PAGE)
        file.truncate(PAGES * PAGE)
    return path


def map_privately(image, first, count):
    with image.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), count * PAGE, mmap.MAP_PRIVATE, offset=first * PAGE)
    return np.frombuffer(mapping, np.uint8).reshape(count, PAGE)


def test_exactly_the_written_pages_are_found_and_read_across_regions(image):
    low, high = map_privately(image, 0, LOW), map_privately(image, LOW, PAGES - LOW)
    memory = GuestMemory(os.getpid(), private_mappings(os.getpid(), image), PAGES * PAGE)
    assert low[:16].sum() == 7 * 8 * PAGE  # reading is not writing
    assert memory.read_pages(memory.written_pages()).shape == (0, PAGE)

    # More runs than one scan or one read takes, then a long run over the regions' border, then the last page.
    written = np.r_[1:20_000:2, LOW - 700 : LOW + 700, PAGES - 1]
    marks = (written % 251).astype(np.uint8)
    low[written[written < LOW], 9] = marks[written < LOW]
    high[written[written >= LOW] - LOW, 9] = marks[written >= LOW]

    assert np.array_equal(memory.written_pages(), written)
    expected = np.zeros((len(written), PAGE), np.uint8)
    expected[written < 8] = 7
    expected[:, 9] = marks
    assert np.array_equal(memory.read_pages(written), expected)
    assert (memory.read_pages(np.array([2])) == 7).all()
    with pytest.raises(ValueError, match="only pages"):
        memory.read_pages(np.array([PAGES]))


def test_mappings_that_miss_part_of_the_guest_are_refused(image):
    low = map_privately(image, 0, LOW)
    with pytest.raises(MachineError, match="do not add up"):
        GuestMemory(os.getpid(), private_mappings(os.getpid(), image), low.nbytes + PAGE)


def test_a_dead_process_is_an_error_and_not_an_unchanged_guest():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(b"x")
        child.stdout.read(1)
        region = private_mappings(child.pid, None)[0]
        memory = GuestMemory(child.pid, [region], region.size)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(OSError):
            memory.written_pages()
