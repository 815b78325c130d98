"""Each adapter, driven by the real package on real VMs."""

import json
import pickle

import pytest

from tests.treesearch.algorithms.games import arithmetic, near, number
from treesearch import InvalidRequest


def test_treequest_searches_over_node_ids(tree):
    import treequest

    from treesearch.adapters.treequest import Generator

    algorithm, generate = treequest.StandardMCTS(samples_per_action=2), Generator(tree, arithmetic, near(7))
    state = algorithm.init_tree()
    for _ in range(2):
        state = algorithm.step(state, {"move": generate})
    state, trials = algorithm.ask_batch(pickle.loads(pickle.dumps(state)), 2, ["move"])
    for trial in trials:
        result = generate.run(trial)
        assert Generator(tree, None, None).run(trial) == result
        state = algorithm.tell(state, trial.trial_id, result)
    [(best, score)] = treequest.top_k(state, algorithm, 1)
    assert (number(tree.node(best)), score, tree.refresh().spent.nodes) == (7, 1, 4)
    assert generate(best) == (best, 1)
    with pytest.raises(InvalidRequest, match="from 0 to 1"):
        Generator(tree, arithmetic, lambda node: 2)(None)


def test_gymnasium_checks_the_environment_and_states_can_be_restored(tree):
    from gymnasium.utils.env_checker import check_env

    from treesearch.adapters.gymnasium import TreesearchEnv

    env = TreesearchEnv(tree, near(8), [arithmetic(None, index) for index in range(3)], max_steps=2)
    check_env(env, skip_render_check=True)
    env.reset()
    assert env.step(0)[:4] == ("4\n", 0.2, False, False)
    saved = env.save_state()
    assert env.step(0)[:4] == ("7\n", 0.5, False, True)
    assert env.reset(options={"state": saved})[0] == "4\n"
    assert env.step(1)[:4] == ("8\n", 1, True, False)
    with pytest.raises(InvalidRequest):
        env.step(-1)
    assert TreesearchEnv(tree, lambda node: 0).step("echo é >&2")[0] == "é\n"


def test_mini_swe_agent_submits_and_another_goes_on_from_its_node(client, monkeypatch, tmp_path):
    settings = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_GLOBAL_CONFIG_DIR": tmp_path, "MSWEA_SILENT_STARTUP": 1}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments import get_environment
    from minisweagent.models.test_models import DeterministicModel, make_output

    def environment(**config):
        kind = "treesearch.adapters.minisweagent.TreesearchEnvironment"
        return get_environment({"environment_class": kind, "url": client.url, "api_key": client.api_key, **config})

    commands = [
        "echo one > f; echo err >&2; echo out; exit 3",
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat /tmp/f",
    ]
    model = DeterministicModel(outputs=[make_output("", [{"command": command}]) for command in commands])
    agent = DefaultAgent(model, environment(cwd="/tmp"), system_template="{{system}}", instance_template="{{task}}")
    result = agent.run("Write a file.")
    assert (result["exit_status"], result["submission"], agent.messages[0]["content"]) == (
        "Submitted",
        "one\n",
        "Linux",
    )
    assert "<returncode>3</returncode>\n<output>\nerr\nout\n" in agent.messages[3]["content"]
    assert client.api_key not in json.dumps(agent.serialize())
    fork = environment(node=agent.messages[3]["extra"]["node"])
    assert fork.execute({"command": "cat /tmp/f"})["output"] == "one\n"
    late = fork.execute({"command": "sleep 100"}, timeout=0.2)
    assert late["returncode"] == -1 and "timed out" in late["exception_info"]
