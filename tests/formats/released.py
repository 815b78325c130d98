"""A program written against the first release. test_release.py runs it with that release's code on its path.

`store DATA` runs that release's own server and prints what it made. `resume` is given that, and a server's address.
`meet` is shown what a later release stored.
"""

import json
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import treesearch

# Its count is in its memory alone, so an answer shows that the same process lives on.
COUNTER = """\
import itertools, socket
server = socket.create_server(("127.0.0.1", 8000))
for count in itertools.count(1):
    with server.accept()[0] as caller:
        caller.sendall(b"%d\\n" % count)
"""
ASK = ["bash", "-c", "cat </dev/tcp/127.0.0.1/8000"]
DOCKERFILE = """\
FROM base
WORKDIR /app
ENV COLOUR=red
COPY counter.py .
RUN echo 'export CHOSEN=testbed' >> /root/.bashrc
"""


def shell(text):
    return {"session": "shell", "input": text}


def python(text):
    return {"session": "python", "input": text}


def store(data):
    Path("context").mkdir()
    Path("context/counter.py").write_text(COUNTER)
    Path("context/Dockerfile").write_text(DOCKERFILE)
    with treesearch.local(data) as client:
        client.build("context", "counter", start="python3 counter.py", ready="bash -c ': </dev/tcp/127.0.0.1/8000'")
        Path("user").mkdir()
        Path("user/Dockerfile").write_text("FROM base\nUSER user\n")
        client.build("user", "as-user")
        tree = client.tree("old", template="counter")
        steps = [ASK, "echo 1 > answer", shell("cd /etc; export A=1; b=2; sleep 9999 &"), python("x = [41]")]
        [node] = tree.root.expand([{"sequence": steps, "key": "first"}])
        assert (node.observation.stdout, node.observation.exit_code) == ("2\n", 0), node.observation
        node.as_template("saved")
        [box] = node.branch()
        box.run({"sequence": [ASK, shell("b=3"), python("x.append(42)")]})
        box.pause()
        print(json.dumps({"node": node.id, "sandbox": box.id, "steps": steps}))


def resume(stored):
    look = {"sequence": [ASK, shell("kill -0 $! && echo $PWD $A $b $COLOUR"), python("x"), "cat answer"]}
    with treesearch.Client() as client:
        tree, node = client.get_tree("old"), client.node(stored["node"])
        assert tree.root.expand([{"sequence": stored["steps"], "key": "first"}]) == [node]
        for start in (node, client.tree(template="saved").root):
            for child in start.expand([look, look]):
                seen = child.observation
                assert (seen.stdout, seen.stderr, seen.restarted) == ("3\n/etc 1 2 red\n[41]\n1\n", "", False), seen
        [fresh] = client.tree(template="counter").root.expand([ASK])
        assert fresh.observation.stdout == "2\n", fresh.observation

        box = client.sandbox(stored["sandbox"])
        assert box.state == "paused"
        assert box.run(look).stdout == "4\n/etc 1 3 red\n[41, 42]\n1\n"
        checkpoint = box.checkpoint()
        assert box.run(ASK).stdout == "5\n"
        assert box.rollback(checkpoint).run(ASK).stdout == "5\n"
        box.close()

        [fixed] = node.expand([{"patch": "--- a/answer\n+++ b/answer\n@@ -1 +1 @@\n-1\n+2\n"}])
        assert [file.path for file in fixed.diff().files] == ["/app/answer"]
        assert fixed.read("answer") == b"2\n"
        for options in ({}, {"mode": "clean", "paths": ["/app"]}):
            files = {"/check": "cp /app/answer /logs/reward"}
            assert fixed.grade("sh /check", files, reward_file="/logs/reward", **options).reward == 2
        [refused] = tree.root.expand([{"run": "true", "cwd": "/nowhere"}], return_errors=True)
        assert isinstance(refused, treesearch.InvalidRequest), refused
        assert client.check().problems == []


def meet(folder, lender, borrower):
    """A later release's node, which points into its sibling's layer, is in a repository and in an archive."""
    with treesearch.local(Path(folder, "older"), repository=str(Path(folder, "shared"))) as client:
        client.get_tree("work")
        load, expand = partial(client.load_tree, Path(folder, "archive"), "copy"), client.node(borrower).expand
        client.node(lender).prune(purge=True)
        for work in load, partial(expand, ["true"]), client.check:
            with pytest.raises(treesearch.Incompatible, match=r"format 2.*upgrade"):
                work()
        with suppress(treesearch.Incompatible):
            client.gc()


if __name__ == "__main__":
    assert Path(treesearch.__file__).is_relative_to(Path.cwd() / "release"), treesearch.__file__
    {"store": store, "resume": lambda made: resume(json.loads(made)), "meet": meet}[sys.argv[1]](*sys.argv[2:])
