"""Patches that once succeeded with a wrong result, and their relatives."""

import re

import pytest

from tests.treesearch.patch import trees
from tests.treesearch.patch.trees import Link
from treesearch.guest.patch.changes import BadPatch

HEAD = "--- a/f\n+++ b/f\n"
EDIT = "@@ -1 +1 @@\n-1\n+2\n"
NEW = "@@ -0,0 +1 @@\n+new\n"
MADE, GONE = "--- /dev/null\n+++ b/f\n", "--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-1\n"
EPOCH, NOW = "\t1970-01-01 00:00:00.000000000 +0000", "\t2024-05-06 07:08:09.000000000 +0000"
ONE, TWICE = {"f": "1\n"}, {"f": "def a():\n  x\n  y\ndef b():\n  x\n  y\n"}


def moved(verb, source, target):
    return f"diff --git a/{source} b/{target}\nsimilarity index 100%\n{verb} from {source}\n{verb} to {target}\n"


def logged(*commits):
    return "".join(f"commit {n:040}\nAuthor: A\n\n    - text\n\n{diff}\n" for n, diff in enumerate(commits))


@pytest.mark.parametrize(
    ("before", "patch", "after"),
    [
        (ONE, f"diff --git a/f b/f\n{HEAD}{EDIT}" + moved("copy", "f", "g"), {"f": "2\n", "g": "1\n"}),
        (ONE, f"{HEAD}{EDIT}" + moved("rename", "f", "g"), {"g": "2\n"}),
        (ONE, moved("rename", "f", "g") + moved("rename", "g", "h"), {"h": "1\n"}),
        ({"f": "1", "g": "2"}, moved("rename", "f", "g") + moved("rename", "g", "f"), {"f": "2", "g": "1"}),
        ({"f": "1", "g": "2"}, moved("rename", "f", "g") + moved("rename", "g", "h"), {"g": "1", "h": "2"}),
        ({"f": "1", "g": "2"}, "".join(moved("rename", *pair) for pair in ("ft", "gf", "tg")), {"f": "2", "g": "1"}),
        (ONE, logged(moved("rename", "g", "h"), moved("rename", "f", "g")), {"h": "1\n"}),
        (
            ONE,
            f"--- old/f{NOW}\n+++ new/f{NOW}\n{EDIT}--- old/g{EPOCH}\n+++ new/g{NOW}\n{NEW}",
            {"f": "2\n", "g": "new\n"},
        ),
        ({"old/f": "1\n"}, f"--- old/g{EPOCH}\n+++ new/g{NOW}\n{NEW}", {"old/f": "1\n", "old/g": "new\n"}),
        ({"d/f": "1\n"}, f"--- a/d/f{NOW}\n+++ b/d/f{EPOCH}\n@@ -1 +0,0 @@\n-1\n", {}),
        (ONE, "--- a/f\n+++ b/dev/null\n@@ -1 +0,0 @@\n-1\n", {}),
        (ONE, f"--- f.orig\n+++ f\n{EDIT}", {"f": "2\n"}),
        ({}, f"--- /dev/null\n+++ f 2024-05-06 07:08:09\n{NEW}", {"f": "new\n"}),
        ({}, f"diff --git b/f b/f\nnew file mode 100644\n--- /dev/null\n+++ b/f\n{NEW}", {"b/f": "new\n"}),
        ({}, f"diff --git c/f i/f\nnew file mode 100644\n--- /dev/null\n+++ i/f\n{NEW}", {"f": "new\n"}),
        (ONE, f"diff --git a/e b/e\nnew file mode 100644\nindex 0000000..e69de29\n{HEAD}{EDIT}", {"e": "", "f": "2\n"}),
        (ONE, "diff --git a/f b/f\nold mode 100644\nnew mode 104755\n", {"f": "*1\n"}),
        ({"f": Link("g"), "g": "1\n"}, HEAD + EDIT, {"f": "-> g", "g": "2\n"}),
        ({"f": Link("g"), "g": "1\n"}, GONE, {"g": "1\n"}),
        (ONE, f"From {0:040} Mon Sep 17 00:00:00 2001\n{HEAD}{EDIT}\n{'-' * 14}2.39.5--\n\n", {"f": "2\n"}),
        ({}, f"```\n{MADE}@@ -0,0 +1,3 @@\n+new\n```\nIt is\nnew.\n", {"f": "new\n"}),
        ({}, f"{MADE}@@ -0,0 +1,2 @@\n+new\n\nThat is all.\n", {"f": "new\n"}),
        (ONE, f"{HEAD}@@ -1,7 +1,9 @@\n-1\n+2\nThat is all.\n", {"f": "2\n"}),
        (TWICE, f"{HEAD}@@ def b():\n-  x\n+  X\n", {"f": "def a():\n  x\n  y\ndef b():\n  X\n  y\n"}),
        (TWICE, f"{HEAD}@@\n-  x\n+  1\n@@\n-  x\n+  2\n", {"f": "def a():\n  1\n  y\ndef b():\n  2\n  y\n"}),
        (
            {"f": "a\nb\nc\nb\nc\n"},
            f"{HEAD}@@ -1,2 +1,2 @@\n-a\n+A\n b\n@@ -2,2 +2,2 @@\n b\n-c\n+C\n",
            {"f": "A\nb\nC\nb\nc\n"},
        ),
        ({"f": "x\na\nx\nb\n"}, f"{HEAD}@@\n-x\n+y\nb\n", {"f": "x\na\ny\nb\n"}),
        ({"f": "a\r\n"}, f"{HEAD}@@ -1,0 +2 @@\n+b\n", {"f": "a\r\nb\r\n"}),
        ({"f": "a\r\n"}, f"--- f{NOW}\n+++ f{NOW}\n@@ -1,0 +2 @@\n+b\n", {"f": "a\r\nb\n"}),
    ],
)
def test_the_right_result(tmp_path, before, patch, after):
    trees.patch(trees.make(tmp_path, before), patch)
    assert trees.read(tmp_path) == after


@pytest.mark.parametrize("header", ["@@ -1,3 +1,3 @@", "@@ -1,9 +1,9 @@", "@@"])
@pytest.mark.parametrize("around", ["{}", "```diff\n{}```\n"])
@pytest.mark.parametrize("line", ["diff = 2", "```", "```python", "\\end", "1234567 x", "Index: x", "x"])
def test_half_a_hunk_is_never_applied(tmp_path, header, around, line):
    trees.make(tmp_path, before := {"f": f" a = 1\n{line}\n b = 3\n"})
    with pytest.raises(BadPatch, match="starts with none of"):
        trees.patch(tmp_path, around.format(f"{HEAD}{header}\n- a = 1\n+ a = 2\n{line}\n- b = 3\n+ b = 4\n"))
    assert trees.read(tmp_path) == before


@pytest.mark.parametrize(
    ("before", "patch", "complaint"),
    [
        (TWICE, f"{HEAD}@@\n-  x\n+  X\n", "fits at lines 2, 5"),
        (TWICE, f"{HEAD}@@ -3,7 +3,7 @@\n-  x\n+  X\n", "fits at lines 2, 5"),
        ({"f": "x\ny\nx \n"}, f"{HEAD}@@ -3 +3 @@\n-x\n+X\n", "fits at lines 1, 3"),
        (TWICE, f"{HEAD}@@\n+import os\n", "does not say where"),
        (TWICE, f"{HEAD}@@ -90,0 +91 @@\n+z\n", "the file has 6"),
        (TWICE, HEAD + "@@ -2 +2 @@\n-  x\n+  X\n" * 2, "same lines as hunk 1"),
        (TWICE, f"{HEAD}@@ -1,3 +1,3 @@\n def a():\n-  x\n", "cut off"),
        (ONE, f"{HEAD}@@ -1 +1 @@\n 1\n", "change nothing"),
        ({}, f"{MADE}@@ -0,0 +1,2 @@\nimport os\nos.sync()\n", "starts with none of"),
        ({}, f"```\n{MADE}@@\n+import os\nos.sync()\n```\n", "starts with none of"),
        ({}, f"{MADE}@@ -0,0 +1,3 @@\n+import os\n\nos.sync()\n", "starts with none of"),
        (ONE, f"{HEAD}@@ -1 +1 @@\n-1\n2\n", "starts with none of"),
        ({"f": "1\n2\nz\n"}, f"{HEAD}@@ -1,3 +1 @@\n-1\n2\n z\n", "starts with none of"),
        ({"f": "1\nz\n"}, f"{HEAD}@@\n-1\n+2\n3\n z\n", "starts with none of"),
        ({"f": "1\n+ z\n"}, f"{HEAD}@@ -1,2 +1,2 @@\n-1\n+2\n+ z\n", "context without its space"),
        ({"f": "+ z\n1\n"}, f"{HEAD}@@ -1,2 +1,2 @@\n+ z\n-1\n+2\n", "context without its space"),
        ({"f": Link("g"), "g": "1\n"}, GONE + MADE + NEW, "in place of a link"),
        ({"f": Link("g"), "g": "1\n"}, GONE + HEAD + NEW, "in place of a link"),
        ({"f": Link("g"), "g": "1\n"}, f"{GONE}--- /dev/null\n+++ b/f/x\n{NEW}", "in place of a link"),
        ({}, "--- /dev/null\n+++ b/f\n+new\n", "`@@` line is missing"),
        (ONE, f"```\n{HEAD}{EDIT}```\nAnd:\n```\n-x\n+y\n```\n", "`@@` line is missing"),
        (ONE, f"{HEAD}@@ -1 +1 @@\n-1\n+2--- a/g\n+++ b/g\n{NEW}", "no `---` line"),
        (ONE, f"{HEAD}{EDIT}Only in b: g\n", "diff -ruN"),
        (ONE, f"{HEAD}{EDIT}Symbolic links a/g and b/g differ\n", "links"),
        (ONE, f"{HEAD}{EDIT}diff a/g b/g\n1d0\n< x\n", "normal diff"),
        (ONE, "*** a/f\n--- b/f\n***************\n*** 1 ****\n! 1\n--- 1 ----\n! 2\n", "context diff"),
        (ONE, f"diff --cc f\n{HEAD}@@@ -1 -1 +1 @@@\n", "merge"),
        (ONE, f"--- \n+++ \n{EDIT}", "names no file"),
        (ONE, f"diff --git a/g b/g\nold mode 100644\nnew mode 100755\n{HEAD}{EDIT}", "name different files"),
        (ONE, f"diff --git a/f b/f\nindex e69de29..3e75765 100644\n{HEAD}{NEW}", "for an empty file"),
        ({"f": "new\n"}, f"diff --git a/f b/f\nindex e69de29..3e75765 100644\n{HEAD}{NEW}", "already"),
        ({}, f"diff --git a/f b/f\nindex d00491f..3e75765 100644\n{HEAD}{NEW}", "no such file"),
        ({"f": "1\n", "g": "1\n2\n"}, "--- f\n+++ g\n@@ -1 +1,2 @@\n 1\n+2\n", "g is already f with this patch"),
        ({"f": "1", "g": "2"}, moved("rename", "f", "g"), "it exists"),
        ({"f": Link("g"), "g": "1\n"}, moved("rename", "f", "h"), "a link"),
        ({"f": Link("g"), "g": "1\n"}, f"{HEAD}{EDIT}--- g\n+++ g\n{NEW}", "the same file"),
        ({"f/g": "1\n"}, f"--- /dev/null\n+++ b/f\n{NEW}", "a folder that holds f/g"),
        (ONE, logged(f"diff --git a/f b/f\n{HEAD}{EDIT}", moved("copy", "f", "g")), "comes first"),
    ],
)
def test_what_cannot_be_known_to_be_right_is_refused(tmp_path, before, patch, complaint):
    untouched = trees.read(trees.make(tmp_path, before))
    with pytest.raises(BadPatch, match=re.escape(complaint)):
        trees.patch(tmp_path, patch)
    assert trees.read(tmp_path) == untouched
