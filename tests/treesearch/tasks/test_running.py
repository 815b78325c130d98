"""Tasks in real guests."""

import json

import pytest

from tests.servers import cli
from tests.treesearch.tasks.conftest import FILES, REWARD
from treesearch import BuildFailed, Conflict, NoReward, Task

SCORED = f"[ $? = 0 ] && echo 1 > {REWARD} || echo 0 > {REWARD}"
NO_SOLUTION = {"solution/solve.sh": None}


def test_tests_that_cannot_run_give_no_zeros(graded_by):
    task, tree = graded_by(f"uv run pytest &> /dev/null\n{SCORED}", NO_SOLUTION)
    [node] = tree.root.expand(["true"])
    with pytest.raises(NoReward, match=r"cannot run.*uv: command not found.*--network"):
        task.scorer(node)


@pytest.mark.slow
def test_a_program_that_the_solution_supplies_is_the_agents_to_make(graded_by):
    script, solution = f"unnamed\n{SCORED}", "ln -s /bin/true /usr/local/bin/unnamed"
    task, tree = graded_by(script, {"solution/solve.sh": solution})
    assert task.baseline(tree).reward == 0 and len(list(tree.nodes())) == 1
    task, tree = graded_by(script, name="other")
    with pytest.raises(NoReward, match="unnamed: command not found"):
        task.baseline(tree)


@pytest.mark.slow
def test_an_agent_that_breaks_the_tests_tools_earns_zero(graded_by):
    task, tree = graded_by(f"set -e\nfound=$(ls /)\n[[ $found == *done* ]] && echo 1 > {REWARD} || echo 0 > {REWARD}")
    nodes = tree.root.expand(["touch /done; rm /bin/ls", "touch /done; rm /bin/bash", "touch /done"])
    assert [task.scorer(node).reward for node in nodes] == [0, 0, 1]


@pytest.mark.slow
def test_rewards_with_several_names(graded_by):
    task, tree = graded_by("cp /rewards /logs/verifier/reward.json")
    for rewards, reward in [({"a": 1, "b": 0}, 0.5), ({"right": 0.25, "seconds": 9}, 0.25), ({"reward": 2, "a": 1}, 2)]:
        [node] = tree.root.expand([{"write": {"/rewards": json.dumps(rewards)}}])
        score = task.scorer(node)
        assert (score.scores, score.terminal) == (rewards | {"reward": reward}, reward >= 1)


def test_the_tests_get_the_trajectory_and_their_own_interpreter(graded_by):
    script = "#!/usr/bin/env python3\nimport json\nsteps = json.load(open('/logs/agent/trajectory.json'))['steps']\n"
    task, tree = graded_by(f"{script}print(int('42' in str(steps[-1]['observation'])), file=open('{REWARD}', 'w'))")
    [node] = tree.root.expand(["expr 6 '*' 7"])
    assert task.grade(node).reward == 1


def test_a_named_tree_is_opened_again_only_by_its_own_task(write, client, tmp_path):
    task = Task(write(), template="base")
    tree = task.tree(client, tmp_path.name, metadata={"a": 1})
    again = task.tree(client, tree.name, budget={"nodes": 3})
    assert (again, again.budget, again.metadata["a"], again.metadata["task"]) == (tree, {"nodes": 3}, 1, "task")
    with pytest.raises(Conflict, match="another task"):
        Task(write({"instruction.md": "Else."}), template="base").tree(client, tree.name)


@pytest.mark.slow
def test_a_separate_verifier_sees_only_the_artifacts(graded_by):
    toml = 'artifacts = ["/kept"]\nverifier.environment_mode = "separate"'
    task, tree = graded_by(f"[[ -e /kept && ! -e /other ]]\n{SCORED}", toml=toml)
    assert task.grade(tree.root.expand(["touch /kept /other"])[0]).reward == 1


@pytest.mark.slow
def test_the_environment_is_what_harbor_would_start(write, client):
    dockerfile = 'FROM base\nEXPOSE 1\nCOPY --chmod=755 entry /\nENTRYPOINT ["/entry"]\n'
    dockerfile += "RUN echo 'export FROM_RC=yes' | tee /root/.bashrc > /home/user/.bashrc"
    toml = """
        agent.user = "user"
        solution.env.STAGE = "solution"
        verifier.env.STAGE = "tests"
        [environment]
        cpus = 0.5
        storage_mb = 10240
        workdir = "/tmp"
        env.COLOUR = "${COLOUR:-red}"
        healthcheck = {command = "[[ -e /healthy ]]", start_period_sec = 600}
    """
    report = 'echo "$(id -un) $STAGE $COLOUR $PWD $FROM_RC"'
    wanted = "root sh -c sleep infinity red,user solution red /tmp yes,root tests red /tmp yes,"
    files = {
        "environment/Dockerfile": dockerfile,
        "environment/entry": '#!/bin/sh\necho "$(id -un) $* $COLOUR" > /began\n(sleep 3; touch /healthy) &\nexec "$@"',
        "solution/solve.sh": f"[[ -e /healthy ]] && {report} > /logs/artifacts/said",
        "tests/test.sh": f"(cat /began /logs/artifacts/said; {report}) | tr '\\n' , > /said; cat /said"
        f"; grep -qx '{wanted}' /said\n{SCORED}",
    }
    task = Task(write(files, toml=toml))
    assert task.check(client).model_dump() == {"task": "task", "verdict": "ok", "reason": ""}
    [template] = [each for each in client.templates() if each.name == task.template(client)]
    assert (template.vcpus, template.memory_mib, template.disk_mib, template.cached) == (1, 2048, 10240, True)


@pytest.mark.slow
def test_an_image_gets_the_loose_files_and_a_stand_in_keeps_its_service(write, client):
    stand_in = write({"Dockerfile": "FROM base\nWORKDIR /home"}, "stand-in")
    client.build(stand_in, "localhost:1/serving:1", start="touch /up; sleep 9999", ready="test -e /up")
    toml = '[environment]\ndocker_image = "localhost:1/serving:1"\nmemory_mb = 512'
    root = Task(write({"environment/data/a": "1"}, toml=toml)).tree(client).root
    assert root.expand(["cat /home/data/a; pgrep -cxf 'sleep 9999'"])[0].observation.stdout == "11\n"
    with pytest.raises(BuildFailed, match=r"(?s)RUN false.*tried without"):
        Task(write({"environment/Dockerfile": "FROM base\nRUN false"}, "bad", "environment.memory_mb = 512")).tree(
            client
        )


def test_check_gives_each_task_a_verdict(write, client, tmp_path):
    write(name="good")
    write({"tests/test.sh": f"echo 1 > {REWARD}"}, "easy")
    hard = {"solution/solve.sh": "echo oops; exit 3", "tests/test.sh": f"echo a >&2; echo b; echo 0 > {REWARD}"}
    write(hard, "hard", 'environment.network_mode = "no-network"')
    write(name="malformed", toml="=")
    write(name="gpu", toml="environment.gpus = 1")
    write(NO_SOLUTION, "unsolved")
    before = client.trees()
    done = cli("task", "check", tmp_path, "--template", "base", "--jobs", 2, client=client)
    found = {each["task"]: f"{each['verdict']}: {each['reason']}" for each in json.loads(done.stdout)}
    assert list(found) == ["easy", "good", "gpu", "hard", "malformed", "unsolved"] and done.returncode == 1
    assert found["good"] == "ok: " and found["easy"].startswith("passes_unsolved")
    assert found["hard"].startswith("fails_solved: solve.sh exited with 3, with output that ends 'oops'. ")
    assert found["hard"].endswith(r"Then the tests gave 0, with output that ends 'a\nb'")
    for name, cause in (("gpu", "GPU"), ("malformed", "not TOML"), ("unsolved", "no solution/solve.sh")):
        assert found[name].startswith("unsupported") and cause in found[name]
    assert "6/6" in done.stderr and len(client.trees()) == len(before)


@pytest.mark.slow
def test_check_names_tests_that_cannot_run_and_exits_0_only_for_ok(write, client):
    broken = write({"tests/test.sh": f"uv run pytest\n{SCORED}"}, "broken")
    [found] = json.loads(cli("task", "check", broken, "--template", "base", client=client).stdout)
    assert found["verdict"] == "unsupported" and "uv: command" in found["reason"] and "--network" in found["reason"]
    noisy = write({"tests/test.sh": f"curl example\n{FILES['tests/test.sh']}"}, "noisy")
    assert cli("task", "check", noisy, "--template", "base", client=client).returncode == 0
    refused = cli("task", "check", noisy, "--api-key", "wrong", client=client)
    assert (refused.returncode, refused.stdout) == (1, "")
