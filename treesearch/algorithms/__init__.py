"""Search algorithms over one policy interface and one scorer interface. They use the blocking `Client`."""

from treesearch.algorithms.beam import beam
from treesearch.algorithms.bestfirst import best_first
from treesearch.algorithms.groups import rollouts
from treesearch.algorithms.montecarlo import mcts
from treesearch.algorithms.search import ContextExceeded, Outcome, Policy, Search
from treesearch.sdk.scores import Score, Scorer

__all__ = [
    "ContextExceeded",
    "Outcome",
    "Policy",
    "Score",
    "Scorer",
    "Search",
    "beam",
    "best_first",
    "mcts",
    "rollouts",
]
