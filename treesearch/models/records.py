"""Trees, nodes, sandboxes, events and the answers about them, as the API gives them."""

from typing import Any, Literal

from pydantic import Field

from treesearch.models.actions import Observation
from treesearch.models.fields import Count, Finite, Record, Request

Ending = Literal["terminated", "truncated", "errored"]


class Size(Record):
    """What a node added."""

    memory: int = Field(0, description="Bytes of memory that differ from the parent's.")
    disk: int = Field(0, description="Bytes written to disk since the parent.")
    stored: int = Field(0, description="New bytes in the store, maps and device state included, before compression.")


class Timings(Record):
    """How long the step that made a node took."""

    restore_ms: float = 0
    run_ms: float = 0
    capture_ms: float = 0
    start: Literal["hot", "warmed", "cold"] = Field("cold", description="Hot: its parent's VM was still there.")


class NodeRecord(Record):
    id: str
    tree: str
    parent: str | None
    depth: int
    state: Literal["ready", "pruned", "lost"]
    action: dict[str, Any] | None = Field(description="Of a checkpoint: what the sandbox did since its node, if any.")
    observation: Observation | None
    size: Size
    timings: Timings
    created: float
    key: str | None = Field(None, description="That of the action which made it.")
    reward: float | None = None
    scores: dict[str, float] = Field(default_factory=dict)
    prior: float | None = None
    estimate: float | None = Field(None, description="The trainer's own guess at the value.")
    visits: int = 0
    value: float | None = Field(None, description="The mean of the values backed up through this node.")
    pending: int = Field(0, description="Leases on this node or below it: visits in flight.")
    terminal: Ending | None = None
    pinned: bool = Field(False, description="No prune takes it.")
    uploaded: bool = Field(False, description="Safe in the repository, with all that it needs and its lineage.")
    link: str | None = Field(None, description="Another node declared to be the same state.")
    metadata: dict[str, Any] = Field(default_factory=dict)


class Budget(Request):
    nodes: Count | None = Field(None, description="Nodes ever made, not counting the root.")
    depth: Count | None = None
    seconds: Finite | None = Field(None, ge=0, description="Time spent restoring, running and capturing, added up.")
    bytes: Count | None = Field(None, description="Stored by its nodes, and not yet freed by a prune.")
    cost: Finite | None = Field(None, ge=0, description="In the trainer's own unit.")


class Spent(Record):
    """What a tree has used, under its budget's names."""

    nodes: int = 0
    depth: int = 0
    seconds: float = 0
    bytes: int = 0
    cost: float = 0


class TreeRecord(Record):
    """A tree as a listing has it: no operations, and only the id of its root."""

    id: str
    name: str
    root: str = Field(description="Where searches start: `origin`, until the tree is re-rooted.")
    origin: str = Field(description="Its first node.")
    template: str
    runtime: str = Field("vm", description="What runs its guests: `vm` or `gvisor`.")
    created: float
    updated: float
    budget: dict[str, int | float]
    spent: Spent
    network: dict[str, Any] | None = None
    best: str | None = Field(None, description="The node with the highest reward.")
    best_reward: float | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)


class SandboxRecord(Record):
    id: str
    tree: str
    node: str
    state: Literal["running", "paused"]
    created: float
    recovered: bool = Field(False, description="Its VM was lost, and with it whatever it did after `node`.")
    source: str = Field("", description="The template, snapshot or node that it was started from.")
    expires: float | None = Field(None, description="When its time to live, or its retention once paused, ends.")
    lifetime: dict[str, Any] = Field(default_factory=dict, description="What `update` can change.")
    metadata: dict[str, str] = Field(default_factory=dict)
    private: bool = Field(False, description="Whether traffic to its ports needs its `traffic_token`.")
    traffic_token: str | None = Field(None, description="For E2B-Traffic-Access-Token. A read-only key is not told.")


class Event(Record):
    """Something that happened to a tree."""

    cursor: int = Field(description="Give it as `after` to get the events that follow.")
    time: float
    type: str = Field(description="`node`, `update`, `backup`, `link`, `prune`, `purge`, `reroot` or `regrade`.")
    node: str | None
    data: dict[str, Any]


class FileBefore(Record):
    """A changed file as it was, where a patch would not tell."""

    type: Literal["file", "symlink", "other"]
    size: int
    mode: int
    target: str | None
    owner: str


class ChangedFile(Record):
    """A file of a diff, as it is in the node or, if it was removed, as it was."""

    path: str
    status: Literal["added", "changed", "removed"]
    type: Literal["file", "symlink", "other"]
    size: int
    mode: int
    target: str | None = None
    binary: bool | None = Field(None, description="Null if the diff was truncated before it read this file.")
    owner: str | None = Field(None, description="The ids of its user and group, as `0:0`.")
    before: FileBefore | None = Field(None, description="Of one that was changed.")
    left_out: Literal["too_large", "limit"] | None = Field(
        None, description="Why `patch` lacks its text: its own size, or a limit on the whole diff."
    )


class Diff(Record):
    """How two nodes' files differ."""

    files: list[ChangedFile]
    patch: str = Field(description="The text files' changes, in git's format, with paths from /.")
    truncated: bool = Field(description="A limit kept something out of `files` or `patch`.")


class Pruned(Record):
    """How many snapshots a prune dropped, and the bytes that it freed, counted before compression."""

    nodes: int
    bytes_freed: int


class Problem(Record):
    """Damage that a check found."""

    message: str
    nodes: list[str] = Field(description="The nodes and templates that cannot be restored because of it.")


class CheckReport(Record):
    """What a check looked at. It is clean if there are no `problems`."""

    nodes: int
    blobs: int
    bytes: int
    problems: list[Problem]


class HostStatus(Record):
    """A host's monitor, load and cache."""

    monitor: str
    accelerator: str
    max_vms: int
    running_vms: int
    hot_vms: int = Field(description="Stopped, and kept for their node's next step.")
    memory_bytes: int = Field(0, description="The host's memory that both kinds hold, shared pages counted once.")
    allocated_vcpus: int = Field(0, description="Of the running VMs.")
    allocated_bytes: int = Field(0, description="The memory that the running VMs see.")
    pid: int
    cpus: int = 0
    load: float = Field(0, description="The host's load average over a minute.")
    memory_total_bytes: int = 0
    memory_available_bytes: int = 0
    disk_total_bytes: int = 0
    disk_free_bytes: int = 0
    image_bytes: int = Field(0, description="The disk that memory images take. They are a cache, which `gc` frees.")
    cached_bytes: int = Field(0, description="Local copies of what a repository or a registry has; an upper bound.")
    fetched_bytes: int = Field(0, description="Of blobs, from peers, the repository and registries, since the start.")
    served_bytes: int = Field(0, description="Of blobs, to peers, since the start.")
    uploaded_bytes: int = Field(0, description="Of blobs, to the repository, since the start.")


HostState = Literal["starting", "ready", "draining", "drained", "down"]


class HostRecord(Record):
    """A machine that runs guests for the server."""

    id: str
    name: str
    state: HostState = Field(description="A `drained` host holds nothing that would be lost with it.")
    problem: str | None = Field(None, description="Why it is down, or still starting.")
    sandboxes: int = 0
    status: HostStatus | None = Field(None, description="None if it does not answer.")
