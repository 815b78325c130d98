"""`bashrc`, `merge_stderr`, and what a restarted session keeps."""

import shlex

import pytest

from tests.servers import cli
from treesearch import Forbidden, InvalidRequest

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
    plain = "cat; true & wait; echo $- !! $0 $#; ls /proc/$$/fd; env | grep -E '^(BA|HI|_ts|POS)'; nothing; kill $$"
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


def test_the_command_line_offers_bashrc(client, box):
    assert cli("exec", "--bashrc", box.id, "printenv", "CHOSEN", client=client).stdout == "testbed\n"


def test_bashrc_counts_as_a_shell_where_programs_are_restricted(client, tree):
    tree.root.as_template("only-echo", programs=["echo"])
    with pytest.raises(Forbidden, match="/bin/sh"):
        client.tree(template="only-echo").root.expand([{"run": ["echo"], "bashrc": True}])
    client.delete_template("only-echo")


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
    inputs = ["cd /etc; export N=1; set -e; false", "echo $PWD $N"]
    actions = [{"run": "echo ran", "bashrc": True}, *(shell(text, bashrc=True) for text in inputs)]
    [child] = bare.expand([{"sequence": actions, "keep_going": True}])
    command, ended, restarted = child.observation.steps
    assert (streams(command), ended.exit_code) == (("ran\n", "", 0), 1)
    assert streams(restarted) == ("/etc 1\n", f"[shell session 'main' {KEPT}", 0)


def shell(text, **options):
    return {"session": "shell", "input": text, **options}


KEPT = "restarted; it kept its folder and exported variables]\n"


@pytest.mark.parametrize(
    ("ending", "code", "place"),
    [
        ("grep -q nothing /etc/passwd", 1, "/usr 2"),
        ("echo $unset_variable", 1, "/usr 2"),
        ("exit 4", 4, "/usr 2"),
        ("kill -9 $$", 137, "/etc 1"),
        ("trap 'echo bye' EXIT; exit", 0, "/etc 1"),
    ],
)
def test_a_restarted_shell_keeps_its_folder_and_exported_variables(box, ending, code, place):
    name = f"ends-{code}-{len(ending)}"
    odd = 'it\'s "é" $x !! \\\n`two`'
    box.run(shell(f"cd /etc; export N=1 ODD={shlex.quote(odd)}; plain=1; unset LANG; set -euo pipefail", name=name))
    ended = box.run(shell(f"cd /usr; N=2; {ending}", name=name))
    assert ended.exit_code == code and "ended" in ended.stderr
    seen = box.run(shell('false; echo "$PWD $N $plain$LANG"; printenv ODD', name=name))
    assert streams(seen) == (f"{place} \n{odd}\n", f"[shell session '{name}' {KEPT}", 0) and seen.restarted


def test_a_restarted_shell_reads_bashrc_again_but_keeps_its_own_variables(box):
    options = {"name": "again", "bashrc": True, "merge_stderr": True}
    assert box.run(shell("export CHOSEN=mine; echo a; exit", **options)).stdout.startswith("a\n[shell session")
    assert box.run(shell("activate $CHOSEN", **options)).stdout == f"[shell session 'again' {KEPT}activated mine\n"


def test_a_restarted_shell_follows_a_moved_folder_and_tells_of_a_removed_one(box):
    box.run(shell("mkdir /one; cd /one; export N=1; mv /one /two; exit", name="lost"))
    assert box.run(shell("pwd; rmdir /two; exit", name="lost")).stdout == "/two\n"
    seen = box.run(shell("echo $PWD $N", name="lost"))
    assert seen.stdout == "/root 1\n" and "cannot enter" in seen.stderr


def test_a_redirection_of_the_shell_lasts(box):
    box.run(shell("exec >/tmp/log 9>/tmp/lock; IFS=1", name="logged"))
    assert streams(box.run(shell("echo a; echo b >&9", name="logged"))) == ("", "", 0)
    assert box.run("cat /tmp/log /tmp/lock").stdout == "a\nb\n"


def test_keeping_state_disturbs_nothing(box):
    quiet = "set -aCu; alias export=no echo=no; ulimit -f 0; IFS=e; PATH=; trap '' USR1"
    assert streams(box.run(shell(quiet, name="odd"))) == ("", "", 0)
    seen = box.run(shell(r"\echo $IFS; (exit 3)", name="odd"))
    assert (seen.stderr, seen.exit_code, seen.restarted) == ("", 3, False)
    assert box.run("stat -c %a /dev/shm/.treesearch-* | uniq").stdout == "600\n"


def test_restarted_sessions_fork_with_the_node_and_change_no_file(tree):
    first = [
        shell("cd /etc; export N=1"),
        {"session": "python", "input": "import os; os.chdir('/usr'); os.environ['N'] = '2'"},
    ]
    [start] = tree.root.expand([{"sequence": [*first, shell("exit"), {"session": "python", "input": "os._exit(0)"}]}])
    assert start.diff().files == []
    look = [
        shell("echo $PWD $N; cd /; N=3"),
        {"session": "python", "input": "import os; print(os.getcwd(), os.getenv('N'))"},
    ]
    for child in start.expand([{"sequence": look}] * 2):
        assert child.observation.stdout == "/etc 1\n/usr 2\n" and child.observation.stderr.count(KEPT) == 2
