"""`bashrc` and `merge_stderr`."""

import pytest

from treesearch import InvalidRequest

# Debian's guard, Ubuntu's, and then what images append. conda's `activate` reads the arguments of the shell.
BASHRC = """\
case $- in *i*) ;; *) return;; esac
[ -z "$PS1" ] && return
echo banner; echo warning >&2; read -r swallowed
export CHOSEN="testbed$*" PATH=/opt/env/bin:/usr/bin
plain='a b'
activate() { echo "activated $1"; }
alias echo='echo aliased'; PROMPT_COMMAND='echo prompt'
set -e; cd /var; false
exec sh
exit 9
"""
PATH = "/opt/env/bin:/usr/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin:/bin"
PROBE = 'false; echo "$CHOSEN,$plain,$PATH,$PWD"; activate it'
MIXED = "echo 1; echo 2 >&2; echo 3; echo 4 >&2"


@pytest.fixture(scope="module")
def box(client):
    [box] = client.tree().root.branch()
    with box:
        box.run({"write": {"/root/.bashrc": BASHRC}})
        yield box


def streams(seen):
    return seen.stdout, seen.stderr, seen.exit_code


def test_a_command_gets_what_bashrc_sets_and_nothing_else(box):
    assert streams(box.run(PROBE, bashrc=True)) == (f"testbed,a b,{PATH},/root\nactivated it\n", "", 0)
    assert streams(box.run(["printenv", "CHOSEN"], bashrc=True)) == ("testbed\n", "", 0)
    assert box.run('echo "[$CHOSEN]"').stdout == "[]\n"
    plain = "cat; true & wait; echo $- !! $0 $#; ls /proc/$$/fd; env | grep -e ^BASH -e ^HIST -e ^_ts; nothing; kill $$"
    expected = box.run(["bash", "-c", plain], stdin="given\n")
    assert expected.exit_code == 143
    assert streams(box.run(plain, bashrc=True, stdin="given\n")) == streams(expected)


def test_a_shell_session_reads_bashrc_once(box):
    def enter(text, **options):
        return streams(box.run({"session": "shell", "input": text, **options}))

    assert enter('cd /etc; echo "[$CHOSEN]"') == ("[]\n", "", 0)
    assert enter(PROBE, bashrc=True) == (f"testbed,a b,{PATH},/etc\nactivated it\n", "", 0)
    enter("CHOSEN=mine", bashrc=True)
    assert enter("echo $CHOSEN", bashrc=True) == ("mine\n", "", 0)


def test_python_starts_with_what_bashrc_sets(box):
    seen = box.run({"session": "python", "input": "import os; os.environ['CHOSEN']", "bashrc": True})
    assert streams(seen) == ("'testbed'\n", "", 0)


@pytest.mark.parametrize(
    "action",
    [
        {"run": MIXED},
        {"run": ["sh", "-c", MIXED]},
        {"run": MIXED, "bashrc": True},
        {"session": "shell", "input": MIXED},
    ],
)
def test_stderr_is_merged_in_order(box, action):
    assert streams(box.run(action, merge_stderr=True)) == ("1\n2\n3\n4\n", "", 0)
    assert streams(box.run(action)) == ("1\n3\n", "2\n4\n", 0)


def test_the_complaints_of_the_shell_are_merged_too(box):
    for command, code in (("if )", 2), (["nothing"], 127)):
        seen = box.run(command, merge_stderr=True)
        assert seen.stdout and (seen.stderr, seen.exit_code) == ("", code)
    with pytest.raises(InvalidRequest, match="merge_stderr is for commands and shell sessions"):
        box.run({"session": "python", "input": "1", "merge_stderr": True})


def test_without_bash_it_is_sh_and_unset_fields_are_not_stored(tree):
    [bare] = tree.root.expand([{"run": "rm /bin/bash", "bashrc": False, "merge_stderr": False}])
    assert bare.action == {"run": "rm /bin/bash"}
    actions = [{"run": "echo ran", "bashrc": True}, {"session": "shell", "input": "echo ran", "bashrc": True}]
    [child] = bare.expand([{"sequence": actions}])
    assert streams(child.observation) == ("ran\nran\n", "", 0)
