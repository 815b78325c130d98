"""treesearch search"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.agent_files import AgentFiles
from api.cli.connect import ServerOptions
from api.cli.options import Clean, Commands, MonitorOptions, Runtime
from api.cli.output import say, warn
from api.cli.progress import live_tree
from api.cli.run_search import RunSearch, report, task_names
from api.cli.runs import record_outcome
from api.cli.task_search import Algorithm, SearchConfig, TaskSearch, cause_of, why_unsolved
from treesearch import Client, InvalidRequest, Node, Observation, Task, Tree, TreesearchError
from treesearch.algorithms import Outcome
from treesearch.display import brief, plural, score
from treesearch.local_files import read_text
from treesearch.models.formatting import label, text_since_reply
from treesearch.sdk.handle import given

commands = Commands()

_MAX_RUN_NAME = 80


@commands.command()
def search(
    server: ServerOptions,
    vm: MonitorOptions,
    folder: Annotated[Path, typer.Argument(metavar="PATH", help="A task in Harbor's layout, or a folder of them.")],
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
    timeout: Annotated[
        float, typer.Option(min=1, max=86400, help="Seconds for each command, or each step of an agent.")
    ] = 120,
    clean: Clean = None,
    runtime: Runtime = None,
    template: Annotated[str | None, typer.Option(help="Use this in place of the task's environment.")] = None,
    network: Annotated[bool, typer.Option("--network", help="Let the build and the guests use the network.")] = False,
    name: Annotated[str | None, typer.Option(help="The tree's; made from the task and model unless given.")] = None,
    run: Annotated[str | None, typer.Option(help="The run's name; for a folder, made up unless given.")] = None,
    jobs: Annotated[int, typer.Option(min=1, max=256, help="Tasks to search at once.")] = 1,
    port: Annotated[list[int] | None, typer.Option(help="Grade in a fresh machine that reaches this port.")] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt, or @FILE.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The most tokens in a reply.")] = None,
    max_output: Annotated[int | None, typer.Option(min=0, help="Characters of output shown to the model.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A string that ends a reply.")] = None,
    tools: Annotated[
        str | None, typer.Option(help="`bash` for the built-in tool, or a JSON list of your own, or @FILE.")
    ] = None,
    extra_body: Annotated[str | None, typer.Option(help="A JSON object to add to each request, or @FILE.")] = None,
    strict: Annotated[
        bool | None, typer.Option("--strict/--no-strict", help="Only the line DONE finishes. On for a folder of tasks.")
    ] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Run this agent in the guest, and fork it at each model call.")
    ] = None,
    agent_files: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="With --agent: add this to each task, as /opt/agent.")
    ] = None,
    exact_tokens: Annotated[
        str | None, typer.Option(metavar="SERVER", help="With --agent: keep token ids, from `vllm` or `llama.cpp`.")
    ] = None,
) -> None:
    """Search a task or a folder of tasks, with a model or an agent. Run it again to go on. Exits 0 if solved."""
    folders = task_names(folder, Task.find(folder))
    single = list(folders.values()) == [folder.expanduser().resolve()]
    if name and (run or not single):
        raise InvalidRequest("--name is for one tree; a run's trees are named after --run and their tasks")
    if run is not None and not (0 < len(run) <= _MAX_RUN_NAME and run.isprintable() and "/" not in run):
        raise InvalidRequest(f"a run's name has 1 to {_MAX_RUN_NAME} printable characters, and no slash")
    sampling = given(system=system and _text(system), max_tokens=max_tokens, max_output=max_output, stop=stop or None)
    sampling |= given(tools=True if tools == "bash" else _json("--tools", tools, list))
    sampling |= given(extra_body=_json("--extra-body", extra_body, dict))
    if agent is None:
        _refuse("goes with --agent", agent_files=agent_files, exact_tokens=exact_tokens)
        sampling |= {"strict": True} if strict or (strict is None and not single) else {}
    else:
        own = {"system": system, "max_output": max_output, "stop": stop or None, "tools": tools, "strict": strict}
        _refuse("does not go with --agent, since an agent decides that itself", **own)
        sampling |= given(agent=agent, exact_tokens=exact_tokens and exact_tokens.lower())
    files = AgentFiles(agent_files.expanduser()) if agent_files else None
    task_options = {"network": network, "template": template, "clean": clean or [], "ports": port or []}
    config = SearchConfig(
        *(base_url, model, algorithm, width, parallel, goal),
        budget=given(nodes=nodes, depth=depth, seconds=seconds, cost=tokens),
        # Only if given, or every tree would get a new name.
        task_options=task_options | given(runtime=runtime, agent_template=files and files.template),
        sampling=sampling,
        policy_options={"api_key": model_key, "temperature": temperature, "timeout": timeout},
    )
    config.policy("")  # A bad option is told before a server starts.
    task = Task(folder, **config.task_options) if single else None
    try:
        with server.connect(vm, network, make=True) as client:
            for tree in client.trees(run=run) if run else ():
                config.require_same(tree, run)
            if files:
                files.build(client)
            if task:
                solved = _search_one(client, config, task, name, run)
            else:
                run = run or f"{folder.resolve().name[:50]}-{algorithm}-{config.run_digest[:8]}"
                kind = "run" if client.trees(run=run) else "new run"
                say(f"Searching {plural(len(folders), 'task')} as the {kind} {run}.")
                report(run, results := RunSearch(client, config, run).search(folders, jobs))
                solved = all(result.solved for result in results)
    except KeyboardInterrupt:
        say("\nStopped. Every finished step is kept; run the same command to go on.")
        raise typer.Exit(130) from None
    raise typer.Exit(0 if solved else 1)


def _refuse(reason: str, **options: object) -> None:
    for name in given(**options):
        raise InvalidRequest(f"--{name.replace('_', '-')} {reason}")


def _text(value: str) -> str:
    return read_text(Path(value[1:]).expanduser()).strip() if value.startswith("@") else value


def _json(flag: str, value: str | None, kind: type) -> Any:
    wanted = "a JSON object" if kind is dict else "`bash` or a JSON list of objects"
    try:
        parsed = None if value is None else json.loads(_text(value))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{flag} takes {wanted}, or @FILE: {error}") from None
    items = parsed if isinstance(parsed, list) else []
    if value is not None and not (isinstance(parsed, kind) and all(isinstance(item, dict) for item in items)):
        raise InvalidRequest(f"{flag} takes {wanted}, or @FILE")
    return parsed


def _search_one(client: Client, config: SearchConfig, task: Task, name: str | None, run: str | None) -> bool:
    for problem in task.unsupported:
        warn(f"this task is not as Harbor would run it, so its rewards may be wrong: {problem}")
    tree = config.open_tree(client, task, f"{run}/{task.name}" if run else name, run, lambda line: say(line, "dim"))
    made = tree.spent.nodes
    say(f"Going on with {tree.name}, from {plural(made, 'node')}." if made else f"Starting {tree.name}.")
    try:
        if config.passes_untouched(task, tree):
            say("The task's tests pass already, so there is nothing to search for.")
            return not run  # A run does not count it as solved.
        start = config.start(task, tree)
        with live_tree(tree, start, _label) as show:
            outcome = TaskSearch(config, task, tree, start, show).run()
    except TreesearchError as error:
        if run:
            record_outcome(tree, cause_of(error), str(error))
        raise
    if run and outcome.reason != "goal":
        record_outcome(tree, *why_unsolved(outcome))
    _report(tree, outcome, task.offline)
    return outcome.reason == "goal"


def _command(node: Node) -> str:
    if not node.action:
        return "(the start)"
    if node.metadata.get("finished"):
        return "(the model is done)"
    if node.metadata.get("ending") == "truncated":
        return "(the reply was cut off)"
    if "format_error" in node.metadata:
        return "(a format error)"
    return str(node.action.get("input") or label(node.action))


def _output(seen: Observation) -> str:
    return seen.stdout + seen.stderr if seen.request is None else text_since_reply(seen.request)


def _label(node: Node) -> str:
    return f"{score(node.reward or 0, 2):<4}  {brief(_command(node), 80)}"


def _report(tree: Tree, outcome: Outcome, offline: bool) -> None:
    if best := outcome.best:
        say(f"\nThe best path has reward {score(best.reward or 0)}, and ends at node {best.id}:", "bold")
        for node in best.path()[1:]:
            say(f"$ {_command(node)}", "cyan")
            if node.observation and (output := brief(_output(node.observation), 200)):
                say(output, "dim")
    if outcome.faults:
        say(f"\nGave up {plural(len(outcome.faults), 'step')}, with no reward. The last: {outcome.faults[-1]}")
    verdict = "Solved" if outcome.reason == "goal" else f"Not solved: {why_unsolved(outcome)[1]}"
    spent = f"{plural(tree.spent.nodes, 'node')} and {tree.spent.cost:.0f} tokens"
    say(f"\n{verdict}. The tree {tree.name} took {spent}.", "bold")
    if offline and outcome.reason != "goal":
        say("The task would have a network under Harbor, and had none; --network allows it.")
