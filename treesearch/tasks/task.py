"""A task folder in Harbor's layout."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, get_args

from treesearch.errors import BudgetSpent, BuildFailed, Conflict, InvalidRequest, NotFound, TreesearchError, Unreachable
from treesearch.local_files import PathLike, read_text
from treesearch.models.actions import Observation
from treesearch.models.fields import Record, RuntimeName
from treesearch.models.grading import Grade, NoReward
from treesearch.sdk.client import Client, Log
from treesearch.sdk.node import Node
from treesearch.sdk.operations import is_blocking, operation, resolve, run_blocking
from treesearch.sdk.scores import Score
from treesearch.sdk.tree import Tree
from treesearch.tasks.config import NetworkSetting, TaskConfig, host_variable_problems
from treesearch.tasks.environment import TaskEnvironment
from treesearch.tasks.files import guest_files, inside
from treesearch.tasks.missing_dependencies import RUN_AND_REPORT_MISSING
from treesearch.tasks.verifier import Verifier, explain, solution_settings

Verdict = Literal["ok", "passes_unsolved", "fails_solved", "unsupported"]

_CANARY = re.compile(r"\A(?:[^\S\n]*(?:<!--.*canary.*-->|#.*canary.*)[^\S\n]*(?:\n|\Z))+", re.I)
_TASK_FILES = "task.toml", "instruction.md", "tests/test.sh"
_MAX_KEPT_OUTPUT = 4000
"""Characters of the tests' output that a node keeps."""
_OFFLINE = "The task would have a network under Harbor, and was tried without one; --network allows it."


class TaskCheck(Record):
    """What `Task.check` found. `reason` is empty if the verdict is `ok`."""

    task: str
    verdict: Verdict
    reason: str = ""


class Task:
    """A folder in Harbor's layout, as a template, a tree and a scorer.

    `network` lets it have the network that it asks for. `template` stands in for its environment. With `clean` or
    `ports`, its tests run in a fresh machine that gets only those paths of a node, and reaches only those ports.
    `runtime` is that of its trees, and the server's default unless given. The folder /opt/agent of the template
    `agent_template` is added to its environment.

    Given an `AsyncClient`, or one of its trees or nodes, every method but `check` is awaited.
    """

    name: str
    folder: Path
    instruction: str
    network: NetworkSetting
    """What its trees get."""
    offline: bool
    """It would have a network under Harbor, and is tried without."""
    unsupported: list[str]
    """What it asks for and cannot have."""

    def __init__(
        self,
        path: PathLike,
        *,
        network: bool = False,
        template: str | None = None,
        clean: Sequence[str] = (),
        ports: Sequence[int] = (),
        runtime: str | None = None,
        agent_template: str | None = None,
    ) -> None:
        if runtime not in (None, *get_args(RuntimeName)):
            raise InvalidRequest(f"there is no runtime {runtime!r}; there are: {', '.join(get_args(RuntimeName))}")
        self.folder = folder = _folder(path)
        self.name, self._template, self._runtime = folder.name, template, runtime
        self._config = config = TaskConfig.read(inside(folder, folder / "task.toml"))
        if not (folder / "environment" / "Dockerfile").is_file():
            inside(folder, folder / "environment")
        self._environment = TaskEnvironment(folder / "environment", config.environment, network, config.agent.user)
        self._agent_template = agent_template
        self._builds = [] if template else [self._environment]
        if agent_template:
            self._builds.append(self._environment.with_agent(template or self._environment.name, agent_template))
        self.network = config.networks[0] if network else False
        self.offline = any(config.networks) and not network
        self.unsupported = list(self._problems(network))
        self._missing_files = [name for name in _TASK_FILES[1:] if not inside(folder, folder / name).is_file()]
        if self._missing_files and not self.unsupported:  # A task of several steps, for one, keeps them elsewhere.
            raise InvalidRequest(f"{path} has no {self._missing_files[0]}, so it is not a task in Harbor's layout")
        text = "" if "instruction.md" in self._missing_files else read_text(folder / "instruction.md")
        self.instruction = _CANARY.sub("", text.replace("\0", "")).strip()
        if not (self.instruction or self._missing_files):
            raise InvalidRequest(f"{folder}/instruction.md is empty; say there what the model should do")
        self._verifier = Verifier(folder, config, self.instruction, [clean] if isinstance(clean, str) else clean, ports)
        if not (self._missing_files or "/tests/test.sh" in self._verifier.files):
            raise InvalidRequest(f"{folder}/tests/.harborignore leaves out test.sh; remove that rule")

    def __repr__(self) -> str:
        return f"Task({str(self.folder)!r})"

    @staticmethod
    def find(path: PathLike) -> list[Path]:
        """The task at `path`, or else every task under it, sorted."""
        found, seen = list[Path](), set[str]()
        for folder, below, _ in os.walk(_folder(path), followlinks=True):
            below[:] = sorted(name for name in below if not name.startswith("."))
            if (real := os.path.realpath(folder)) in seen:
                below.clear()
            elif any(os.path.isfile(os.path.join(folder, name)) for name in _TASK_FILES):
                found.append(Path(folder))
                below.clear()
            seen.add(real)
        if not found:
            raise InvalidRequest(f"{path} holds no task: a task is a folder with instruction.md and tests/test.sh")
        return sorted(found)

    def digest(self) -> str:
        """Changes with anything that decides its rewards, but not with `network`, which a tree may be given later."""
        environment, verifier = self._template or self._environment.digest, self._verifier
        everything = self.instruction, environment, self._config.networks, verifier.files, verifier.options
        return hashlib.sha256(repr(everything).encode()).hexdigest()

    @operation
    async def template(self, client: Client, on_log: Log | None = None) -> str:
        """The name of its template, which is made on first use. Tasks with the same environment share it."""
        if self._missing_files:
            raise InvalidRequest(f"{self.name} cannot be run: {'; '.join(self.unsupported)}")
        for environment in self._builds:
            templates = await resolve(client.templates())
            with self._noting_offline(), environment.build_arguments(templates) as arguments:
                await resolve(client.build(**arguments, on_log=on_log))
        return self._builds[-1].name if self._builds else str(self._template)

    @operation
    async def tree(
        self,
        client: Client,
        name: str | None = None,
        *,
        budget: dict[str, float] | None = None,
        metadata: dict[str, Any] | None = None,
        on_log: Log | None = None,
    ) -> Tree:
        """Open the tree of that name, or make it from the task's template."""
        ours = {"instruction": self.instruction, "task": self.name, "task_digest": self.digest()}
        ours |= {"agent_template": self._agent_template} if self._agent_template else {}
        with suppress(NotFound):
            if name and (tree := await resolve(client.get_tree(name))):
                if tree.metadata.get("task_digest", ours["task_digest"]) != ours["task_digest"]:
                    raise Conflict(f"the tree {name!r} is of another task, or of this one before a change; rename it")
                if self._agent_template not in (None, tree.metadata.get("agent_template")):
                    raise Conflict(f"the tree {name!r} has another agent's files, or none; choose another name")
                if self._runtime not in (None, tree.runtime):
                    raise Conflict(f"the tree {name!r} is on runtime {tree.runtime!r}; choose another name")
                return await resolve(tree.update(budget=budget, network=self.network, metadata=metadata))

        async def make() -> Tree:
            template = await resolve(self.template(client, on_log))
            settings: dict[str, Any] = {"budget": budget, "network": self.network, "metadata": ours | (metadata or {})}
            return await resolve(client.tree(name, template, runtime=self._runtime, on_log=on_log, **settings))

        with suppress(NotFound):  # Other tasks may push the new template out of the cache before the tree is made.
            return await make()
        return await make()

    @operation
    async def baseline(self, tree: Tree) -> Grade:
        """Grade the untouched task. Raises `NoReward` if its tests cannot run, even though they write a 0."""
        with self._noting_offline():
            return await self._verifier.baseline(await resolve(tree.node(tree.origin)))

    @operation
    async def grade(self, node: Node, clean: Sequence[str] = ()) -> Grade:
        """Run its tests on a node, and record nothing. `clean` takes the place of the task's own."""
        with self._noting_offline():
            return await self._verifier.grade(node, clean)

    @operation
    async def scorer(self, node: Node, goal: float = 1) -> Score:
        """For a `Search`. A path ends at the goal, or where the policy has finished."""
        grade = await resolve(self.grade(node))
        ended = grade.reward >= goal or bool(node.metadata.get("finished"))
        output = (grade.observation.stdout + grade.observation.stderr)[-_MAX_KEPT_OUTPUT:].replace("\0", "")
        return Score(grade.reward, ended, scores=grade.scores, metadata={"tests": output} if output else {})

    def check(self, client: Client, on_log: Log | None = None) -> TaskCheck:
        """Whether its tests fail on the untouched task and pass after solution/solve.sh. It leaves no tree."""
        if not is_blocking(client):
            raise InvalidRequest("a task is checked with `Client`; from async code, do that in a thread")
        problems = self.unsupported + host_variable_problems("solution.env", self._config.solution.env)
        if not (problems or (self.folder / "solution" / "solve.sh").is_file()):
            problems.append("it has no solution/solve.sh, so nothing shows that its tests can pass")
        if problems:
            return TaskCheck(task=self.name, verdict="unsupported", reason="; ".join(problems))
        try:
            verdict, reason = self._check(client, on_log or (lambda line: None))
        except BudgetSpent:  # Its tree has no budget, so this is the caller's quota.
            raise
        except TreesearchError as error:
            client.server()  # A server that has gone, or a wrong key, is no verdict on a task.
            verdict, reason = "unsupported", error.message
        if self.offline and verdict != "ok" and _OFFLINE not in reason:
            reason = f"{reason.rstrip('.')}. {_OFFLINE}"
        return TaskCheck(task=self.name, verdict=verdict, reason=reason)

    def _check(self, client: Client, log: Log) -> tuple[Verdict, str]:
        files, tree = guest_files(self.folder, "solution"), self.tree(client, on_log=log)
        try:
            log("Grading it untouched")
            if (before := run_blocking(self._verifier.run(tree.root, RUN_AND_REPORT_MISSING))).reward >= 1:
                return "passes_unsolved", f"the untouched task has reward {before.reward:g}"
            log("Running its solution")
            env, seconds = solution_settings(self._config)
            [written] = tree.root.expand([{"write": files}], user="root")
            solve = ["bash", "-c", "/solution/solve.sh"]
            [solved] = written.expand([solve], env=env, timeout=seconds, bashrc=True, merge_stderr=True)
            seen = solved.observation or Observation()
            ending = f"timed out after {seconds:g} s" if seen.timed_out else f"exited with {seen.exit_code}"
            summary = f"solve.sh {ending}{_output_tail(seen.stdout)}"
            log("Grading it solved")
            try:
                after = run_blocking(self._verifier.run(solved, RUN_AND_REPORT_MISSING))
            except NoReward as error:
                return "fails_solved", f"{summary}. Then {error}"
            if after.reward >= 1:
                return "ok", ""
            first, still = self._verifier.lacking(before), self._verifier.lacking(after)
            if reason := explain({name: line for name, line in first.items() if name in still}):
                return "unsupported", reason
            output = _output_tail(after.observation.stdout or after.observation.stderr)
            return "fails_solved", f"{summary}. Then the tests gave {after.reward:g}{output}"
        finally:
            with suppress(Unreachable):
                tree.delete()

    def _is_start_of(self, tree: Tree) -> bool:
        """Whether the tree began from this instruction and environment, whatever its tests were."""
        same_environment = bool(self._template) or tree.template == self._builds[-1].name
        return same_environment and tree.metadata.get("instruction") == self.instruction

    def _problems(self, network: bool) -> Iterator[str]:
        config, verifier = self._config, self._config.verifier
        yield from self._environment.unsupported
        if not self._template:
            yield from host_variable_problems("environment.env", config.environment.env)
        yield from host_variable_problems("verifier.env", verifier.env)
        bundled = any((self.folder / "tests" / name).exists() for name in ("Dockerfile", "docker-compose.yaml"))
        own_image = verifier.environment is not None or (verifier.environment_mode == "separate" and bundled)
        for_agent, for_tests = config.networks
        problems = {
            "it has [[steps]], and a tree has one instruction and one grader": config.steps,
            "it gives its agent mcp_servers, and a policy has only a shell": config.environment.mcp_servers,
            "it gives its agent a skills_dir, which no policy reads": config.environment.skills_dir,
            "its verifier has an environment of its own, and tests run in the task's": own_image,
            "it has [[verifier.collect]] commands, which are not run": verifier.collect,
            "its verifier's network is not its agent's, and a tree has one": network and for_tests != for_agent,
            "it names the agent's user, which a given template decides": self._template and config.agent.user,
        }
        yield from (problem for problem, found in problems.items() if found)

    @contextmanager
    def _noting_offline(self) -> Iterator[None]:
        try:
            yield
        except (BuildFailed, NoReward) as error:
            if self.offline:
                error.args = (f"{error.message.rstrip('.')}. {_OFFLINE}",)
            raise


def _folder(path: PathLike) -> Path:
    if not os.path.isdir(folder := Path(os.path.realpath(os.path.expanduser(path)))):
        raise InvalidRequest(f"there is no folder {path}; a task is a folder with instruction.md and tests/test.sh")
    return folder


def _output_tail(output: str) -> str:
    return f", with output that ends {output.strip()[-400:]!r}" if output.strip() else ""
