"""Memory that sandboxes are allocated, against what the host spends on them.

Each sandbox starts from `base` and takes the steps of a small coding agent. Then all of them wait, as for a model.
Used memory is the proportional set size of the server, its disk server and its monitors, so shared pages count once.
"""

import os

from tests.servers import Server
from treesearch.benchmark.timing import resident_bytes

SANDBOXES = int(os.environ.get("BENCH_SANDBOXES", "32"))
ALLOCATED_MIB = 512
STEPS = (
    "mkdir /work; cd /work; git init -q; echo 'def add(a, b): return a + b' > add.py",
    "cd /work; python3 -c 'import add; assert add.add(1, 2) == 3'",
    "cd /work; git add .; git diff --cached; grep -rn add . --include='*.py'",
)


def used_mib(server):
    return resident_bytes({server.process.pid, *server.processes()}) / (1 << 20)


def test_allocated_against_used(benchmark, tmp_path):
    with Server(tmp_path / "data") as server:
        client = server.start(max_vms=SANDBOXES + 1, spare_memory_mib=0)
        used = {"empty": used_mib(server)}

        def work():
            for _ in range(SANDBOXES):
                box = client.start()
                assert [box.run(step, timeout=600).exit_code for step in STEPS] == [0] * len(STEPS)

        benchmark.pedantic(work, rounds=1)
        used["running"] = used_mib(server)
        for box in client.sandboxes():
            box.pause()
        used["paused"] = used_mib(server)

    allocated = SANDBOXES * ALLOCATED_MIB
    benchmark.extra_info.update(
        workload=STEPS,
        sandboxes=SANDBOXES,
        allocated_mib=allocated,
        **{f"used_mib_{phase}": round(mib) for phase, mib in used.items()},
        allocated_over_used=round(allocated / used["running"], 1),
    )
    assert used["paused"] < used["running"] < allocated
