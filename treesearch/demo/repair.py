"""The demo's policy and scorer."""

import hashlib
import json
from functools import lru_cache
from math import ceil
from pathlib import Path
from random import Random
from typing import Any

from pydantic import BaseModel, ValidationError

from treesearch.algorithms import Score
from treesearch.demo.inputs import BuggyProgram
from treesearch.demo.mutations import Edit, mutations
from treesearch.errors import Conflict, InvalidRequest
from treesearch.sdk.node import Node
from treesearch.sdk.tree import Tree

_ASK_THE_JUDGE = "cat > /run/judge.in && cat /run/judge.out"
_STEPS_PER_SWEEP, _MOST_EDITS_PER_STEP = 10, 100
_MOST_STEPS_FOR_OMISSIONS = 15
_TIMEOUT = 1800


class Verdict(BaseModel):
    """What the judge in a node says of the program that it holds."""

    source: str
    passed: int
    credit: float
    failures: list[tuple[int, str]]
    tried: int
    changed: bool
    loads: bool = True
    memory: int = 0


def verdict(node: Node) -> Verdict | None:
    """None if the program brought the judge down."""
    try:
        return Verdict.model_validate_json(node.observation.stdout if node.observation else "")
    except ValidationError:
        return None


class Repair:
    def __init__(self, tree: Tree, problem: BuggyProgram, loops: int) -> None:
        """Starts the judge, and makes the node that holds it the tree's root."""
        self.problem = problem
        judge = Path(__file__).with_name("judge.py").read_text()
        handed = {"function": problem.function, "source": problem.source, "cases": problem.cases, "loops": loops}
        start = {"run": ["python3", "-c", judge], "stdin": json.dumps(handed)}
        [root] = tree.root.expand([start], timeout=_TIMEOUT)
        if not (first := verdict(root)):
            raise InvalidRequest(f"{problem.file} or its cases ended the judge; try smaller cases")
        if not first.loads:
            raise InvalidRequest(f"{problem.file} {first.failures[0][1]}; the guest has only Python's own library")
        self.first, self.root = first, root.update(reward=first.passed / len(problem.cases))
        tree.root.update(pinned=True)
        tree.prune(reroot=root)
        self._twin(root, first)

    def policy(self, node: Node, index: int) -> dict[str, Any] | None:
        held = verdict(node)
        batches = _batches(held.source, self.problem.function) if held else []
        if index >= len(batches):
            return None
        return {"run": _ASK_THE_JUDGE, "stdin": json.dumps(batches[index]), "timeout": _TIMEOUT}

    def scorer(self, node: Node) -> Score:
        if not (held := verdict(node)):
            return Score(terminal="errored")
        reward = held.passed / len(self.problem.cases)
        ended = reward == 1 or not held.changed or not held.credit or self._twin(node, held)
        return Score(reward, ended, estimate=(reward + held.credit) / 2, scores={"passed": held.passed})

    def _twin(self, node: Node, held: Verdict) -> bool:
        """The same edits in another order give the same program, which needs searching only once."""
        try:
            return bool(node.link_to(key=hashlib.sha256(held.source.encode()).hexdigest()).link)
        except Conflict:  # Its twin leads to it.
            return True


@lru_cache(256)
def _batches(source: str, function: str) -> list[list[Edit]]:
    """A fork costs more than a mutant, so a step tries many and keeps one.

    That hides the runners-up, so later sweeps offer the same edits in smaller batches, and at last one by one.
    Omissions get one sweep, the second.
    """
    edits = mutations(source, function)
    size, sweeps, random = min(ceil(len(edits) / _STEPS_PER_SWEEP), _MOST_EDITS_PER_STEP), [], Random(0)
    while size:
        sweeps.append(_dealt(edits, size, random))
        size = 0 if size == 1 else ceil(size / 3)
    omissions = _dealt(mutations(source, function, omissions=True), _MOST_EDITS_PER_STEP, random)
    sweeps.insert(1, omissions[:_MOST_STEPS_FOR_OMISSIONS])
    return [batch for sweep in sweeps for batch in sweep]


def _dealt(edits: list[Edit], size: int, random: Random) -> list[list[Edit]]:
    random.shuffle(edits)
    return [edits[at : at + size] for at in range(0, len(edits), size)]
