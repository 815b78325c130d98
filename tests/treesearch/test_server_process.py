"""What a server sets up for its whole process, tried in a process of its own."""

import subprocess
import sys

OLD_CYCLE = """
import gc, threading, weakref
from treesearch import server_process

class Cycle:
    pass

cycle, freed = Cycle(), threading.Event()
cycle.itself = cycle
weakref.finalize(cycle, freed.set)
gc.collect()
server_process.TRIM_SECONDS = 0.001
server_process.prepare_process()
del cycle
assert freed.wait(60)
"""


def test_a_quiet_server_frees_a_cycle_that_has_outlived_a_collection():
    subprocess.run([sys.executable, "-c", OLD_CYCLE], check=True)
