"""Search algorithms over one policy interface and one scorer interface. They work with either client."""

from treesearch.algorithms.agent_policy import AgentPolicy
from treesearch.algorithms.async_types import AsyncSearch
from treesearch.algorithms.beam import beam
from treesearch.algorithms.bestfirst import best_first
from treesearch.algorithms.groups import TreeOutcome, rollouts, tree_rollouts
from treesearch.algorithms.montecarlo import mcts
from treesearch.algorithms.samplers import Generation, LlamaCppSampler, Sampler, VllmSampler
from treesearch.algorithms.search import ContextExceeded, Outcome, Policy, Search
from treesearch.algorithms.token_policy import TokenPolicy
from treesearch.sdk.scores import Score, Scorer

__all__ = [
    "AgentPolicy",
    "AsyncSearch",
    "ContextExceeded",
    "Generation",
    "LlamaCppSampler",
    "Outcome",
    "Policy",
    "Sampler",
    "Score",
    "Scorer",
    "Search",
    "TokenPolicy",
    "TreeOutcome",
    "VllmSampler",
    "beam",
    "best_first",
    "mcts",
    "rollouts",
    "tree_rollouts",
]
