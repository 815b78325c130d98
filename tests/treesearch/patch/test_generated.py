"""Generated trees, every common way of making a diff of them, and git apply and GNU patch to compare with."""

import difflib
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.treesearch.patch import trees
from tests.treesearch.patch.trees import Executable, Link
from treesearch.guest.patch.changes import BadPatch
from treesearch.guest.patch.hunks import apply
from treesearch.guest.patch.parser import parse

NAMES = ["f", "g.py", "a/f", "b/f", "b/new", "d", "d/e/x", "two words", "a b/c d", "é", 'q"\\t', "tab\tbed", "end "]
LINES = ["", "a", "b", "}", "  a", "a ", "a\r", "- ", "-- x", "++ y", "@@", "diff = 2", "```", "\\ x", "\ufeffa", "\f"]
GIT = [
    *("", "-U0", "-U1", "-W", "--no-renames", "-C --find-copies-harder", "-C -U0", "-B --no-renames"),
    *("--binary", "--no-prefix", "--src-prefix=c/ --dst-prefix=w/", "--stat --summary -p", "--patience", "-D"),
]
ONE_STEP = [
    *(f"git diff {options} HEAD~2 HEAD~1" for options in GIT),
    "git diff -R HEAD~1 HEAD~2",
    "git -c core.quotePath=false -c diff.suppressBlankEmpty=true diff HEAD~2 HEAD~1",
    "git show -C HEAD~1",
]
TWO_STEPS = [
    "git format-patch --stdout -C --find-copies-harder HEAD~2",
    "git format-patch --stdout -U0 HEAD~2",
    "git log -p --reverse -C HEAD~2..",
    "git log -p --stat HEAD~2..",
    "git log -p --oneline -U0 HEAD~2..",
    "git diff --no-renames HEAD~2 HEAD~1; git diff --no-renames HEAD~1 HEAD",
]
FOLDERS = ["diff -ruN old new", "TZ=EST5 diff -rN -U0 old new", "diff -rup old new"]
BROKEN = [f"git diff -B {options} HEAD~2 HEAD~1" for options in ("-M", "-C --find-copies-harder")]
NOT_UNIFIED = ["diff -rcN old new", "diff -rN old new"]
MESSAGE = "Change it\n\n- one\n+ two\n@@ three\nBinary files x and y differ\n"
ENVIRONMENT = {"PATH": os.environ["PATH"], "LC_ALL": "C", "GIT_CONFIG_NOSYSTEM": "1", "EMAIL": "test@localhost"}
ENVIRONMENT |= {f"GIT_{role}_NAME": "Test" for role in ("AUTHOR", "COMMITTER")}


def examples(count):
    chosen = settings(deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    return settings(chosen, max_examples=count, phases=[Phase.generate])


def some_lines(random, most):
    count = random.randint(0, most)
    return [random.choice(LINES) if random.random() < 0.5 else f"line {random.random():.20f}" for _ in range(count)]


def edited(random, text):
    lines = text.removesuffix("\n").split("\n") if text else []
    for _ in range(random.randint(1, 3)):
        at = random.randint(0, len(lines))
        lines[at : at + random.randint(0, 2)] = some_lines(random, 2)
    return "\n".join(lines) + "\n" * (bool(lines) and random.random() < 0.8)


def new_text(random):
    ending = random.choice(["\n", "\n", "\r\n"])
    return "".join(line + ending for line in some_lines(random, random.choice([0, 3, 40, 40])))


def changed(random, tree, steps):
    tree = dict(tree)
    for _ in range(steps):
        name, other, free = *(random.choice([*tree] or ["f"]) for _ in range(2)), random.choice(NAMES)
        content = tree.get(name, b"")
        match random.choice(["edit", "edit", "new", "new", "delete", "rename", "copy", "swap", "chain", "mode"]):
            case "edit":
                tree[name] = type(content)(edited(random, content.decode()).encode())
            case "new":
                tree[free] = new_text(random).encode()
            case "delete":
                tree.pop(name, None)
            case "rename":
                tree[free] = tree.pop(name, b"")
            case "copy":
                tree[free], tree[name] = content, edited(random, content.decode()).encode()
            case "swap":
                tree[name], tree[other] = tree.get(other, b""), content
            case "chain":
                tree[free], tree[name] = content, tree.pop(other, b"")
            case "mode":
                tree[name] = bytes(content) if isinstance(content, Executable) else Executable(content)
        if "d" in tree and "d/e/x" in tree:
            del tree["d/e/x" if free == "d" else "d"]
    return tree


def shell(folder, line, stdin=""):
    return subprocess.run(line, shell=True, cwd=folder, env=ENVIRONMENT, input=stdin.encode(), capture_output=True)


def outcome(folder, tree, text, modes):
    """The files after the patch, or why it was refused."""
    before = trees.read(trees.make(folder, tree))
    try:
        trees.patch(folder, text)
    except BadPatch as error:
        assert trees.read(folder) == before
        return str(error)
    return trees.read(folder, modes)


def diffs(top, versions):
    """Each command's output."""
    for name, tree in zip(("old", "new", "newer"), versions, strict=True):
        trees.make(top / name, tree)
    commit = f"git -C $v --git-dir=../.git add -A && git commit -q --allow-empty -m {shlex.quote(MESSAGE)}"
    commands = [*ONE_STEP, *TWO_STEPS, *FOLDERS, *BROKEN, *NOT_UNIFIED, "git diff --no-index --no-renames old new"]
    script = f"git init -q --template=; for v in old new newer; do {commit}; done; "
    done = shell(top, script + "; printf '\\0'; ".join(commands))
    assert not done.stderr, done.stderr
    return dict(zip(commands, done.stdout.decode().split("\0"), strict=True))


@examples(15)
@given(st.randoms(use_true_random=True))
def test_a_diff_of_two_trees_gives_the_second(random):
    first = changed(random, {name: new_text(random).encode() for name in random.sample(NAMES[:6], 4)}, 3)
    second = changed(random, first, random.randint(1, 5))
    if random.random() < 0.1:
        second[random.choice(["f", "link"])] = random.choice([Link("g.py"), b"\0\1"])
        second.setdefault("g.py", b"")
        third = second
    else:
        third = changed(random, second, random.randint(1, 4))
    with tempfile.TemporaryDirectory() as scratch:
        top, work = Path(scratch, "top"), Path(scratch, "work")
        for command, text in diffs(top, [first, second, third]).items():
            by_git = command.startswith("git")
            if not re.search("^@@|^diff --git", text, re.MULTILINE) and command not in NOT_UNIFIED:
                continue
            if "--no-index" in command and not re.search("^diff --git .?a/old/.* .?b/new/", text, re.MULTILINE):
                continue  # Nothing shows that two folders were compared.
            got = outcome(work, first, text, modes=by_git)
            wanted = trees.read(top / ("newer" if command in TWO_STEPS else "new"), modes=by_git)
            if got == wanted:
                continue
            if isinstance(got, str) and (third is second or command in NOT_UNIFIED or "comes first" in got):
                continue
            # The diff may not hold the whole change. Then it must be beyond the tool that is made for it, too.
            assert command not in ONE_STEP + TWO_STEPS, (command, text, got)
            strip = 2 if "--no-index" in command else 1
            tool = f"git apply -p{strip}" if by_git else "patch -p1 --binary --batch --fuzz=0 --no-backup-if-mismatch"
            failed = shell(trees.make(work, first), tool, text).returncode
            theirs = trees.read(work, modes=by_git)
            if isinstance(got, str):
                assert failed or theirs != wanted, (command, text, got)
            else:
                assert not by_git and got == theirs, (command, text, wanted)


def slips(random, text):
    """One of the mistakes that models make."""
    lines = text.split("\n")
    context = [at for at, line in enumerate(lines) if re.match(" [^-+ ]", line)]
    match random.choice(["counts", "numbers", "bare", "blank", "fence", "space", "space", "none"]):
        case "counts":
            return re.sub(r"(?m)^(@@ -\d+)\S* (\+\d+)\S*", lambda at: f"{at[1]},77 {at[2]},77", text)
        case "numbers":
            return re.sub(r"(?m)^@@ -(\d+)", lambda at: f"@@ -{int(at[1]) + random.randint(0, 1)}", text)
        case "bare":
            return re.sub(r"(?m)^@@ .*", random.choice(["@@", "@@ ... @@"]), text)
        case "blank":
            return re.sub(r"(?m)^ $", "", text)
        case "fence":
            return f"This should do:\n\n```diff\n{text}```\n\n- It fixes the bug.\n"
        case "space" if context:
            at = random.choice(context)
            lines[at] = lines[at][1:]
    return "\n".join(lines)


def unified(before, after, context):
    sides = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (before, after))
    lines = difflib.unified_diff(*sides, "a/f", "b/f", n=context)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


@examples(20)
@given(st.randoms(use_true_random=True))
def test_a_diff_with_a_models_mistakes_is_applied_rightly_or_refused(random):
    applied = 0
    for _ in range(200):
        before = "".join(f"{line}\n" for line in some_lines(random, 30))
        after = edited(random, before)
        text = slips(random, slips(random, unified(before, after, random.randint(2, 3))))
        try:
            [file] = parse(text)
            assert apply(file, before.encode()).decode() == after, (text, before)
            applied += 1
        except BadPatch:
            pass
    assert applied > 100


@examples(60)
@given(st.randoms(use_true_random=True))
def test_in_a_file_that_has_moved_on_a_hunk_goes_where_git_or_patch_puts_it(random):
    def text(count):
        return "".join(random.choice("aabc") + "\n" for _ in range(count))

    middle, end = text(12), text(4)
    diff = unified(middle + end, middle[:12] + "new\n" + middle[random.choice([12, 14]) :] + end, random.randint(1, 3))
    tree = {"f": text(random.randint(0, 6)) + middle + text(random.randint(0, 6)) + end}
    with tempfile.TemporaryDirectory() as scratch:
        work, theirs = Path(scratch, "work"), []
        for tool in ("git apply", "patch -p1 --batch --fuzz=0 --no-backup-if-mismatch"):
            if not shell(trees.make(work, tree), tool, diff).returncode:
                theirs.append(trees.read(work))
        got = outcome(work, tree, diff, modes=True)
    assert "fits at lines" in got if isinstance(got, str) else got in theirs or not theirs
