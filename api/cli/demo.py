"""treesearch demo"""

import difflib
import json
import os
import re
import statistics
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import treesearch
from api.cli.options import Commands, DataDir, Runtime, VmOptions
from api.cli.output import say
from api.cli.progress import live_tree
from treesearch import InvalidRequest, Node, Tree
from treesearch.algorithms import Search, mcts
from treesearch.demo import inputs
from treesearch.demo.repair import Repair, Verdict, verdict
from treesearch.display import brief, duration, size
from treesearch.sdk.operations import run_blocking

commands = Commands()

_MAX_EDITS = 4


@commands.command()
def demo(
    vm: VmOptions,
    program: Annotated[Path | None, typer.Option(help="A Python file with a function of the same name.")] = None,
    cases: Annotated[
        Path | None, typer.Option(help="JSON Lines: a list of the arguments' list and the result.")
    ] = None,
    nodes: Annotated[int, typer.Option(min=1, help="Give up after this many forks.")] = 200,
    seconds: Annotated[float, typer.Option(min=1, help="Or after this much time in VMs, added up.")] = 900,
    loops: Annotated[int, typer.Option(min=1, max=10**8, help="Calls and loop turns that any case may take.")] = 10_000,
    runtime: Runtime = None,
    data_dir: DataDir = None,
) -> None:
    """Watch MCTS repair a Python program in forked VMs. Exits 0 only if every case passes."""
    if bool(program) != bool(cases):
        raise InvalidRequest("give both --program and --cases, or neither")
    problem = inputs.load(program, cases) if program and cases else inputs.sample()
    total = len(problem.cases)
    with treesearch.local(data_dir, runtime=runtime, **asdict(vm)) as client:
        budget = {"nodes": nodes + 1, "depth": _MAX_EDITS + 1, "seconds": seconds}
        name = f"demo-{problem.function[:100]}-{time.strftime('%Y%m%d-%H%M%S')}"
        tree = client.tree(name, budget=budget, on_log=lambda line: say(line, "dim"))
        say(f"Starting a judge in a VM. It keeps {problem.file} and its {total} cases in memory, and nowhere else.")
        repair = Repair(tree, problem, loops)
        if repair.first.passed == total:
            return say(f"All {total} cases pass already, so there is nothing to repair.", "bold green")
        say(f"{repair.first.passed} of {total} cases pass. Each step forks a VM, whose judge tries some mutations")
        say(f"and keeps the best. The budget is {nodes} forks, {seconds:g} s in VMs and {_MAX_EDITS} edits.\n")
        parallel = min(max(os.cpu_count() or 1, 2), 4)
        with live_tree(tree, repair.root, lambda node: _store_label(tree, node, repair)) as show:
            search = Search(tree, repair.policy, repair.scorer, parallel=parallel, goal=1, on_node=show)
            outcome = mcts(search, exploration=0.1, width=4, widening=0.4, loss=repair.root.reward or 0)
        best = (outcome.best and verdict(outcome.best)) or repair.first
        _report(problem, best if best.passed > repair.first.passed else repair.first, outcome.reason)
        _report_costs(tree, list(search.nodes.values()))
        _offer_browser(tree, data_dir)
    raise typer.Exit(0 if best.passed == total else 1)


def _store_label(tree: Tree, node: Node, repair: Repair) -> str:
    """The browser shows it too, since every action is the same command."""
    label = _label(tree, node, repair)
    node.update(metadata={"label": re.sub(r"^ ?\d+/\d+  (line \d+: )?", "", label)})
    return label


def _label(tree: Tree, node: Node, repair: Repair) -> str:
    if not (result := verdict(node)):
        return "the program brought the judge down"
    score = f"{result.passed:>2}/{len(repair.problem.cases)}"
    if node == repair.root:
        return f"{score}  {repair.problem.file}"
    before = verdict(tree.node(node.parent or "")) or result
    for number, (old, new) in enumerate(zip(before.source.split("\n"), result.source.split("\n"), strict=False), 1):
        if old != new:
            return f"{score}  line {number}: {brief(new)}"
    return f"{score}  no mutation made a difference"


def _report(problem: inputs.BuggyProgram, best: Verdict, reason: str) -> None:
    say()
    before, after = (source.split("\n")[:-1] for source in (problem.source, best.source))
    for line in difflib.unified_diff(before, after, f"a/{problem.file}", f"b/{problem.file}", lineterm=""):
        say(line, {"+": "green", "-": "red", "@": "cyan"}.get(line[0], ""))
    if not best.failures:
        return say(f"\nRepaired: all {best.passed} cases pass.", "bold green")
    why = f"the budget is spent; --{reason} raises it" if reason in ("nodes", "seconds") else "no mutation is left"
    say(f"\nNot repaired: at best {best.passed} of {len(problem.cases)} cases pass, and {why}.", "bold red")
    for number, what in best.failures:
        say(f"  The case on line {number} expects {brief(json.dumps(problem.cases[number][1]))}, but {brief(what)}")
    if any(what == "runs too long" for _, what in best.failures):
        say("  If those cases are large and not endless, raise --loops.")


def _report_costs(tree: Tree, searched: list[Node]) -> None:
    """Of the whole tree, and counted as the browser's charts count."""
    if not searched:
        return
    origin, *nodes = tree.nodes()
    memory = run_blocking(tree._transport.call("GET", f"/v1/browser/trees/{tree.id}/outline"))["full_snapshot"]
    tried = sum(result.tried for node in searched if (result := verdict(node)))
    say(f"Search:  {tried} mutants in {len(nodes)} forks, in {duration(nodes[-1].created - origin.created)}")
    for title, hot in (("Fork:   ", False), ("Resume: ", True)):
        if times := [node.timings.restore_ms for node in nodes if (node.timings.start != "cold") == hot]:
            what = "steps that found a VM waiting" if hot else "restores from a snapshot"
            say(f"{title} {statistics.median(times):.0f} ms, the median of {len(times)} {what}")
    say(f"Capture: {statistics.median(node.timings.capture_ms for node in nodes):.0f} ms, the median")
    stored, full = sum(node.size.stored for node in nodes), memory * len(nodes)
    say(f"Stored:  {size(stored)} uncompressed. Full snapshots would take {size(full)}, or {full / stored:.3g}x,")
    say(f"         counting only the {size(memory)} of memory that the root has in use, and no disk.")


def _offer_browser(tree: Tree, data_dir: Path | None) -> None:
    if data_dir:
        say(f"\nThe tree {tree.name} is kept. To browse it later: treesearch serve --data-dir {data_dir}")
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        say(f"\nBrowse the tree at {tree.browser_url()}\nPress Enter to stop the server.")
        with suppress(EOFError, KeyboardInterrupt):
            input()
    elif not data_dir:
        say("\nTo browse the tree, run the demo on a terminal, or keep it with --data-dir DIR.")
