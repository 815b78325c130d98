"""A clean grader reaches ports of a fork of the node."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.treesearch.test_grading import step
from treesearch import InvalidRequest, NoReward

# It answers once the caller has finished sending, with a word from its memory and all that it was sent.
SERVICE = """\
import os, socket, sys
word, host = sys.argv[1:]
server = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, word != "base")
server.bind((host, 8000))
server.listen()
if word == "base":  # Leave a connection in TIME_WAIT, which keeps others from binding the port.
    with socket.create_connection(("127.0.0.1", 8000)):
        server.accept()[0].close()
if os.fork():
    os._exit(0)
while True:
    with server.accept()[0] as caller:
        caller.sendall(word.encode() + caller.makefile("rb").read())
"""
ASK = """\
import os, socket, sys
def ask(host, size):
    with socket.create_connection((host, 8000)) as service:
        service.sendall(sent := os.urandom(size))
        service.shutdown(socket.SHUT_WR)
        reply = service.makefile("rb").read()
    assert reply[4:] == sent
    print(reply[:4].decode())
ask("127.0.0.1", 1)
ask("::1", 600_000)
"""


@pytest.fixture(scope="module")
def task(client):
    return step(client.tree().root, {"write": {"/service.py": SERVICE}})


def ask(node, base, **options):
    return node.grade(["python3", "-Sc", ASK], mode="clean", base=base, **{"ports": [8000], "timeout": 200} | options)


def test_the_nodes_memory_is_graded_without_its_programs(task):
    node = step(task, "python3 -S /service.py node 127.0.0.1; rm /service.py /usr/bin/python3")
    grade = ask(node, task)
    assert (grade.observation.stdout, grade.reward) == ("node\nnode\n", 1), grade.observation
    with pytest.raises(InvalidRequest, match="apply only with"):
        node.grade("true", ports=[8000])


@pytest.mark.slow
@pytest.mark.parametrize("host", ["127.0.0.1", "::"])
def test_the_bases_own_listener_never_answers(task, host):
    base = step(task, f"python3 -S /service.py base {host}")
    dead = step(base, "pkill python3; while pgrep python3; do :; done")
    grade = ask(dead, base)
    assert grade.reward == 0 and "ConnectionRefusedError" in grade.observation.stderr
    crashes = ["bash", "-c", ": </dev/tcp/127.0.0.1/8000 && echo 1 > /r"]
    assert dead.grade(crashes, mode="clean", base=base, ports=[8000], reward_file="/r").reward == 0
    if host == "127.0.0.1":  # The node's own then has the other address.
        assert (
            ask(step(dead, "python3 -S /service.py node ::1"), base, paths=["/app"]).observation.stdout
            == "node\nnode\n"
        )
    assert ask(base, base).observation.stdout == "base\nbase\n"


@pytest.mark.slow
def test_a_port_opens_and_closes_as_the_nodes_does(task):
    opener = """import socket
first = socket.create_server(("", 8001))
__import__("os").fork() and exit()
first.accept()
socket.create_server(("", 8000)).accept()[0].sendall(b"late")"""
    node = step(task, ["python3", "-c", opener])
    run = """! : </dev/tcp/127.0.0.1/8000 && : </dev/tcp/127.0.0.1/8001 || exit
        until cat </dev/tcp/127.0.0.1/8000; do sleep 0.1; done; while : </dev/tcp/127.0.0.1/8000; do sleep 0.1; done"""
    grade = node.grade(["bash", "-c", run], mode="clean", ports=[8000, 8001], timeout=200)
    assert (grade.observation.stdout, grade.reward) == ("late", 1)


@pytest.mark.slow
def test_grades_share_one_seat_each_and_leave_no_vm(server):
    client = server.start(max_vms=1)
    node = step(client.tree().root, {"sequence": [{"write": {"/s.py": SERVICE}}, "python3 -S /s.py node 127.0.0.1"]})
    with ThreadPoolExecutor() as pool:
        assert [each.reward for each in pool.map(lambda _: ask(node, None, bashrc=True, paths=["/app"]), "ab")] == [
            1,
            1,
        ]
    with pytest.raises(NoReward, match="timed out"):
        node.grade(
            ["bash", "-c", "cat </dev/tcp/127.0.0.1/8000"], mode="clean", ports=[8000], reward_file="/r", timeout=1
        )
    assert client.hosts()[0].status.running_vms == 0
