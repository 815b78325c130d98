"""What is measured beside what."""

import os
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from treesearch import Node, Sandbox
from treesearch.benchmark.harness import Harness
from treesearch.benchmark.timing import (
    Contender,
    ContenderUnavailable,
    Sample,
    Scenario,
    family,
    resident_bytes,
    timed,
    write_durably,
)
from treesearch.benchmark.workload import COMPUTE, LOAD, PROVE, dirty, require_proof


def _floor(lab: Harness) -> Contender:
    floor = lab.floor
    return lambda: lab.run(floor.step())


def _gvisor(lab: Harness, *lines: str, line: str = PROVE) -> Contender:
    return partial(lab.gvisor.step, lab.gvisor.make(*lines), line)


def _hot(lab: Harness, tip: Node) -> Contender:
    def step() -> Sample:
        nonlocal tip
        for _ in range(20):
            sample, tip = lab.step(tip, start=None)
            if tip.timings.start == "hot":
                return sample
        raise ContenderUnavailable("each VM went stale before its next step, as Firecracker's do on a slow host")

    step()
    return step


def starts(lab: Harness) -> Scenario:
    def warmed() -> Sample:
        lab.empty.warm()
        return lab.step(lab.empty, start="warmed")[0]

    ours = {"cold": lab.cold(lab.empty), **lab.peer("hot", lambda: _hot(lab, lab.start())), "warmed": warmed}
    ours["cold with a cwd"] = lambda: lab.step(lab.empty, cwd="/tmp")[0]  # Which envd's shortcut leaves to Python.
    return Scenario(lab.peer("floor", lambda: _floor(lab)) | ours, lab.scaled(30))


def sustained(lab: Harness) -> Scenario:
    """Back to back, so that refilling the pools is paid for."""
    return Scenario({"sustained cold": lab.cold(lab.empty)}, lab.scaled(40), rest=0)


def fan_out(lab: Harness) -> Scenario:
    def at_once() -> Contender:
        floor = lab.floor
        return lambda: lab.run(floor.steps_at_once(16))

    ours = {f"fan-out {forks}": lab.cold(lab.empty, forks=forks) for forks in (1, 4, 16)}
    peers = lab.peer("fan-out floor", lambda: _floor(lab)) | lab.peer("16 floors at once", at_once)
    return Scenario(peers | ours, lab.scaled(5), rest=0.5)


def loaded(lab: Harness) -> Scenario:
    def full() -> Contender:
        floor = lab.new_floor("full", LOAD)
        return lambda: lab.run(floor.step(full=True))

    with tempfile.TemporaryDirectory() as context:
        Path(context, "Dockerfile").write_text("FROM base\n")
        lab.client.build(context, name="large", memory_mib=4096)
    ours = {
        "empty": lab.cold(lab.empty),
        "loaded": lab.cold(lab.loaded),
        "4 GiB": lab.cold(lab.start(template="large")),
    }
    peers = lab.peer("gVisor", lambda: _gvisor(lab, LOAD)) | lab.peer("full snapshots", full)
    return Scenario(ours | peers, lab.scaled(12), rest=0.3)


def replay(lab: Harness) -> Scenario:
    """Reaching the loaded state with no snapshot of it: the root is forked, and its history run again."""

    def again() -> Sample:
        sample = Sample()
        with timed(sample, "ms"), lab.client.node(str(lab.empty.parent)).branch()[0] as box:
            box.run(LOAD, timeout=3600)
            require_proof(box.run(PROVE).stdout)
        return sample

    return Scenario({"replay": again, "restore instead": lab.cold(lab.loaded)}, 1 if lab.quick else 2)


def depth(lab: Harness) -> Scenario:
    contenders, node, reached = {}, lab.start(), 1
    for wanted in (1, 10, 100) if lab.quick else (1, 10, 100, 1000):
        node, reached = lab.grow(node, *[PROVE] * (wanted - reached)), wanted
        contenders[f"depth {wanted}"] = lab.cold(node)
    return Scenario(contenders, lab.scaled(15))


def jumps(lab: Harness) -> Scenario:
    chance, nodes = random.Random(0), [lab.start()]
    while len(nodes) < lab.scaled(500):
        node = chance.choice(nodes)
        for _ in range(10):
            nodes.append(node := lab.grow(node, f"echo {len(nodes)} > /file{len(nodes)}"))
    jump = {"random node": lambda: lab.step(chance.choice(nodes))[0]}
    return Scenario({"same node": lab.cold(nodes[len(nodes) // 2])} | jump, lab.scaled(30))


def dirty_sizes(lab: Harness) -> Scenario:
    def ours(where: str, mib: int) -> Sample:
        sample, child = lab.step(lab.empty, dirty(where, mib), start=None)
        child.prune()
        return sample

    def plain(mib: int) -> Sample:
        sample, block = Sample(), os.urandom(1 << 20)
        with timed(sample, "ms"):
            sample["bytes"] = write_durably(lab.folder / "plain", [block] * mib)
        (lab.folder / "plain").unlink()
        return sample | {"capture_ms": sample["ms"]}

    contenders: dict[str, Contender] = {}
    for mib in (4, 32) if lab.quick else (4, 32, 256):
        contenders |= {f"{where} MiB {mib}": partial(ours, where, mib) for where in ("memory", "disk")}
        contenders[f"plain write MiB {mib}"] = partial(plain, mib)
    return Scenario(contenders, lab.scaled(3), rest=0.3)


def checkpoints(lab: Harness) -> Scenario:
    """One sandbox at its first ten checkpoints, beside another at its last ten of fifty."""

    def checkpoint(box: Sandbox) -> Sample:
        sample = Sample()
        require_proof(box.run(f"date >> /log; sync; {PROVE}").stdout)
        with timed(sample, "ms"):
            sample["bytes"] = box.checkpoint().size.stored
        return sample

    young, old = map(lab.enter_context, lab.empty.branch(2))
    for _ in range(40):
        checkpoint(old)
    return Scenario(
        {"checkpoints 1-10": partial(checkpoint, young), "checkpoints 41-50": partial(checkpoint, old)}, 10, 0
    )


def compute(lab: Harness) -> Scenario:
    """The row that emulation loses."""
    peer = lab.peer("CPU-heavy on gVisor", lambda: _gvisor(lab, line=COMPUTE))
    return Scenario({"CPU-heavy": lab.cold(lab.empty, COMPUTE)} | peer, lab.scaled(3))


def memory(lab: Harness) -> Scenario:
    """The host's memory for one more idle sibling that has answered. Ours counts the server and the disk server too."""
    few, many = lab.scaled(20), lab.scaled(100)

    def ours() -> Sample:
        boxes, marks = list[Sandbox](), []
        for count in (few, many):
            while len(boxes) < count:
                boxes += lab.empty.branch()
                require_proof(boxes[-1].run(PROVE).stdout)
            marks.append(resident_bytes(family(lab.client.server()["pid"])))
        for box in boxes:
            box.close()
        return {"resident": (marks[1] - marks[0]) / (many - few), "live": many}

    def bare() -> Contender:
        floor = lab.floor
        return lambda: {"resident": lab.run(floor.idle_siblings(few, many))}

    return Scenario({"idle sibling": ours} | lab.peer("idle bare monitor", bare), 1)


HEATS: dict[str, Callable[[Harness], Scenario]] = {
    heat.__name__: heat
    for heat in (starts, sustained, fan_out, loaded, replay, depth, jumps, dirty_sizes, compute, memory, checkpoints)
}
