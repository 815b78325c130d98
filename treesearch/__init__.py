"""Tree search for AI agents over copy-on-write microVM forks. This is the SDK; it loads none of the server."""

from treesearch.actions import Observation
from treesearch.diffs import Diff
from treesearch.errors import (
    BudgetSpent,
    BuildFailed,
    Busy,
    Cancelled,
    Conflict,
    Damaged,
    Forbidden,
    GuestDied,
    Incompatible,
    InvalidRequest,
    NodePruned,
    NodeTerminal,
    NoSpace,
    NotFound,
    TooLarge,
    TreesearchError,
    Unauthorized,
    Unreachable,
)
from treesearch.grading import Grade, NoReward
from treesearch.sdk.client import AsyncClient, Client
from treesearch.sdk.local import local
from treesearch.sdk.node import Node
from treesearch.sdk.sandbox import Sandbox
from treesearch.sdk.tree import Tree

__all__ = [
    "AsyncClient",
    "BudgetSpent",
    "BuildFailed",
    "Busy",
    "Cancelled",
    "Client",
    "Conflict",
    "Damaged",
    "Diff",
    "Forbidden",
    "Grade",
    "GuestDied",
    "Incompatible",
    "InvalidRequest",
    "NoReward",
    "NoSpace",
    "Node",
    "NodePruned",
    "NodeTerminal",
    "NotFound",
    "Observation",
    "Sandbox",
    "TooLarge",
    "Tree",
    "TreesearchError",
    "Unauthorized",
    "Unreachable",
    "local",
]
