"""A task's tests as a grader, which tells a zero that was earned from tests that could not run."""

import asyncio
import base64
import json
import shlex
import statistics
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from treesearch.errors import InvalidRequest, NodePruned
from treesearch.models.grading import Grade, NoReward
from treesearch.sdk.node import Node
from treesearch.sdk.operations import resolve
from treesearch.tasks.config import TaskConfig, variables
from treesearch.tasks.environment import MAX_TIMEOUT
from treesearch.tasks.files import GuestFiles, guest_files
from treesearch.tasks.missing_dependencies import RUN_AND_REPORT_MISSING, missing, not_asked_for

_TESTS = "/tests/test.sh 2>&1"  # One stream, so that it ends with their verdict.
_REWARD_FILES = "/logs/verifier/reward.json", "/logs/verifier/reward.txt"  # In the order that Harbor tries.
_LOCKS = WeakValueDictionary[object, Any]()
"""Held while a tree's origin is graded. They are kept out of the task, so that it can be sent to other processes."""


class _ThreadLock:
    """For coroutines that run under `Client`, where waiting means blocking the thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class CannotRun(NoReward):
    """The tests wrote a score, but lacked what they need to judge anything."""


class Verifier:
    def __init__(self, folder: Path, config: TaskConfig, instruction: str, clean: Sequence[str], ports: Sequence[int]):
        self._folder, self._config, self._instruction = folder, config, instruction
        self.files = guest_files(folder, "tests")
        self._wants_trajectory = any(b"/logs/agent" in base64.b64decode(file["base64"]) for file in self.files.values())
        table, exclude = config.verifier, list[str]()
        if table.environment_mode == "separate" and not clean:
            clean = ["/logs/artifacts", *(artifact.source for artifact in config.artifacts)]
            exclude = [pattern for artifact in config.artifacts for pattern in artifact.exclude]
        self.options: dict[str, Any] = {
            "paths": list(clean) or None,
            "exclude": exclude or None,
            "ports": list(ports),
            "timeout": min(table.timeout_sec, MAX_TIMEOUT),
            "env": dict(sorted(variables(table.env).items())) or None,
            # The template's own user is then the agent's, who should not run the tests.
            "user": table.user or ("root" if config.agent.user else None),
        }
        self._broken: dict[str, str | None] = {}

    async def grade(self, node: Node, clean: Sequence[str] = ()) -> Grade:
        """A zero counts only if the tests can run on the untouched task. If so, the agent broke whatever they lack."""
        if node.parent is None:
            return await self.baseline(node)
        grade = await self.run(node, paths=list(clean) or self.options["paths"])
        if grade.reward <= 0:
            lock = _ThreadLock() if (blocking := node._transport.blocking) else asyncio.Lock()
            async with _LOCKS.setdefault((self, node.tree, blocking), lock):
                if node.tree not in self._broken:
                    self._broken[node.tree] = await self._why_broken(node)
            if reason := self._broken[node.tree]:
                raise CannotRun(reason)
        return grade

    async def baseline(self, root: Node) -> Grade:
        grade = await self.run(root, RUN_AND_REPORT_MISSING)
        if (lacking := self.lacking(grade)) and (solved := await self._solved(root)):
            # What the solution supplies, or does without, is no fault of the tests'.
            still = missing(_output(solved)) if solved.reward <= grade.reward else {}
            lacking = {name: line for name, line in lacking.items() if name in still}
        self._broken[root.tree] = reason = explain(lacking)
        if reason:
            raise CannotRun(reason)
        return grade

    def lacking(self, grade: Grade) -> dict[str, str]:
        return not_asked_for(missing(_output(grade)), self._instruction) if grade.reward <= 0 else {}

    async def run(self, node: Node, line: str = _TESTS, files: GuestFiles | None = None, **changes: Any) -> Grade:
        options, sent = self.options | changes, dict[str, Any](self.files | (files or {}))
        if self._wants_trajectory:
            export = node._transport.call("GET", f"/v1/trees/{node.tree}/export", format="atif", node=node.id)
            sent["/logs/agent/trajectory.json"] = json.dumps(await export)
        options |= {"mode": "clean" if options["paths"] or options["ports"] else "fork", "reward_file": _REWARD_FILES}
        options |= {"bashrc": True, "record": False}
        grade = await resolve(node.grade(["bash", "-c", line], sent, combine="mean", **options))
        parts = [score for name, score in grade.scores.items() if name != "reward"]
        if len(parts) > 1 and not all(0 <= part <= 1 for part in parts) and grade.reward == statistics.mean(parts):
            # A time or a count among them would lift the mean past the goal.
            return await resolve(node.grade(["bash", "-c", line], sent, combine="min", **options))
        return grade

    async def _why_broken(self, node: Node) -> str | None:
        try:
            await self.baseline((await resolve(node.path()))[0])
        except (NoReward, NodePruned) as error:
            return error.message if isinstance(error, CannotRun) else None
        return None

    async def _solved(self, root: Node) -> Grade | None:
        """The grade after the reference solution, which runs in the grader's VM so that the tree never holds it."""
        with suppress(InvalidRequest, NoReward):
            if "/solution/solve.sh" in (files := guest_files(self._folder, "solution")):
                env, seconds = solution_settings(self._config)
                solve = shlex.join(["env", *(f"{name}={value}" for name, value in env.items()), "/solution/solve.sh"])
                timeout = min(seconds + self.options["timeout"], MAX_TIMEOUT)
                line = f"{solve} &> /dev/null\n{RUN_AND_REPORT_MISSING}"
                return await self.run(root, line, files, timeout=timeout, paths=None, ports=(), exclude=None)
        return None


def solution_settings(config: TaskConfig) -> tuple[dict[str, str], float]:
    """The variables and the seconds that the reference solution has."""
    env = {"DEBIAN_FRONTEND": "noninteractive"} | variables(config.solution.env)
    return env, min(config.agent.timeout_sec or 3600, MAX_TIMEOUT)


def explain(lacking: dict[str, str]) -> str | None:
    if not lacking:
        return None
    lines = ", ".join(map(repr, list(lacking.values())[-3:]))
    return f"the tests cannot run, so their 0 says nothing: {lines}. Put what they need in the task's environment"


def _output(grade: Grade) -> str:
    return f"{grade.observation.stdout}\n{grade.observation.stderr}"
