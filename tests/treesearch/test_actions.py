import base64
import os

import pytest

from treesearch import InvalidRequest


@pytest.fixture(scope="module")
def box(client):
    [box] = client.tree().root.branch()
    with box:
        yield box


def shell(text, **options):
    return {"session": "shell", "input": text, **options}


def python(text, **options):
    return {"session": "python", "input": text, **options}


@pytest.mark.parametrize(
    ("action", "complaint"),
    [
        ({"rnu": "ls"}, "exactly one of run, write, patch, session, sequence"),
        ({"run": "ls", "patch": ""}, "exactly one of run"),
        ({"write": {"/f": {"base64": "!"}}}, "base64 is malformed"),
        ({"write": {"/f": {"mode": 1}}}, "exactly one of text, base64"),
        (shell("ls", sede=1), "actions.0.sede: unknown field"),
        ({"sequence": [{"run": "ls", "key": "k"}]}, "not on its steps"),
    ],
)
def test_a_malformed_action_is_explained(tree, action, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        tree.root.expand([action])


def test_write(box):
    data = os.urandom((1 << 20) + 5)
    files = {"é/text": "a\r\n", "big": {"base64": base64.b64encode(data).decode()}, "x": {"text": "", "mode": "750"}}
    assert box.run({"write": files, "cwd": "/w"}).exit_code == 0
    assert (box.read("/w/é/text"), box.read("/w/big")) == (b"a\r\n", data)
    assert box.run("stat -c %a /w/x").stdout == "750\n"
    refused = box.run({"write": {"/w/x": "new"}, "user": "user"})
    assert refused.exit_code == 1 and "Permission denied" in refused.stderr


def test_what_git_diff_prints_is_applied(box):
    patch = box.run(
        r"""set -e; mkdir /p; cd /p; seq 30 > moved; seq 9 > 'a b'; echo x > gone; printf 'a\r\nb' > é; echo > tool
        cp -a /p /q; git init -q; git add .; base=$(git write-tree)
        mkdir d; mv moved d/here; echo 31 >> d/here; echo 10 >> 'a b'; rm gone; printf 'a\r\nc\r\n' > é
        chmod +x tool; touch empty; printf new > d/new; git add -A; git diff --cached $base; rm -r .git"""
    ).stdout
    assert "rename from" in patch
    assert box.run({"patch": patch, "cwd": "/q"}).stderr == ""
    assert box.run("diff -r /p /q && test -x /q/tool").exit_code == 0


def test_a_patch_among_links_folders_and_owners(box):
    def gone(path):
        return f"--- a/{path}\n+++ /dev/null\n@@ -1 +0,0 @@\n-1\n"

    def added(path, old="/dev/null"):
        return f"--- {old}\n+++ b/{path}\n@@ -0,0 +1 @@\n+{path}\n"

    box.run("mkdir -p /k/d/e /k/old /k/r /kept; cd /k; echo 1 | tee d/e/x old/y r/f z /kept/f; ln -s r l; chmod 600 z")
    twice = box.run({"patch": added("r/f", "a/r/f") + added("l/f", "a/l/f"), "cwd": "/k"})
    assert twice.exit_code == 1 and "the same file" in twice.stderr
    swaps = gone("d/e/x") + added("d") + gone("old/y") + gone("z") + added("z/a")
    assert box.run({"patch": swaps + added("z/a/below"), "cwd": "/k"}).exit_code == 1
    assert box.run("cd /k; cat d/e/x old/y z; stat -c %a z").stdout == "1\n1\n1\n600\n"
    assert box.run({"patch": swaps, "cwd": "/k"}).stderr == ""
    assert box.run({"patch": gone("kept/f"), "cwd": "/"}).stderr == ""
    assert box.run("cd /k; ls; cat d z/a; ls -d /kept").stdout == "d\nl\nr\nz\nd\nz/a\n/kept\n"


@pytest.mark.parametrize(
    "failing",
    ["--- a/two\n+++ b/two\n@@ -1 +1 @@\n-other\n+x\n", "--- /dev/null\n+++ b/two/below\n@@ -0,0 +1 @@\n+x\n"],
)
def test_a_patch_is_all_or_nothing(box, failing):
    box.run({"write": {"/n/one": "1\n", "/n/two": "2\n"}})
    fine = "--- a/one\n+++ b/one\n@@ -1 +1 @@\n-1\n+x\n--- /dev/null\n+++ b/d/new\n@@ -0,0 +1 @@\n+x\n"
    seen = box.run({"patch": fine + failing, "cwd": "/n"})
    assert seen.exit_code == 1 and "two" in seen.stderr
    assert box.run("ls /n; cat /n/*").stdout == "one\ntwo\n1\n2\n"


def test_sessions_fork_with_the_node(tree):
    [start] = tree.root.expand([{"sequence": [shell("cd /etc; x=1"), python("import random; x = [1]")]}])
    a, b = start.expand([{"sequence": [shell(f"x+={n}"), python(f"x.append({n})")]} for n in (2, 3)])
    for node, expected in ((a, "/etc 12\n[1, 2]\n"), (b, "/etc 13\n[1, 3]\n")):
        [child] = node.expand([{"sequence": [shell("echo $PWD $x"), python("x")]}])
        assert (child.observation.stdout, child.observation.stderr) == (expected, "")
    draw = [python("random.random()"), shell("echo $RANDOM"), "echo $TREESEARCH_SEED"]
    children = start.expand([{"sequence": draw, "seed": seed} for seed in (1, 1, 2)])
    one, same, other = (child.observation.stdout.split() for child in children)
    assert one == same and all(mine != theirs for mine, theirs in zip(one, other, strict=True))


def test_a_shell_survives_errors_and_timeouts(box):
    seen = box.run(shell("kept=yes; PS1=noise; sleep 999 & echo out; echo err >&2; cat; (exit 3)"))
    assert (seen.stdout, seen.stderr, seen.exit_code) == ("out\n", "err\n", 3)
    assert box.run(shell("if ) 'unclosed")).exit_code == 2
    for endless in ("sleep 999; echo late", "while :; do :; done"):
        seen = box.run(shell(endless, timeout=1))
        assert (seen.timed_out, seen.exit_code, seen.stdout) == (True, 130, "")
    seen = box.run(shell("kill $! && echo $kept"))
    assert (seen.stdout, seen.restarted) == ("yes\n", False)
    assert box.run(shell("echo $kept", name="other")).stdout == "\n"
    seen = box.run(shell("exit 4"))
    assert seen.exit_code == 4 and "ended" in seen.stderr
    seen = box.run(shell("echo $kept"))
    assert (seen.stdout, seen.restarted) == ("\n", True) and "restarted" in seen.stderr


def test_python_survives_errors_and_timeouts(box):
    seen = box.run(python("import os, pickle\nclass A: pass\nos.system('echo child')\n1 / 0"))
    assert (seen.stdout, seen.exit_code) == ("child\n", 1)
    assert "1 / 0" in seen.stderr and "ZeroDivisionError" in seen.stderr and "execute" not in seen.stderr
    assert "SyntaxError" in box.run(python("def (")).stderr
    assert "EOFError" in box.run(python("input()")).stderr
    assert box.run(python("raise SystemExit(5)")).exit_code == 5
    assert box.run(python("while True: pass", timeout=0.5)).timed_out
    assert box.run(python("type(pickle.loads(pickle.dumps(A()))).__name__")).stdout == "'A'\n"
    assert box.run(python("os._exit(9)")).exit_code == 9
    assert box.run(python("1")).restarted


@pytest.mark.slow
def test_a_session_that_ignores_the_interrupt_is_replaced(box):
    box.run(shell("trap '' INT", name="deaf"))
    seen = box.run(shell("sleep 999", name="deaf", timeout=0.2))
    assert seen.timed_out and "ended" in seen.stderr
    assert box.run(shell("true", name="deaf")).restarted


def test_a_sequence_stops_at_a_failure_unless_told_otherwise(tree):
    steps = [{"write": {"/f": "a\n"}}, "cat /f; exit 3", ["echo", "b"]]
    actions = [{"sequence": steps, "key": "k"}, {"sequence": steps, "keep_going": True}]
    stopped, whole = tree.root.expand(actions)
    for node, expected in ((stopped, ("a\n", 3, [0, 3])), (whole, ("a\nb\n", 3, [0, 3, 0]))):
        assert (node.observation.stdout, node.observation.exit_code, node.observation.exit_codes) == expected
    assert tree.root.expand(actions[:1]) == [stopped]


def test_each_step_of_a_sequence_keeps_its_own_result(box):
    seen = box.run(
        {"sequence": ["echo a >&2; exit 3", {"noop": True}, "yes | head -c 300000", "echo b"], "keep_going": True}
    )
    failed, nothing, long, last = seen.steps
    assert [step.exit_code for step in seen.steps] == seen.exit_codes == [3, 0, 0, 0]
    assert (failed.stdout, failed.stderr, nothing.stdout, last.stdout, last.truncated) == ("", "a\n", "", "b\n", False)
    assert (len(long.stdout), long.truncated) == (1 << 17, True)
    assert (len(seen.stdout), seen.truncated) == (300002, False)
    assert box.run("true").steps is None
