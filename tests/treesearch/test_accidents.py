"""Whatever an agent does to its guest, what follows is an observation, the repair runs, and clean grading scores."""

import base64

import pytest

from tests.treesearch.builds.registries import debian_file
from treesearch import InvalidRequest

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def root(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("accidents")
    (folder / "Dockerfile").write_text("FROM base\nWORKDIR /app\nRUN echo 1 > answer; chown -R user .\nUSER user\n")
    client.build(folder, "accidents")
    yield client.tree(template="accidents").root
    client.delete_template("accidents")


def shell(text, **options):
    return {"session": "shell", "input": text, **options}


def after(node, accident):
    [broken] = node.expand([{"run": accident, "user": "root"}])
    assert broken.observation.exit_code == 0, broken.observation
    return broken


def libc(call):
    """The base template has no `mount`."""
    return f'python3 -c "import ctypes; assert not ctypes.CDLL(None).{call}"'


def accident(damage, repair, note="", place="/app user", marks=slow):
    return pytest.param(damage, repair, note, place, marks=marks, id=damage[-40:])


@pytest.mark.parametrize(
    ("damage", "repair", "note", "place"),
    [
        accident("mv /app /app.bak", "sudo mv /app.bak /app", "/app: No such file", "/ user", marks=()),
        accident("mv /app /a; touch /app", "sudo rm /app; sudo mv /a /app", "Not a directory", "/ user"),
        accident("mv /app /a; ln -s app /app", "sudo rm /app; sudo mv /a /app", "symbolic links", "/ user"),
        accident("chmod 0 /app", "chmod 755 /app", "Permission denied", "/ user"),
        accident("mv /etc/passwd /app /tmp", "mv /tmp/passwd /etc; mv /tmp/app /", "no user", "/ root", marks=()),
        accident("sed -i.old /^user/d /etc/passwd", "mv /etc/passwd.old /etc/passwd", "no user", "/app root"),
        accident("sed -i.old 's/:1000:/:1000:x/' /etc/passwd", "mv /etc/passwd.old /etc/passwd", "user", "/app root"),
        accident("echo g:x:99999999999:user >> /etc/group", "sed -i '$d' /etc/group", "default user", "/app root"),
        accident("rm /dev/null", "sudo mknod -m 666 /dev/null c 1 3", "/dev/null: No such file"),
        accident("chmod 0 /dev/null", "sudo chmod 666 /dev/null", "/dev/null: Permission denied"),
        accident(libc("umount2(b'/proc', 2)"), "sudo " + libc("mount(b'proc', b'/proc', b'proc', 0, 0)")),
        accident("rm /dev/fd", "sudo ln -s /proc/self/fd /dev/fd"),
        accident("chmod 0 /dev/shm", "sudo chmod 1777 /dev/shm"),
        accident("rm /bin/sh", "sudo ln -s dash /bin/sh", "/bin/sh: No such file"),
        accident("chmod -x /bin/dash", "sudo chmod +x /bin/dash", "/bin/sh: Permission denied"),
        accident("mv /bin /bin.old", "sudo mv /bin.old /bin", "/bin/sh: No such file"),
        accident("mv /bin/bash /b; touch /bin/bash; chmod +x /bin/bash", "sudo mv /b /bin/bash"),
        accident("mv /usr/lib/*/libtinfo.so.6* /root", "sudo sh -c 'mv /root/lib* /usr/lib/x86_64-linux-gnu'"),
        accident("rm -r /tmp", "sudo mkdir -m 1777 /tmp"),
        accident("fallocate -l 9G /app/full; cat /dev/zero > /app/rest; true", "rm -f /app/full /app/rest"),
    ],
)
def test_an_accident_can_be_repaired(root, damage, repair, note, place):
    broken, where = after(root, damage), "echo $PWD $USER"
    python = {"session": "python", "input": "import os; print(os.getcwd(), os.environ['USER'])"}
    looks = [where, {"run": where, "bashrc": True}, shell(where, bashrc=True), python, shell(repair), where]
    [repaired] = broken.expand([{"sequence": looks, "keep_going": True}])
    *before, repairing, last = repaired.observation.steps
    assert [(seen.stdout, seen.exit_code) for seen in before] == [(f"{place}\n", 0)] * 4, before
    assert note in before[0].stderr and bool(note) == bool(before[0].stderr)
    assert repairing.exit_code == 0, repairing
    assert (last.stdout, last.stderr) == ("/app user\n", "")
    assert broken.grade("true", mode="clean", paths=["/app/answer"], record=False).reward == 1


def test_a_session_goes_on_without_its_default_folder(root):
    steps = [
        shell("plain=1"),
        shell("echo $plain $PWD"),
        {"patch": "--- a/answer\n+++ b/answer\n@@ -1 +1 @@\n-1\n+2\n"},
    ]
    [child] = after(root, "mv /app /app.bak").expand([{"sequence": steps}])
    first, second, patch = child.observation.steps
    assert first.stderr == "[the default folder is unusable: /app: No such file or directory; started in / instead]\n"
    assert (second.stdout, second.stderr, patch.exit_code) == ("1 /\n", "", 1)
    assert child.grade("grep -q 1 /app/answer", mode="clean", paths=["/app"]).reward == 0
    assert child.grade("grep -q 1 /app.bak/answer").reward == 1


def test_what_an_action_names_is_not_replaced(root):
    cases = [
        ({"cwd": "/app"}, 127, "/app: No such file"),
        ({"cwd": "/etc/passwd"}, 126, "Not a directory"),
        ({"cwd": "/root"}, 126, "Permission denied"),
        ({"user": "games"}, 127, "no user 'games'"),
        ({"run": ["echo", "x" * 200_000]}, 126, "Argument list too long"),
    ]
    steps = [{"run": "echo ran", **options} for options, _, _ in cases]
    [child] = after(root, "rm -r /app; sed -i /^games/d /etc/passwd").expand([{"sequence": steps, "keep_going": True}])
    for seen, (_, code, reason) in zip(child.observation.steps, cases, strict=True):
        assert (seen.stdout, seen.exit_code) == ("", code) and reason in seen.stderr


def test_a_mistake_in_the_request_is_still_an_error(root):
    nowhere = {"run": "true", "cwd": "/nowhere", "merge_stderr": True}
    results = root.expand(
        [nowhere, {"sequence": [nowhere]}, {"run": "true", "user": "nobody-here"}], return_errors=True
    )
    results += after(root, "true").expand(
        [{"run": "true", "user": ""}, {"run": "true", "user": "4294967295"}], return_errors=True
    )
    assert [type(result) for result in results] == [InvalidRequest] * 5


def test_a_command_that_only_sounds_like_a_missing_shell_runs_once(root):
    line = "echo x >> count; echo '/bin/sh: No such file or directory' >&2; exit 127"
    [child] = root.expand([{"sequence": [line, shell("echo y >> count; exit 127"), "cat count"], "keep_going": True}])
    assert (child.observation.stdout, child.observation.exit_codes) == ("x\ny\n", [127, 127, 0])


@slow
def test_with_no_shell_left_a_program_still_runs(root):
    steps = ["true", shell("true"), {"run": ["echo", "ran"], "bashrc": True, "merge_stderr": True}]
    [child] = after(root, "rm /bin/dash /bin/bash").expand([{"sequence": steps, "keep_going": True}])
    assert (child.observation.stdout, child.observation.exit_codes) == ("ran\n", [127, 127, 0])


@slow
def test_a_bashrc_that_hangs_costs_a_session_one_input(root):
    steps = [shell("true", bashrc=True, timeout=10), shell("echo $CHOSEN; exit 3", bashrc=True)]
    broken = after(root, "echo 'CHOSEN=it; alias echo=no; sleep 999' > /home/user/.bashrc")
    first, second = broken.expand([{"sequence": steps, "keep_going": True}])[0].observation.steps
    assert (first.timed_out, second.stdout, second.exit_code) == (True, "it\n", 3)


@slow
def test_busybox_alone_serves_commands_and_sessions(root):
    program = base64.b64encode(debian_file("busybox-static", "bin/busybox").read_bytes()).decode()
    [ready] = root.expand([{"write": {"/bin/busybox": {"base64": program, "mode": "755"}}, "user": "root"}])
    steps = [shell("cd /etc; export N='a  b'; set -e; false", bashrc=True), shell("sleep 999", timeout=5)]
    steps += [shell('echo "$PWD $N"; echo 2 >&2', merge_stderr=True), {"run": "echo ran", "bashrc": True}]
    [child] = after(ready, "rm /bin/dash /bin/bash").expand([{"sequence": steps, "keep_going": True}])
    assert (child.observation.stdout, child.observation.exit_codes) == ("/etc a  b\n2\nran\n", [1, 130, 0, 0])
