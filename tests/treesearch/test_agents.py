"""The `agent` and `reply` actions, in real guests."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.agent import agent, last_text, runs, says
from treesearch import Forbidden, InvalidRequest
from treesearch.sdk.scores import own_ending

RAW = r"""
def raw(*parts):
    connection = socket.create_connection(("127.0.0.1", int(URL.split(":")[2].split("/")[0])))
    connection.sendall(b"".join(parts))
    return connection

def head(line, *headers):
    return "\r\n".join([line + " HTTP/1.1", "Host: elsewhere.invalid", *headers, "", ""]).encode()

def posted(body, path="/v1/chat/completions"):
    return raw(head("POST " + path, f"Content-Length: {len(body)}"), body)

def status(connection):
    return connection.makefile("rb").readline().split()[1].decode()
"""


def step(node, action):
    [child] = node.expand([action])
    return child


def answer(node, text):
    return step(node, {"reply": says(text)})


@pytest.fixture(scope="module")
def waiting(client):
    return step(client.tree().root, agent(env={"TREESEARCH_INSTRUCTION": "Count."}))


def test_siblings_give_one_process_different_answers(waiting):
    seen = waiting.observation
    assert (last_text(waiting), seen.request_path, seen.exit_code) == ("Count.", "/chat/completions", 0)
    one, two = waiting.expand([{"reply": runs(f"echo {word} > /said; echo $PPID")} for word in ("one", "two")])
    assert last_text(one) == last_text(two) and (one.read("/said"), two.read("/said")) == (b"one\n", b"two\n")
    for node, word in ((one, "one"), (two, "two")):
        asked = step(node, {"reply": runs("cat /said")})
        assert f"echo {word}" in json.dumps(asked.observation.request["messages"][2]) and last_text(asked) == word
    ended = answer(asked, "Done.").observation
    assert (ended.request, ended.request_path, ended.stdout) == (None, None, f"{last_text(one)} 7 Done.\n")


def test_an_exit_a_failure_and_a_timeout_are_observations(tree, waiting):
    missing, failed = tree.root.expand([{"agent": ["no-such-agent"]}, {"agent": "echo $OPENAI_API_KEY; exit 3"}])
    assert (missing.observation.exit_code, missing.observation.request) == (127, None)
    assert (failed.observation.exit_code, failed.observation.stdout) == (3, "treesearch\n")
    slow = step(waiting, {"reply": runs("sleep 1000"), "timeout": 0.5}).observation
    assert (slow.timed_out, slow.exit_code, slow.request) == (True, 137, None)
    refused = step(waiting, {"reply": {"error": {"message": "no"}}, "status": 429}).observation
    assert refused.exit_code == 1 and "HTTP Error 429: Too Many Requests" in refused.stderr
    again = step(failed, {"agent": "echo $ANTHROPIC_BASE_URL/v1 $OPENAI_BASE_URL $OPENAI_API_BASE"})
    [address] = set(again.observation.stdout.split())
    assert address.startswith("http://127.0.0.1:")


def test_mistakes_make_no_node(client, tree, waiting):
    with pytest.raises(InvalidRequest, match="no agent waits for a reply here"):
        answer(tree.root, "Hello.")
    with pytest.raises(InvalidRequest, match="an agent is running here already"):
        step(waiting, agent())
    with pytest.raises(InvalidRequest, match="/nowhere"):
        step(tree.root, agent(cwd="/nowhere"))
    strict = client.tree(template=tree.root.as_template("only-true", programs=["true"]).name)
    with pytest.raises(Forbidden, match="not 'python3'"):
        step(strict.root, agent())
    assert tree.refresh().spent.nodes == 0


def test_other_actions_and_graders_leave_the_call_held(waiting):
    hinted = step(waiting, "echo hint > /hint")
    assert hinted.observation.request is None and hinted.grade("test -e /hint").reward == 1
    assert last_text(step(hinted, {"reply": runs("cat /hint")})) == "hint"
    killed = answer(step(waiting, "pkill -9 -f 'def solv[e]'"), "Too late.").observation
    assert (killed.exit_code, killed.request) == (137, None) and "has not got the reply" in killed.stderr


def test_an_agent_that_exits_in_a_sequence_ends_its_path(waiting):
    steps = [["true", {"sequence": [{"reply": says("A")}]}], ["false", {"reply": says("A")}], [{"reply": runs("true")}]]
    children = waiting.expand([{"sequence": each} for each in steps])
    assert [*map(own_ending, children)] == ["terminated", None, None]


def test_a_sequence_and_a_checkpoint_have_their_last_steps_call(waiting):
    both = step(waiting, {"sequence": [{"reply": runs("echo 1")}, {"reply": runs("echo 2")}]})
    assert last_text(both) == "2" and [each.request for each in both.observation.steps] == [None, None]
    [box] = both.branch()
    with box:
        assert box.run({"reply": runs("echo 3")}).request["messages"][-1]["content"] == "3"
        box.run({"reply": runs("echo 4")})
        saved = box.checkpoint()
        assert box.run({"reply": says("A")}).stdout.endswith("A\n")
    assert last_text(saved) == "4" and answer(saved, "B").observation.stdout.endswith("11 B\n")


def test_calls_made_in_parallel_are_a_node_each(tree):
    node, asked = step(tree.root, agent("print(*ThreadPoolExecutor(4).map(ask, 'abcc'))")), []
    while node.observation.request:
        asked.append(last_text(node))
        node = answer(node, asked[-1].upper())
    assert sorted(asked) == [*"abcc"] and node.observation.stdout == "A B C C\n"


def test_a_client_does_not_time_out_in_a_node_that_has_waited(tree):
    code = "began = time.monotonic(), time.time(); ask('a'); ask('b')\n"
    code += "ask(json.dumps([time.monotonic() - began[0], time.time() - began[1]]))"
    first = step(tree.root, agent(code, timeout=30))
    second = answer(first, "")
    second.warm()
    time.sleep(waited := 2)  # Here the wait is the input.
    for child in second.expand([{"reply": says("")}] * 3):  # From a hot guest if there is one, a warmed one, and none.
        counted, passed = json.loads(last_text(child))
        assert passed - counted > waited - 0.3


@pytest.mark.parametrize("early", [True, False], ids=["it gave up before the reply", "it gave up as the reply came"])
def test_a_retry_gets_the_reply_and_makes_no_node(tree, early):
    code = f"""{RAW}
import select, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
open("/pid", "w").write(str(os.getpid()))
first = posted(json.dumps({{"messages": [{{"role": "user", "content": "Hi."}}]}}).encode())
signal.sigwait([signal.SIGUSR1])
if {early}:
    first.close()
open("/told", "w").close()
if not {early}:
    select.select([first], [], [])
    first.close()
print(ask("Hi."), flush=True)
print(ask("Hi."))
"""
    told = step(step(tree.root, agent(code)), "kill -USR1 $(cat /pid); until [ -e /told ]; do sleep 0.01; done")
    again = answer(told, "first")
    assert (again.observation.stdout, again.observation.stderr, last_text(again)) == ("first\n", "", "Hi.")
    assert answer(again, "second").observation.stdout == "second\n"  # It had read the first, so this was no retry.


def test_a_retry_that_waits_behind_another_call_gets_its_reply(tree):
    code = f"""{RAW}
import select
first = posted(json.dumps({{"messages": [{{"role": "user", "content": "A"}}]}}).encode())
os.mkfifo("/go"), open("/go").read()
first.close()
second = posted(b"{{}}")
open("/told", "w").close()
select.select([second], [], [])
print(ask("A"))
"""
    told = step(step(tree.root, agent(code)), "until [ -e /go ]; do :; done; : > /go; until [ -e /told ]; do :; done")
    other = answer(told, "for A")
    assert other.observation.request == {} and answer(other, "for B").observation.stdout == "for A\n"


def test_a_step_that_a_checkpoint_cut_short_can_run_on(waiting):
    with pytest.raises(InvalidRequest, match="cannot be null"):
        step(waiting, {"reply": None})
    [box] = waiting.branch()
    with box, ThreadPoolExecutor() as threads:
        running = threads.submit(
            box.run, {"reply": runs("touch /began; until [ -e /go ]; do sleep 0.1; done; echo on")}
        )
        box.run("until [ -e /began ]; do sleep 0.1; done")
        midway = box.checkpoint()
        box.run("touch /go")
        assert running.result().request
    assert last_text(step(midway, {"sequence": ["touch /go", {"reply": None}]})) == "on"


def test_what_is_no_call_is_refused_and_the_agent_runs_on(tree):
    code = rf"""{RAW}
idle = raw()
print(status(raw(head("GET /v1/models"))), status(raw(head("GET /v1/responses", "Upgrade: websocket"))), end=" ")
print(status(raw(b"\x16\x03\x01 hello\r\n\r\n")), status(posted(b"{{}}", "/v1/embeddings")), end=" ")
bodies = b"{{", b"[]", b'{{"a": NaN}}', b'{{"a": 1e999}}', b'{{"a":' + b"[" * 99 + b"]" * 99 + b"}}", b"[" * 99999
bodies += (json.dumps(dict.fromkeys(range(257))).encode(),)
print(*(status(posted(body)) for body in bodies), end=" ")
print(status(posted(b'{{"a":[' + b"0," * 1000001 + b"0]}}")), status(posted(b" " * (17 << 20))), flush=True)
raw(head("POST /v1/messages", "Content-Length: 9"), b"{{").close()
last = raw(head("POST /anywhere/v1/messages?beta=true", "Transfer-Encoding: chunked", "Expect: 100-continue"))
assert status(last) == "100"
body = rb'{{"text": "a\u0000 \ud83d ' + b'\xff \xc3\xa9"}}'
last.sendall(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))
last.recv(1)
"""
    seen = step(tree.root, agent(code, timeout=300)).observation
    assert seen.stdout == "200 426 400 404 400 400 400 400 400 400 400 413 413\n", seen.stderr
    assert (seen.request_path, seen.request) == ("/messages", {"text": "a\ufffd \ufffd \ufffd é"})


def test_a_client_that_asked_for_a_stream_gets_one(tree):
    body = {"stream": True, "stream_options": {"include_usage": True}}
    code = f"with urllib.request.urlopen(URL + '/chat/completions', {json.dumps(body).encode()}) as response:\n"
    held = step(tree.root, agent(code + " print(response.headers['Content-Type'], response.read().decode())"))
    with pytest.raises(InvalidRequest, match="the agent asked for a stream"):
        step(held, {"reply": {"text": "Hello."}})
    streamed = step(held, {"reply": says("é" * 100_000) | {"usage": {"total_tokens": 3}}}).observation.stdout
    kind, *events = streamed.split("data: ")
    assert (kind, events[-1]) == ("text/event-stream ", "[DONE]\n\n\n")
    assert json.loads(events[0])["choices"][0]["delta"]["content"] == "é" * 100_000
    assert json.loads(events[-2])["usage"] == {"total_tokens": 3}


def test_a_history_is_stored_once_and_given_back_whole(client, tmp_path):
    code = """
history = [{"role": "user", "content": os.urandom(200_000).hex()}]
for turn in range(100):
    history.append({"role": "user", "content": f"turn {turn} é"})
    post({"max_tokens": 100 - turn, "messages": history, "tools": [history[0]["content"][::-1]]})
    ask("A title, please.")
"""
    tree = client.tree()
    nodes = [step(tree.root, agent(code))]
    for _ in range(8):
        nodes.append(answer(nodes[-1], ""))
    requests = [node.observation.request for node in nodes]
    assert [len(request["messages"]) for request in requests] == [2, 1, 3, 1, 4, 1, 5, 1, 6]
    records = tree.refresh().spent.bytes - sum(node.size.stored for node in nodes)
    assert 400_000 < records < 500_000  # Two texts of 200,000 random bytes.

    tree.root.prune()
    tree.save(tmp_path / "archive")
    copy = client.load_tree(tmp_path / "archive", f"{tree.name}-copy")
    for found in (nodes[-1].path(), list(tree.nodes()), list(copy.nodes())):
        assert [node.observation.request for node in found[1:]] == requests
    assert [json.loads(line)["observation"]["request"] for line in exported(tree, tmp_path)[1:]] == requests


def exported(tree, folder):
    tree.export("jsonl", folder / "nodes.jsonl")
    return (folder / "nodes.jsonl").read_text().splitlines()
