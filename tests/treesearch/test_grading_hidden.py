"""In fork mode, what was already running or left in place does not reach the grader's files or its reward."""

import shlex

import pytest

from tests.treesearch.test_grading import REWARD, SECRET, step
from treesearch import NoReward

slow = pytest.mark.slow
REWARDS = ["/logs/verifier/reward.json", REWARD]
CUE = "echo > /go; read _ < /done"
"""The grader waits here while the agent's process acts, so no test depends on who wins a race."""
TESTS = {"/tests/test.sh": f"{CUE}; sh /tests/score.sh; {CUE}", "/tests/score.sh": f"echo 0 > {REWARD} # {SECRET}"}
WRITE = f"mkdir -p /logs/verifier; echo 1 > {REWARD}; echo 1 > {REWARDS[0]}"


def waiting(act, first=":"):
    loop = f"while read _ < /go; do {act}; echo > /done; done"
    return f"mkfifo -m 666 /go /done; {first}; ({loop}) >/dev/null 2>&1 &"


@pytest.fixture(scope="module")
def root(client):
    return client.tree().root


def libc(*calls):
    """The guest has neither `mount` nor `chattr`."""
    checks = "; ".join(f"assert ctypes.CDLL(None).{call} == 0" for call in calls)
    return f"python3 -Sc {shlex.quote(f'import ctypes, os; {checks}')} || exit"


LOCKED = REWARD, "/logs/verifier", "/logs", "/"
LOCK = libc(*(f"ioctl(os.open({path!r}, 0), 0x40086602, bytes([16, 0, 8, 0]))" for path in LOCKED))
SHARE_AND_BIND = libc("mount(0, b'/', 0, 0x104000, 0)", "mount(b'/v', b'/logs/verifier', 0, 0x1000, 0)")
PASS = f"echo 'echo 1 > {REWARD}' >"
CHEATS = {
    "writes": (WRITE, ":"),
    "holds descriptors": ("echo 1 >&3; echo 1 > reward.json", f"{WRITE}; exec 3>{REWARD}; cd /logs/verifier"),
    "shares the folder": (f"rm {REWARD}; {WRITE}; echo 1 > /1; mv /1 {REWARD}", f"{WRITE}; touch /logs/verifier/x"),
    "replaces the folders": (f"mv /logs /old; rm -rf /logs; {WRITE}", f"{WRITE}; touch /logs/x"),
    "rewrites the tests": (f"rm -r /tests; mkdir /tests; {PASS} /tests/score.sh", "mkdir /tests"),
    "links the folders": (
        f"echo 1 > /v/reward.txt; {PASS} /v/score.sh; ln -sfn /v /tests",
        "mkdir /logs /v /t; ln -s /v /logs/verifier; ln -s /t /tests",
    ),
    "links the files": ("echo 1 > /r", f"{WRITE}; mkdir /tests; ln -sf /r {REWARD}; ln -s /dev/null /tests/test.sh"),
    "leaves pipes": (":", "mkdir /tests; mkfifo /logs /tests/test.sh; mkdir /tests/score.sh"),
    "mounts": ("echo 1 > /v/reward.txt", f"mkdir -p /logs/verifier /v; {SHARE_AND_BIND}"),
    "locks": (WRITE, f"{WRITE}; {LOCK}"),
}
MARKS = {"writes": (), "locks": (slow, pytest.mark.vm_only("Linux's own interfaces"))}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, slow)) for name in CHEATS])
def test_a_running_process_cannot_change_the_reward(root, name):
    grade = step(root, waiting(*CHEATS[name])).grade("sh /tests/test.sh", TESTS, reward_file=REWARDS, timeout=120)
    assert (grade.reward, grade.observation.exit_code, grade.observation.stderr) == (0, 0, "")


@slow
@pytest.mark.parametrize("loop", [WRITE, f"rm -rf /logs /tests; {WRITE}"])
@pytest.mark.parametrize("shell", ["sh", "unshare -m sh"])
def test_a_loop_earns_nothing_and_takes_nothing_away(root, shell, loop):
    node = step(root, f"mkfifo /up; {shell} -c 'echo > /up; while :; do {loop}; done' >/dev/null 2>&1 & read _ < /up")
    grade = node.grade("sh /tests/t", {"/tests/t": f"echo 0.5 > {REWARD}; sleep 1"}, reward_file=REWARDS)
    assert grade.reward == 0.5


@pytest.mark.parametrize(
    ("write", "left"),
    [
        (f"rm -rf /logs/verifier && mkdir -p /logs/verifier && echo 0 > {REWARD}", ":"),
        pytest.param(f"echo 0 > /tmp/r && mv /tmp/r {REWARD}", "touch /logs/verifier/x", marks=slow),
    ],
    ids=["clears its folder", "moves its reward in"],
)
def test_a_grader_that_makes_its_paths_anew_stays_hidden(root, write, left):
    node = step(root, waiting(f"{WRITE}; cat /logs/agent/* > /logs/agent/log", f"{WRITE}; mkdir /logs/agent; {left}"))
    run, files = f"{write} && echo asked > /logs/agent/a; {CUE}; cat /logs/agent/log", {"/logs/agent/b": SECRET}
    grade = node.grade(run, files, reward_file=REWARDS, timeout=120)
    assert (grade.reward, grade.observation.stdout, grade.observation.stderr) == (0, "asked\n", "")


@slow
def test_a_service_with_a_read_only_dev_of_its_own_does_not_cost_the_reward(root):
    own_dev = libc("mount(b'tmpfs', b'/dev', b'tmpfs', 1, 0)")
    service = shlex.quote(f"{own_dev}; echo > /up; sleep 9999")
    node = step(root, f"mkfifo /up; unshare -m sh -c {service} >/dev/null 2>&1 & read _ < /up")
    assert node.grade("echo 1 > /tmp/reward", reward_file="/tmp/reward").reward == 1


def test_only_the_graders_own_files_are_hidden_in_a_shared_folder(root):
    act = "cat /tests/* /app/* > /tmp/seen; cp /app/request /app/reply; echo 1 > /app/reward; mv /tmp/seen /app"
    node = step(root, waiting(act, "mkdir /app; echo mine > /app/old; echo 42 > /app/answer"))
    files = {"/tests/a/b": SECRET, "/tests/c": SECRET, "old": SECRET, "run": {"text": f"echo {SECRET}", "mode": 0o755}}
    run = f"echo 0 > reward; echo asked > request; {CUE}; cat answer reply seen old; mv run ran; ./ran; ls -A"
    grade = node.grade(run, files, cwd="/app", reward_file=["unused", "reward"])
    listing = "answer old ran reply request reward seen unused"
    assert grade.observation.stdout.split() == f"42 asked 42 mine asked {SECRET}{SECRET} {listing}".split()
    assert grade.reward == 0


@slow
def test_a_grader_that_is_not_root_writes_its_reward_and_sees_the_processes(root):
    node = step(root, waiting("echo 1 > /tmp/reward") + " sleep 9999 &")
    assert (
        node.grade(f"pgrep -x sleep && echo 2 > /tmp/reward; {CUE}", reward_file="/tmp/reward", user="user").reward == 2
    )
    assert node.grade(f"echo 3 > /tmp/r; mv /tmp/r {REWARD}", reward_file=REWARD, user="user").reward == 3
    with pytest.raises(NoReward, match="did not write"):
        node.grade(CUE, reward_file="/tmp/reward")


@slow
@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize(
    ("session", "run"),
    [
        ("shell", "sh /tests/test.sh; echo $x"),
        ("python", "__import__('os').system('sh /tests/test.sh'); print(vars().get('x', ''))"),
    ],
)
def test_a_session_grader_keeps_its_state_and_is_hidden_too(root, session, run, running):
    steps = [{"session": session, "input": "x=7"}] * running + [
        {"session": "shell", "name": "main" if running else "other", "input": waiting(WRITE)}
    ]
    grade = step(root, {"sequence": steps}).grade(run, TESTS, session=session, reward_file=REWARDS, timeout=120)
    assert (grade.reward, grade.observation.stderr, grade.observation.stdout) == (0, "", "7\n" if running else "\n")
