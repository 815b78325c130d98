"""treesearch search"""

import hashlib
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from api.cli.common import ApiKey, DataDir, Monitor, Url, brief
from api.cli.connect import connected
from api.cli.growth import growing, say
from treesearch import Client, InvalidRequest, Node, NotFound, Tree, algorithms
from treesearch.algorithms import Outcome, Search
from treesearch.algorithms.chat import ChatPolicy
from treesearch.sdk.handle import given
from treesearch.tasks import Task
from treesearch.tasks.released import released_digest

commands = typer.Typer()


class Algorithm(StrEnum):
    mcts = "mcts"
    beam = "beam"
    best_first = "best-first"
    rollouts = "rollouts"


@commands.command()
def search(
    folder: Annotated[Path, typer.Argument(metavar="TASK", help="A folder in Harbor's layout.")],
    base_url: Annotated[
        str, typer.Option(envvar="OPENAI_BASE_URL", help="An OpenAI-compatible endpoint: http://HOST:PORT/v1.")
    ],
    model: Annotated[str, typer.Option(envvar="TREESEARCH_MODEL", help="The model's name at that endpoint.")],
    model_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY", help="The endpoint's key.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="The endpoint's own unless given.")] = None,
    algorithm: Annotated[Algorithm, typer.Option(case_sensitive=False, help="How to search.")] = Algorithm.mcts,
    width: Annotated[int, typer.Option(min=1, help="Samples from a node; also the beam's or the group's size.")] = 2,
    parallel: Annotated[int, typer.Option(min=1, max=256, help="Steps in flight.")] = 4,
    nodes: Annotated[int, typer.Option(min=1, help="Budget: steps in all.")] = 64,
    depth: Annotated[int, typer.Option(min=1, help="Budget: steps on one path.")] = 16,
    seconds: Annotated[float | None, typer.Option(min=0, help="Budget: the steps' time in VMs, added up.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="Budget: tokens, as the endpoint counts them.")] = None,
    goal: Annotated[float, typer.Option(help="The reward that solves the task.")] = 1,
    timeout: Annotated[float, typer.Option(min=1, max=86400, help="Seconds for each command.")] = 120,
    clean: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Grade in a fresh machine that gets only these paths.")
    ] = None,
    template: Annotated[str | None, typer.Option(help="Use this in place of the task's environment.")] = None,
    network: Annotated[bool, typer.Option("--network", help="Let the build and the guests use the network.")] = False,
    name: Annotated[str | None, typer.Option(help="The tree's; made from the task and model unless given.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
    monitor: Monitor = None,
) -> None:
    """Search for a solution to a task, with a model as the policy. Run it again to go on. Exits 0 if solved."""
    task = Task(folder, network=network, template=template, clean=clean or ())
    policy = ChatPolicy(base_url, model, task.instruction, api_key=model_key, temperature=temperature, timeout=timeout)
    digest = released_digest(task.folder) or task.digest()
    identity = hashlib.sha256(repr((digest, model, algorithm.value, template, clean)).encode()).hexdigest()
    name = name or f"{task.folder.name[:100]}-{algorithm}-{identity[:8]}"

    try:
        with connected(url, api_key, data_dir, monitor=monitor, network=network or None) as client:
            tree = _open(client, name, identity, task, template)
            tree.update(budget=given(nodes=nodes, depth=depth, seconds=seconds, cost=tokens), network=task.network)
            if tree.root.reward is None:  # A broken grader shows before any token is spent.
                tree.root.update(reward=task.baseline(tree).reward)
            if (tree.root.reward or 0) >= goal:
                return say("The task's tests pass already, so there is nothing to search for.")
            with growing(tree.root, _label) as show:
                ours = Search(tree, policy, partial(task.scorer, goal=goal), parallel=parallel, goal=goal, on_node=show)
                outcome = _run(algorithm, ours, width, depth)
            _report(tree, outcome)
    except KeyboardInterrupt:
        say(f"\nStopped. The tree {name} is kept; run the same command to go on.")
        raise typer.Exit(130) from None
    raise typer.Exit(0 if outcome.reason == "goal" else 1)


def _open(client: Client, name: str, identity: str, task: Task, template: str | None) -> Tree:
    try:
        tree = client.get_tree(name)
    except NotFound:
        metadata = {"instruction": task.instruction, "search": identity}
        tree = client.tree(name, template or task.template(client, lambda line: say(line, "dim")), metadata=metadata)
    if tree.metadata.get("search") != identity:
        raise InvalidRequest(f"the tree {name!r} has another task, model or algorithm; choose another --name")
    say(f"Going on with {name}, from {tree.spent.nodes} nodes." if tree.spent.nodes else f"Starting {name}.")
    return tree


def _run(algorithm: Algorithm, search: Search, width: int, depth: int) -> Outcome:
    match algorithm:
        case Algorithm.mcts:
            return algorithms.mcts(search, width=width, widening=0.25, exploration=0.5)
        case Algorithm.beam:
            return algorithms.beam(search, width, branching=width)
        case Algorithm.best_first:
            return algorithms.best_first(search, branching=width)
        case Algorithm.rollouts:
            return algorithms.rollouts(search, width, length=depth)


def _command(node: Node) -> str:
    return str(node.action.get("input", "(the model is done)")) if node.action else "(the start)"


def _label(node: Node) -> str:
    return f"{node.reward or 0:.2f}  {brief(_command(node), 80)}"


def _report(tree: Tree, outcome: Outcome) -> None:
    if best := outcome.best:
        say(f"\nThe best path has reward {best.reward:g}, and ends at node {best.id}:", "bold")
        for node in best.path()[1:]:
            say(f"$ {_command(node)}", "cyan")
            if node.observation and (output := brief(node.observation.stdout + node.observation.stderr, 200)):
                say(output, "dim")
    if outcome.faults:
        say(f"\n{len(outcome.faults)} steps were given up, with no reward. The last: {outcome.faults[-1]}")
    flag = {"nodes": "nodes", "depth": "depth", "seconds": "seconds", "cost": "tokens"}.get(outcome.reason)
    why = f"the {flag} budget is spent; raise --{flag} to go on" if flag else "every path has ended; try more --width"
    verdict = "Solved" if outcome.reason == "goal" else f"Not solved: {why}"
    say(f"\n{verdict}. The tree {tree.name} took {tree.spent.nodes} nodes and {tree.spent.cost:.0f} tokens.", "bold")
