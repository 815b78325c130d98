"""Every number in the table of docs/limits.md is the one that the code has."""

import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import uvicorn
from pydantic import TypeAdapter

PAGE = Path(__file__).parents[2] / "docs" / "limits.md"
UNITS = {"": 1, " KiB": 1 << 10, " MiB": 1 << 20, " GiB": 1 << 30}
MIB = 1 << 20


def value(name):
    """`module:attribute`, where a module with a leading dot is in `treesearch`."""
    module, attribute = name.split(":")
    return reduce(getattr, attribute.split("."), import_module(module, "treesearch"))


def bound(name, field=None):
    """The first upper bound in the JSON schema of a type, or of one of a model's fields."""
    schema = TypeAdapter(value(name)).json_schema()
    if field:
        schema = schema.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema)["properties"][field]
    schema = schema.get("anyOf", [schema])[0]
    return next(schema[key] for key in ("maxItems", "maxProperties", "maxLength", "maximum") if key in schema)


def default(setting):
    return value(".settings:Settings").model_fields[setting].default


def in_the_code():
    """By how each row begins. None is for numbers that are Linux's, or that stand in a route's signature."""
    sizes, actions, requests, grader = (
        ".models.sizes:",
        ".models.actions:",
        ".models.requests:",
        ".models.grading:Grader",
    )
    options, diff, history = ".models.templates:Options", ".service.diff:", ".sandboxes.history:"
    project_name = TypeAdapter(value(".models.projects:ProjectName")).json_schema()["pattern"]
    return {
        "A JSON body": [sizes + "MAX_BODY"],
        "[Values]": [sizes + "FREE_VALUES", sizes + "MAX_VALUES"],
        "Nesting": ["api.middleware.json_parser:MAX_DEPTH"],
        "Names in": ["api.middleware.json_parser:MAX_NAMES"],
        "Actions in a request": [sizes + "MAX_ACTIONS"],
        "Items in": [requests + "MAX_BATCH"],
        "Forks of": [default("max_forks")],
        "Forks waiting": [default("max_queue")],
        "VMs": [default("max_vms")],
        "An address": ["api.middleware.head:MAX_ADDRESS"],
        "A request's headers": ["api.middleware.head:MAX_HEADERS"],
        "A WebSocket": [uvicorn.Config(None, log_config=None).ws_max_size],
        "An upload:": [".service.uploads:MAX_UPLOAD", ".service.uploads:_KEPT_SECONDS"],
        "A timeout": [bound(actions + "Timeout")],
        "One argument": [".shells:MAX_ARGUMENT"],
        "A shell line": None,
        "The number of arguments": [actions + "MAX_ARGUMENTS"],
        "`stdin`": ["envd.protocol:MAX_MESSAGE"],
        "Output": [actions + "MAX_OUTPUT"],
        "Steps in": [bound(actions + "Sequence", "sequence")],
        "A session's": [actions + "MAX_INPUT"],
        "Sessions in": ["envd.guest.sessions:_MAX_SESSIONS"],
        "A streamed": ["envd.guest.output_buffer:_CAPACITY"],
        "A terminal's": [bound(requests + "TerminalSize", "cols"), bound("api.web.terminal:Window", "cols")],
        "An agent's call": [
            actions + "MAX_MODEL_BODY",
            ".guest.relay:_MAX_VALUES",
            ".models.conversations:_MAX_NESTING",
            ".guest.relay:_MAX_FIELDS",
        ],
        "Input that the": ["api.web.terminal:_MAX_UNREAD"],
        "A `reply`": [actions + "MAX_MODEL_BODY"],
        "An agent's connections": ["envd.guest.agents:_MAX_CONNECTIONS"],
        "Files in": [actions + "MAX_FILES"],
        "A path in a": [bound(actions + "GuestPath")],
        "A path in the guest": None,
        "A patch": [actions + "MAX_PATCH"],
        "The files that a patch": [".guest.patch.work_tree:MAX_PATCHED"],
        "Paths to diff": [bound("api.rest.nodes:_Paths")],
        "Files under": [".guest.scanner:MAX_ENTRIES"],
        "A diff": [diff + "MAX_LISTED", diff + "MAX_READ", value(diff + "MAX_TEXT") + 1, diff + "MAX_PATCH"],
        "A name": [bound(".models.fields:Name")],
        "A project's name": [max(n for n in range(1000) if re.fullmatch(project_name, "a" * n))],
        "A key": [bound(".models.fields:Key")],
        "A node's or": [".models.fields:MAX_METADATA"],
        "The trainer's": [requests + "MAX_TRAINER_STATE"],
        "A score": [bound(".models.fields:Score")],
        "Scores in": [bound(requests + "UpdateNode", "scores")],
        "Paths that a link": [bound(requests + "Link", "paths")],
        "Open leases": [".lineage.leases:_MAX_LEASES"],
        "A page of": [bound("api.rest.trees:Limit")],
        "The bytes in a page": [".lineage.nodes:PAGE_BYTES"],
        "A wait for": None,
        "Trees in": [bound(".exports.exporter:Export", "group")],
        "A network's": [bound(".models.network:Network", "allow")],
        "A saved tree": ["storage.archive:_MAX_NOTE_BYTES", "storage.archive:_MAX_MEMBERS"],
        "A grader's `paths`": [bound(grader, "paths")],
        "A grader's `ports`": [bound(grader, "ports")],
        "Connections to those": [".guest.port_forward:_MAX_CONNECTIONS"],
        "A file that a clean": ["envd.guest.kernel:LARGEST_READ_WHOLE"],
        "A reward file": [".service.grade:_MAX_REWARD_FILE", ".service.grade:_MAX_SCORES"],
        "A task's": [".tasks.files:_MAX_BYTES", value(actions + "MAX_FILES") - 1],
        "A sandbox's `env`": [bound(".models.lifetime:Variables"), bound(".models.lifetime:_Text")],
        "Actions that a checkpoint": [history + "MAX_STEPS", history + "MAX_TEXT"],
        "The keys that": [".lineage.command_keys:MAX_KEYS", ".lineage.command_keys:MAX_RESULT_BYTES"],
        "An uploaded file": [".sandboxes.files:_MAX_RECORDED"],
        "Connections to a sandbox": ["envd.guest.tunnels:_MAX_TUNNELS"],
        "A machine": [bound(options, "vcpus"), bound(options, "memory_mib") * MIB, bound(options, "disk_mib") * MIB],
        "`start`": [bound(options, "start")],
        "`programs`": [bound(options, "programs"), bound(options, "folders")],
        "A Dockerfile": [".models.templates:MAX_DOCKERFILE", ".dockerfile_syntax:MAX_INSTRUCTIONS"],
        "An image": ["storage.oci.images:MAX_LAYERS"],
        "A layer": ["storage.oci.tars:MAX_UNPACKED", "storage.oci.tars:MAX_MEMBERS"],
        "A template's files": ["storage.formats.ext4:MAX_NAMES"],
        "A build step's": [".builds.commands:MAX_LOG"],
        "A cell": [sizes + "MAX_BODY", "api.e2b.common:MAX_MESSAGE_VALUES"],
        "A command, which": [".shells:MAX_ARGUMENT"],
        "A file's metadata": ["api.e2b.dataplane.transfers:_MAX_METADATA"],
        "The headers of": ["api.e2b.dataplane.transfers:_MAX_PART_HEADERS"],
        "A listing": ["envd.guest.files:_MAX_ENTRIES"],
        "A watcher": ["envd.guest.watchers:_MAX_EVENTS"],
        "Watchers in": None,
        "Code contexts": ["api.e2b.dataplane.interpreter:_MAX_CONTEXTS"],
        "A template's steps": [bound("api.e2b.build_steps:TemplateDefinition", "steps")],
        "Build logs": ["api.e2b.builds:_KEPT_LOGS", "api.e2b.builds:_LOG_LINES"],
    }


def test_the_table_has_the_codes_numbers():
    expected, found = in_the_code(), {}
    for what, limit in re.findall(r"^\| (.+?) \| ([^|]*\d[^|]*) \|", PAGE.read_text(), re.MULTILINE):
        numbers = re.findall(r"(\d[\d,]*(?:e\d+)?)( [KMG]iB)?", limit)
        row = next((start for start in expected if what.startswith(start)), what)
        assert row not in found
        found[row] = expected.get(row, True) and [float(n.replace(",", "")) * UNITS[unit] for n, unit in numbers]
    assert found == {
        row: names and [value(name) if isinstance(name, str) else name for name in names]
        for row, names in expected.items()
    }
