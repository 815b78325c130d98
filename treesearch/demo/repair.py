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
_STEPS_PER_SWEEP, _MAX_EDITS_PER_STEP = 10, 100
_MAX_OMISSION_STEPS = 15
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
        settings = {"function": problem.function, "source": problem.source, "cases": problem.cases, "loops": loops}
        start = {"run": ["python3", "-c", judge], "stdin": json.dumps(settings)}
        [root] = tree.root.expand([start], timeout=_TIMEOUT)
        if not (first := verdict(root)):
            raise InvalidRequest(f"{problem.file} or its cases ended the judge; try smaller cases")
        if not first.loads:
            raise InvalidRequest(f"{problem.file} {first.failures[0][1]}; the guest has only Python's own library")
        self.first, self.root = first, root.update(reward=first.passed / len(problem.cases))
        tree.root.update(pinned=True)
        tree.prune(reroot=root)
        self._is_duplicate(root, first)

    def policy(self, node: Node, index: int) -> dict[str, Any] | None:
        current = verdict(node)
        batches = _batches(current.source, self.problem.function) if current else []
        if index >= len(batches):
            return None
        return {"run": _ASK_THE_JUDGE, "stdin": json.dumps(batches[index]), "timeout": _TIMEOUT}

    def scorer(self, node: Node) -> Score:
        if not (current := verdict(node)):
            return Score(terminal="errored")
        reward = current.passed / len(self.problem.cases)
        ended = reward == 1 or not current.changed or not current.credit or self._is_duplicate(node, current)
        return Score(reward, ended, estimate=(reward + current.credit) / 2, scores={"passed": current.passed})

    def _is_duplicate(self, node: Node, current: Verdict) -> bool:
        """The same edits in another order give the same program, which needs searching only once."""
        try:
            return bool(node.link_to(key=hashlib.sha256(current.source.encode()).hexdigest()).link)
        except Conflict:  # An earlier step on its own path had this program.
            return True


@lru_cache(256)
def _batches(source: str, function: str) -> list[list[Edit]]:
    """A fork costs more than a mutant, so a step tries many and keeps one.

    That hides the runners-up, so later sweeps offer the same edits in smaller batches, and at last one by one.
    Omissions get one sweep, the second.
    """
    edits = mutations(source, function)
    size, sweeps, random = min(ceil(len(edits) / _STEPS_PER_SWEEP), _MAX_EDITS_PER_STEP), [], Random(0)
    while size:
        sweeps.append(_shuffled_batches(edits, size, random))
        size = 0 if size == 1 else ceil(size / 3)
    omissions = _shuffled_batches(mutations(source, function, omissions=True), _MAX_EDITS_PER_STEP, random)
    sweeps.insert(1, omissions[:_MAX_OMISSION_STEPS])
    return [batch for sweep in sweeps for batch in sweep]


def _shuffled_batches(edits: list[Edit], size: int, random: Random) -> list[list[Edit]]:
    random.shuffle(edits)
    return [edits[at : at + size] for at in range(0, len(edits), size)]
