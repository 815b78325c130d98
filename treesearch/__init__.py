"""Tree search for AI agents over copy-on-write microVM forks. This is the SDK; it loads none of the server.

Import from here, from `algorithms` and from `adapters`. Every other module may move or change.
"""

from treesearch.errors import (
    BudgetSpent,
    BuildFailed,
    Busy,
    Cancelled,
    Conflict,
    Damaged,
    Forbidden,
    GuestDied,
    HostLost,
    Incompatible,
    InvalidRequest,
    NodeLost,
    NodePruned,
    NodeTerminal,
    NoSpace,
    NotFound,
    TooLarge,
    TreesearchError,
    Unauthorized,
    Unreachable,
)
from treesearch.models.actions import Observation
from treesearch.models.grading import Grade, NoReward
from treesearch.models.lifetime import Snapshot
from treesearch.models.projects import KeyRecord, ProjectRecord
from treesearch.models.records import (
    ChangedFile,
    CheckReport,
    Diff,
    Event,
    FileBefore,
    HostRecord,
    HostStatus,
    Problem,
    Pruned,
    Size,
    Spent,
    Timings,
    TreeRecord,
)
from treesearch.models.templates import TemplateRecord
from treesearch.models.usage import DiskPart, DiskReport, DiskUsage, ProjectUsage, StoredItem
from treesearch.sdk.async_types import AsyncNode, AsyncSandbox, AsyncTree
from treesearch.sdk.client import AsyncClient, Client
from treesearch.sdk.local import local
from treesearch.sdk.node import Node
from treesearch.sdk.regrade import Regraded
from treesearch.sdk.sandbox import Sandbox
from treesearch.sdk.tree import Tree
from treesearch.tasks import Task, TaskCheck

__all__ = [
    "AsyncClient",
    "AsyncNode",
    "AsyncSandbox",
    "AsyncTree",
    "BudgetSpent",
    "BuildFailed",
    "Busy",
    "Cancelled",
    "ChangedFile",
    "CheckReport",
    "Client",
    "Conflict",
    "Damaged",
    "Diff",
    "DiskPart",
    "DiskReport",
    "DiskUsage",
    "Event",
    "FileBefore",
    "Forbidden",
    "Grade",
    "GuestDied",
    "HostLost",
    "HostRecord",
    "HostStatus",
    "Incompatible",
    "InvalidRequest",
    "KeyRecord",
    "NoReward",
    "NoSpace",
    "Node",
    "NodeLost",
    "NodePruned",
    "NodeTerminal",
    "NotFound",
    "Observation",
    "Problem",
    "ProjectRecord",
    "ProjectUsage",
    "Pruned",
    "Regraded",
    "Sandbox",
    "Size",
    "Snapshot",
    "Spent",
    "StoredItem",
    "Task",
    "TaskCheck",
    "TemplateRecord",
    "Timings",
    "TooLarge",
    "Tree",
    "TreeRecord",
    "TreesearchError",
    "Unauthorized",
    "Unreachable",
    "local",
]
