"""treequest's algorithms on real forks. Its state is a node's id, which survives copying and pickling."""

from itertools import count

from treequest.trial import Trial

from treesearch.algorithms.search import ContextExceeded, Policy, record_score
from treesearch.errors import InvalidRequest
from treesearch.sdk.handle import as_action, given
from treesearch.sdk.node import Node
from treesearch.sdk.scores import Scorer
from treesearch.sdk.tree import Tree


class Generator:
    """A `generate_fn`. For `ask_batch` and `tell`, give each trial to `run`. Threads may share one."""

    def __init__(self, tree: Tree, policy: Policy, scorer: Scorer) -> None:
        self._tree, self._policy, self._scorer = tree, policy, scorer
        self._turns: dict[str, count[int]] = {}

    def __call__(self, parent: str | None) -> tuple[str, float]:
        return self._generate(parent, None)

    def run(self, trial: Trial[str]) -> tuple[str, float]:
        """A trial that is run again, as after a crash, gives the same node."""
        return self._generate(trial.parent_state, trial.trial_id)

    def _generate(self, state: str | None, key: str | None) -> tuple[str, float]:
        node = self._step(self._tree.node(state or self._tree.root.id), key)
        if node.estimate is None:
            record_score(node, self._scorer)
        if node.estimate is None or not 0 <= node.estimate <= 1:
            raise InvalidRequest(f"treequest needs scores from 0 to 1, not {node.estimate}; scale the scorer's")
        return node.id, node.estimate

    def _step(self, parent: Node, key: str | None) -> Node:
        """treequest never runs out of actions, so it is given old children again, and a dead end leads to itself."""
        children = parent.children()
        if earlier := [child for child in children if key and child.key == key]:
            return earlier[0]
        index = next(self._turns.setdefault(parent.id, count(len(children))))
        try:
            if not parent.terminal and (action := self._policy(parent, index)) is not None:
                return parent.expand([as_action(action) | given(key=key)])[0]
        except ContextExceeded:
            if parent == self._tree.root:
                raise
            parent.update(terminal="truncated")
        return children[index % len(children)] if children else parent
