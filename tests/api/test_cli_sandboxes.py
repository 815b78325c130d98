"""The commands on sandboxes, as a user runs them. The shell gets a real terminal."""

import fcntl
import json
import os
import pty
import signal
import subprocess
import termios

import pytest

from tests.servers import COMMAND, cli


@pytest.fixture
def box(client):
    with client.start() as box:
        yield box


def environment(client):
    return os.environ | {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}


class Terminal:
    def __init__(self, client, *arguments):
        self.master, self.slave = pty.openpty()
        self.unread = b""
        termios.tcsetwinsize(self.master, (24, 80))
        self.process = subprocess.Popen(
            [COMMAND, *arguments],
            env=environment(client),
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def say(self, keys, expect=""):
        os.write(self.master, keys.encode())
        while expect.encode() not in self.unread:
            self.unread += os.read(self.master, 4096)
        self.unread = self.unread.partition(expect.encode() or b"\0")[2]

    def end(self):
        status = self.process.wait()
        assert termios.tcgetattr(self.slave)[3] & termios.ECHO, "the terminal was left raw"
        os.close(self.master)
        os.close(self.slave)
        return status


def test_the_shell_resizes_interrupts_detaches_and_survives_a_pause(client, box):
    terminal = Terminal(client, "attach", box.id[:8])
    terminal.say("", "# ")
    terminal.say("kept=42; stty size\r", "24 80")
    termios.tcsetwinsize(terminal.master, (30, 100))
    terminal.say("until [ \"$(stty size)\" = '30 100' ]; do :; done; echo re$((1))sized\r", "re1sized")
    terminal.say("sh -c 'echo be$((1))gun; exec sleep 1000'\r", "be1gun")
    terminal.say("\x03", "# ")
    terminal.say("echo status $?\r", "status 130")
    terminal.say("\x1d", "runs on")
    assert terminal.end() == 0

    box.pause()
    terminal = Terminal(client, "attach", box.id)
    terminal.say("", "Back in its shell")
    terminal.say("exit $kept\r", "runs on")
    assert terminal.end() == 42


def test_exec_streams_and_exits_as_the_command_does(client, box):
    ran = cli("exec", "-e", "A=b=c", box.id[:8], "cat; echo $A >&2; exit 7", client=client, input="héllo\n")
    assert (ran.stdout, ran.stderr, ran.returncode) == ("héllo\n", "b=c\n", 7)
    ran = cli("exec", box.id, "--", "sh", "-c", 'echo "$0"; kill -9 $$', "--a b", client=client, input="")
    assert (ran.stdout, ran.returncode) == ("--a b\n", 137)
    ran = cli("exec", box.id, "echo begun; cat", client=client, preexec_fn=lambda: os.close(0), timeout=120)
    assert (ran.stdout, ran.returncode) == ("begun\n", 0)


@pytest.mark.slow
def test_interrupting_exec_ends_the_command(client, box):
    command = [COMMAND, "exec", box.id, "echo begun; sleep 1000"]
    with subprocess.Popen(
        command, env=environment(client), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"begun\n"
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert box.run("while pgrep -x sleep; do :; done").exit_code == 0


@pytest.mark.slow
def test_a_life_by_hand(client):
    def listed(*arguments):
        return json.loads(cli(*arguments, client=client, check=True).stdout)["sandboxes"]

    first = cli("start", "--detach", "--timeout", "2H", "-e", "A=1", client=client).stdout.strip()
    assert client.sandbox(first).lifetime["timeout"] == 7200
    assert listed("timeout", first, "never")[0]["expires"] is None
    forks = [each["id"] for each in listed("fork", first, "-n", 2)]
    assert [each["state"] for each in listed("pause", *forks)] == ["paused"] * 2
    assert listed("resume", forks[0])[0]["state"] == "running"
    cli("snapshot", first, "by hand", client=client, check=True)

    refused = cli("rm", first, "zz", client=client)
    assert (refused.returncode, "no sandbox 'zz'" in refused.stderr) == (1, True)
    words = {"_TREESEARCH_COMPLETE": "complete_bash", "COMP_WORDS": f"treesearch rm {first[:8]}", "COMP_CWORD": "2"}
    assert cli(client=client, env=words).stdout.split() == [first]
    cli("rm", first, *forks, client=client, check=True)

    shell = cli("start", "by hand", client=client, input="echo $A; exit 3")
    assert (shell.stdout, shell.returncode) == ("1\n", 3)
    [heir] = [each for each in listed("ls") if each["source"] == "by hand"]
    client.sandbox(heir["id"]).close()
    cli("rm", "--snapshots", "by hand", client=client, check=True)
    assert heir["tree"] not in {tree.id for tree in client.trees()}


@pytest.mark.slow
def test_files_and_folders_go_there_and_back(client, box, tmp_path):
    (source := tmp_path / "sö urce" / "deep").mkdir(parents=True)
    (source / "run").write_bytes(data := os.urandom(1_500_000))
    (source / "run").chmod(0o755)
    (source / "link").symlink_to("run")
    (back := tmp_path / "back").mkdir()

    cli("upload", box.id, source.parent, "/tmp", client=client, check=True)
    cli("upload", box.id, source / "run", "/new/", client=client, check=True)
    assert box.run("test -x /new/run && ln -s /etc '/tmp/sö urce/out'").exit_code == 0
    assert "Left out" in cli("download", box.id, "/tmp/sö urce", back, client=client, check=True).stderr
    cli("download", box.id, "/new/run", client=client, check=True, cwd=back)
    assert (back / "sö urce/deep/link").read_bytes() == (back / "run").read_bytes() == data

    assert cli("download", box.id, "/missing", back / "run", client=client).returncode == 1
    assert (back / "run").read_bytes() == data


def test_login_is_checked_and_remembered(client, tmp_path):
    env = {"XDG_CONFIG_HOME": str(tmp_path), "TREESEARCH_URL": ""}
    assert cli("login", client.url, "--api-key", "wrong", env=env).returncode == 1
    cli("login", client.url, "--api-key", client.api_key, env=env, check=True)
    assert (tmp_path / "treesearch/login.json").stat().st_mode & 0o777 == 0o600
    assert "sandboxes" in json.loads(cli("ls", env=env, check=True).stdout)
