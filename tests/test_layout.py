"""The rules of the layout that import-linter cannot see. Those that it can are in pyproject.toml."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent
PACKAGES = "api", "treesearch", "vmm", "storage", "envd"
INTERNALS = re.compile(r".*(\.lineage|\.writing|service\b[\w.]*\.(context|worker|_\w+))")
SQL = re.compile(
    r"\s*(select .* from \w|insert (or \w+ )?into \w|update \S+ set |delete from \w|create (table|index) |pragma \w"
    r"|with recursive )",
    re.DOTALL | re.IGNORECASE,
)
SAME_NAME = {
    # One idea, on both sides of the wire.
    "Tree": {"api/rest/trees.py", "treesearch/sdk/tree.py"},
    "Sandbox": {"treesearch/sandboxes/state.py", "treesearch/sdk/sandbox.py"},
    "Session": {"treesearch/models/actions.py", "envd/guest/sessions.py"},
    "Call": {"treesearch/guest/rpc.py", "envd/guest/server.py"},
    # The names in legacy_digest.py are hashed into the names of stored trees.
    "Config": {"treesearch/tasks/legacy_digest.py", "treesearch/adapters/minisweagent.py"},
    "Verifier": {"treesearch/tasks/legacy_digest.py", "treesearch/tasks/verifier.py"},
    # Public names, which each framework's configuration spells out.
    "TreesearchEnvironment": {"treesearch/adapters/harbor.py", "treesearch/adapters/minisweagent.py"},
}


def reaching_through(sources):
    return [
        f"{path}:{node.lineno}"
        for path, node in walk(sources)
        if path.startswith("api/") and isinstance(node, ast.Attribute) and INTERNALS.fullmatch(ast.unparse(node))
    ]


def stray_sql(sources):
    def is_sql(node):
        if isinstance(node, ast.Attribute):
            return node.attr == "db"
        text = ast.unparse(node)[2:] if isinstance(node, ast.JoinedStr) else getattr(node, "value", None)
        return isinstance(text, str) and SQL.match(text.lstrip("'\""))

    return [f"{path}:{node.lineno}" for path, node in walk(sources) if "/lineage/" not in path and is_sql(node)]


def shared_class_names(sources):
    files = defaultdict(set)
    for path, node in walk(sources):
        if isinstance(node, ast.ClassDef):
            files[node.name.lstrip("_")].add(path)
    return {name: paths for name, paths in files.items() if len(paths) > 1 and paths != SAME_NAME.get(name)}


def walk(sources):
    return ((path, node) for path, module in sources.items() for node in ast.walk(module))


@pytest.fixture(scope="module")
def sources():
    paths = [path for package in PACKAGES for path in (CHECKOUT / package).rglob("*.py")]
    return {path.relative_to(CHECKOUT).as_posix(): ast.parse(path.read_bytes()) for path in paths}


@pytest.mark.parametrize("rule", [reaching_through, stray_sql, shared_class_names])
def test_the_source_keeps_the_rule(sources, rule):
    assert not rule(sources)


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        (reaching_through, "service.lineage.nodes.get(id)"),
        (reaching_through, "self._service.context.fork(id)"),
        (reaching_through, "service.sandboxes._context.fork(id)"),
        (stray_sql, "rows('select id from nodes')"),
        (stray_sql, "run(f'update {table} set {column} = 1')"),
        (stray_sql, "lineage.db.insert('nodes', id=node)"),
        (shared_class_names, "class _Service: ..."),
        (shared_class_names, "class Tree: ..."),
    ],
)
def test_the_rule_notices_a_breach(rule, code):
    others = {"treesearch/sdk/tree.py": ast.parse("class Tree: ...\nclass Service: ...")}
    assert not rule(others)
    assert rule(others | {"api/new.py": ast.parse(code)})
