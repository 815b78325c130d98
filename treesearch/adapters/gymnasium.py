"""A Gymnasium environment whose every state is a node, so that any of them can be returned to."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Env
from gymnasium.spaces import Discrete, Text

from treesearch.algorithms.search import record_score
from treesearch.errors import InvalidRequest
from treesearch.sdk.handle import ActionLike
from treesearch.sdk.node import Node
from treesearch.sdk.scores import Scorer
from treesearch.sdk.tree import Tree


class _AnyText(Text):
    """Holds every string, and samples short harmless ones."""

    def __init__(self) -> None:
        super().__init__(8, charset="0123456789")

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class TreesearchEnv(Env[str, Any]):
    """An action is a shell line or, given `actions`, a position in that list. An observation is its output."""

    def __init__(
        self, tree: Tree, scorer: Scorer, actions: Sequence[ActionLike] | None = None, max_steps: int | None = None
    ) -> None:
        self._tree, self._scorer, self._actions, self._max_steps = tree, scorer, actions, max_steps
        self.node: Node = tree.root
        self.action_space = Discrete(len(actions)) if actions else _AnyText()
        self.observation_space = _AnyText()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """To the tree's root, or to `options["state"]`."""
        super().reset(seed=seed)
        return self.restore_state((options or {}).get("state") or self._tree.refresh().root.id)

    def step(self, action: Any) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._actions and not self.action_space.contains(action):
            raise InvalidRequest(f"an action is a number from 0 to {len(self._actions) - 1}, not {action!r}")
        [child] = self.node.expand([self._actions[int(action)] if self._actions else action])
        self.node = node = record_score(child, self._scorer)
        late = self._max_steps is not None and node.depth - self._tree.root.depth >= self._max_steps
        late |= node.depth >= self._tree.budget.get("depth", float("inf"))
        terminated = node.terminal == "terminated"
        output, info = self._observe()
        return output, node.reward or 0.0, terminated, not terminated and (late or bool(node.terminal)), info

    def save_state(self) -> str:
        """The node's id. It costs nothing, and stays good across processes and restarts."""
        return self.node.id

    def restore_state(self, state: str) -> tuple[str, dict[str, Any]]:
        self.node = self._tree.node(state)
        return self._observe()

    def _observe(self) -> tuple[str, dict[str, Any]]:
        # No node id here: Gymnasium expects equal steps to give equal infos.
        if not (seen := self.node.observation):
            return "", {}
        return seen.stdout + seen.stderr, {"exit_code": seen.exit_code, "timed_out": seen.timed_out}
