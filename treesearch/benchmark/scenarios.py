"""The scenarios: the real steps, and then what a fork itself costs. Each sets up the contenders that it compares."""

import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from treesearch import InvalidRequest, Node, Sandbox
from treesearch.benchmark import timing
from treesearch.benchmark.harness import Harness
from treesearch.benchmark.real_steps import LIBRARY_TESTS, WORKLOADS
from treesearch.benchmark.runner import Step
from treesearch.benchmark.service import wait_for_background_work
from treesearch.benchmark.timing import TIMEOUT, Contender, ContenderUnavailable, Sample, Scenario, timed
from treesearch.benchmark.workload import ALLOCATE_AND_EXIT, LOAD, PROVE, START, dirty, require_proof


def _baseline(harness: Harness, at_once: int | None = None) -> Contender:
    baseline = harness.baseline
    return lambda: harness.run(baseline.steps_at_once(at_once) if at_once else baseline.step())


def _hot(harness: Harness, leaf: Node) -> Contender:
    def step() -> Sample:
        nonlocal leaf
        for _ in range(20):
            sample, leaf = harness.step(leaf, start=None)
            if leaf.timings.start == "hot":
                return sample
        raise ContenderUnavailable("each VM went stale before its next step, as Firecracker's do on a slow host")

    step()
    return step


def starts(harness: Harness) -> Scenario:
    def warmed() -> Sample:
        harness.empty.warm()
        return harness.step(harness.empty, start="warmed")[0]

    hot = harness.if_available("hot", lambda: _hot(harness, harness.start()))
    ours = {"cold": harness.cold(harness.empty), **hot, "warmed": warmed}
    return Scenario(harness.if_available("baseline", lambda: _baseline(harness)) | ours, harness.scaled(30))


def sustained(harness: Harness) -> Scenario:
    """Back to back, so that refilling the pools is paid for."""
    return Scenario({"sustained cold": harness.cold(harness.empty)}, harness.scaled(40), settle_seconds=0)


def fan_out(harness: Harness) -> Scenario:
    """After a wide expand the server starts as many monitors for the next one, so the turns are far apart."""
    ours = {f"fan-out {forks}": harness.cold(harness.empty, forks=forks) for forks in (1, 4, 16)}
    peers = harness.if_available("fan-out baseline", lambda: _baseline(harness))
    peers |= harness.if_available("16 baselines at once", lambda: _baseline(harness, at_once=16))
    return Scenario(peers | ours, harness.scaled(9), settle_seconds=0.5 if harness.quick else 2)


def loaded(harness: Harness) -> Scenario:
    def full() -> Contender:
        baseline = harness.new_baseline(LOAD)
        return lambda: harness.run(baseline.step(full=True))

    with tempfile.TemporaryDirectory() as context:
        Path(context, "Dockerfile").write_text("FROM base\n")
        harness.client.build(context, name="large", memory_mib=4096)
    ours = {
        "empty": harness.cold(harness.empty),
        "loaded": harness.cold(harness.loaded),
        "4 GiB": harness.cold(harness.start(template="large")),
    }
    peers = harness.if_available("loaded runsc", lambda: harness.new_runsc(START, LOAD).prove)
    peers |= harness.if_available("full snapshots", full)
    return Scenario(ours | peers, harness.scaled(12), settle_seconds=0.3)


def replay(harness: Harness) -> Scenario:
    """Reaching the loaded state with no snapshot of it: the root is forked, and its history run again."""

    def run_again() -> Sample:
        sample = Sample()
        with timed(sample, "ms"), harness.client.node(str(harness.empty.parent)).branch()[0] as box:
            box.run(LOAD, timeout=TIMEOUT)
            require_proof(box.run(PROVE).stdout)
        return sample

    return Scenario({"replay": run_again, "restore instead": harness.cold(harness.loaded)}, 1 if harness.quick else 2)


def depth(harness: Harness) -> Scenario:
    contenders, node, reached = {}, harness.start(), 1
    for wanted in (1, 10, 100) if harness.quick else (1, 10, 100, 1000):
        node, reached = harness.extend(node, *[PROVE] * (wanted - reached)), wanted
        contenders[f"depth {wanted}"] = harness.cold(node)
    return Scenario(contenders, harness.scaled(15))


def jumps(harness: Harness) -> Scenario:
    rng, nodes = random.Random(0), [harness.start()]
    while len(nodes) < harness.scaled(500):
        node = rng.choice(nodes)
        for _ in range(10):
            nodes.append(node := harness.extend(node, f"echo {len(nodes)} > /file{len(nodes)}"))
    jump = {"random node": lambda: harness.step(rng.choice(nodes))[0]}
    return Scenario({"same node": harness.cold(nodes[len(nodes) // 2])} | jump, harness.scaled(30))


def dirty_sizes(harness: Harness) -> Scenario:
    run_ms: dict[int, float] = {}

    def ours(where: str, mib: int) -> Sample:
        sample, child = harness.step(harness.empty, dirty(where, mib), start=None)
        child.prune()
        run_ms[mib] = sample["run_ms"]
        return sample

    def plain_write(mib: int) -> Sample:
        # It waits as long as a capture does. In a VM, memory that a prune has only just freed is far quicker to fill.
        time.sleep(run_ms[mib] / 1000)
        sample, block = Sample(), os.urandom(1 << 20)
        with timed(sample, "ms"):
            sample["bytes"] = timing.write_durably(harness.folder / "plain", [block] * mib)
        (harness.folder / "plain").unlink()
        return sample | {"capture_ms": sample["ms"]}

    contenders: dict[str, Contender] = {}
    for mib in (4, 32) if harness.quick else (4, 32, 256):
        contenders |= {f"{where} MiB {mib}": partial(ours, where, mib) for where in ("memory", "disk")}
        contenders[f"plain write MiB {mib}"] = partial(plain_write, mib)
    return Scenario(contenders, harness.scaled(3), settle_seconds=0.3)


def freed_memory(harness: Harness) -> Scenario:
    runner = harness.service("vm")
    measure = partial(runner.measure, runner.parent(Step("true")), [Step(ALLOCATE_AND_EXIT, "200\n")])
    return Scenario({"allocate and exit": measure}, 1)


def _checkpoint(box: Sandbox) -> Sample:
    sample = Sample()
    require_proof(box.run(f"date >> /log; sync; {PROVE}").stdout)
    with timed(sample, "ms"):
        sample["bytes"] = box.checkpoint().size.stored
    return sample


def checkpoints(harness: Harness) -> Scenario:
    """One sandbox at its first ten checkpoints, beside another at its last ten of fifty."""
    early, late = map(harness.enter_context, harness.empty.branch(2))
    for _ in range(40):
        _checkpoint(late)
    first, last = partial(_checkpoint, early), partial(_checkpoint, late)
    return Scenario({"checkpoints 1-10": first, "checkpoints 41-50": last}, 10, settle_seconds=0)


def dirty_sandbox(harness: Harness) -> Scenario:
    """Small checkpoints of two sandboxes, of which one has filled 200 MiB, still holds it, and has stored it."""
    before, after = map(harness.enter_context, harness.empty.branch(2))
    require_proof(after.run(dirty("memory", 200), timeout=TIMEOUT).stdout)
    for box in (before, after):
        _checkpoint(box)
    wait_for_background_work(harness.cpu, harness.folder / "data/store")
    small = {"checkpoint before": partial(_checkpoint, before), "checkpoint after 200 MiB": partial(_checkpoint, after)}
    return Scenario(small, harness.scaled(20))


def memory(harness: Harness) -> Scenario:
    """The host's memory for one more idle sibling that has answered. Ours counts the server and the disk server too."""
    few, many = harness.scaled(20), harness.scaled(100)

    def ours() -> Sample:
        boxes, resident = list[Sandbox](), []
        for count in (few, many):
            while len(boxes) < count:
                boxes += harness.empty.branch()
                require_proof(boxes[-1].run(PROVE).stdout)
            resident.append(timing.resident_bytes(timing.process_tree(harness.client.server()["pid"])))
        for box in boxes:
            box.close()
        return {"resident": (resident[1] - resident[0]) / (many - few), "live": many}

    def bare() -> Contender:
        baseline = harness.baseline
        return lambda: {"resident": harness.run(baseline.idle_siblings(few, many))}

    return Scenario({"idle sibling": ours} | harness.if_available("idle bare monitor", bare), 1)


_FORKS = (
    starts,
    sustained,
    fan_out,
    loaded,
    replay,
    depth,
    jumps,
    dirty_sizes,
    freed_memory,
    memory,
    checkpoints,
    dirty_sandbox,
)
SCENARIOS: dict[str, Callable[[Harness], Scenario]] = {
    **{workload.name: workload.scenario for workload in WORKLOADS},
    **{scenario.__name__: scenario for scenario in _FORKS},
}
_OTHER_NAMES = {"real_steps": [workload.name for workload in WORKLOADS], "compute": [LIBRARY_TESTS.name]}


def chosen(only: Iterable[str]) -> list[str]:
    """The scenarios that those names stand for, or all of them for none."""
    names = [name for each in only for name in _OTHER_NAMES.get(each, [each])]
    if unknown := [name for name in names if name not in SCENARIOS]:
        raise InvalidRequest(f"there is no scenario {unknown[0]!r}; there are: real_steps, {', '.join(SCENARIOS)}")
    return list(dict.fromkeys(names or SCENARIOS))
