"""Inspect's evals on real guests. They run in a process of their own, since Inspect takes over logging and signals."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec

from tests.servers import RUNTIME
from treesearch import InvalidRequest
from treesearch.adapters.inspect import TreesearchConfig, TreesearchSandbox

TASKS = Path(__file__).with_name("inspect_tasks") / "tasks.py"
EVALS = """
import runpy, sys
from inspect_ai import eval

options = {"model": "mockllm/model", "display": "none"}
eval(sys.argv[1], max_tasks=8, log_dir="logs", **options)
tasks = runpy.run_path(sys.argv[1])
eval(tasks["left_behind"](), epochs=2, sandbox_cleanup=False, log_dir="left", **options)
eval(tasks["interrupted"](), log_dir="interrupted", **options)
"""


@pytest.fixture(scope="module", autouse=True)
def folder(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect")
    variables = {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (variables | {"XDG_DATA_HOME": str(folder), "XDG_CACHE_HOME": str(folder)}).items():
            patch.setenv(name, value)
        yield folder


@pytest.fixture(scope="module")
def node(client):
    return client.tree().root.expand(["echo prepared > /f"])[0]


@pytest.fixture(scope="module")
def evals(folder, node):
    command, env = [sys.executable, "-c", EVALS, os.path.relpath(TASKS, folder)], os.environ | {"NODE": node.id}
    ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran


@pytest.fixture(scope="module")
def logs(evals, folder):
    return {log.eval.task: log for log in map(read_eval_log, folder.glob("logs/*"))}


def passed(log):
    assert log.status == "success", log.error.traceback
    return log.samples


def test_a_task_that_imports_nothing_gets_its_dockerfile_files_and_setup(logs):
    assert [sample.scores["answered"].value for sample in passed(logs["beside_a_dockerfile"])] == [1, 0]


def test_a_solver_branches_scores_and_adopts_and_the_node_that_it_keeps_stays(logs, client):
    [sample] = passed(logs["best_of_three"])
    assert sample.scores["answered"].value == 1
    assert sum(event.event == "sandbox" and "touch /only-" in (event.cmd or "") for event in sample.events) == 3
    assert client.node(sample.metadata["best"]).read("answer") == b"2\n"


@pytest.mark.parametrize("name", ["limits_and_errors", "composed"])
def test_the_solvers_checks_hold(logs, name):
    passed(logs[name])


def test_a_sample_that_starts_from_a_node_adds_to_its_tree(logs, client, node):
    [sample] = passed(logs["from_a_node"])
    assert client.node(sample.metadata["node"]).parent == node.id
    assert logs["from_a_node"].eval.sandbox.config == TreesearchConfig(node=node.id)


def test_a_fault_of_the_service_is_the_samples_error_and_the_model_never_sees_it(logs):
    [sample] = logs["losing_its_sandbox"].samples
    assert "there is no sandbox" in sample.error.message and not sample.scores
    assert not any(message.role == "tool" and message.text for message in sample.messages)


async def test_only_what_was_to_be_left_is_there_and_cleanup_removes_that(evals, folder, client, logs):
    def left():
        labels = {"framework": "inspect"}
        boxes = [box for box in client.sandboxes() if labels.items() <= box.metadata.items()]
        assert {tree.id for tree in client.trees(metadata=labels)} == {box.tree for box in boxes}
        return boxes

    [interrupted] = map(read_eval_log, folder.glob("interrupted/*"))
    assert interrupted.status == "cancelled"
    boxes = left()
    assert len(boxes) == 4  # Two epochs, each with a branch.
    assert all(f"inspect sandbox cleanup treesearch {box.id}" in evals.stderr for box in boxes)
    with client.start() as another:
        with pytest.raises(InvalidRequest, match="not one of Inspect's"):
            await TreesearchSandbox.cli_cleanup(another.id)
        await TreesearchSandbox.cli_cleanup(boxes[0].id)
        assert left() == [box for box in boxes if box.tree != boxes[0].tree]
        await TreesearchSandbox.cli_cleanup(None)
        assert not left() and another.refresh()
    assert client.node(logs["best_of_three"].samples[0].metadata["best"]).state == "ready"


async def test_an_image_is_pulled_again_if_the_server_has_dropped_its_template(client):
    client.tree(runtime="vm").root.as_template(image := "inspect-stand-in:1")
    config = TreesearchConfig(image=image, memory_mib=512, runtime=RUNTIME)
    environments = await TreesearchSandbox.sample_init("task", config, {})
    assert (await environments["default"].exec(["pwd"])).stdout == "/\n"
    await TreesearchSandbox.sample_cleanup("task", config, environments, False)
    client.delete_template(image)


async def test_a_start_that_fails_leaves_no_tree(client):
    before = {tree.id for tree in client.trees()}
    with pytest.raises(InvalidRequest, match="networking off"):
        await TreesearchSandbox.sample_init("task", TreesearchConfig(network={"allow": ["example.com"]}), {})
    assert {tree.id for tree in client.trees()} == before


@pytest.mark.parametrize(
    ("services", "message"),
    [
        ({"default": {"image": "a"}, "database": {"image": "b"}}, "one machine.*'database'"),
        ({"default": {"image": "a", "volumes": ["a:/b"], "cap_drop": ["ALL"]}}, "cap_drop, volumes$"),
        ({"default": {"image": "a", "network_mode": "host"}}, "network_mode: host"),
        ({"default": {"image": "${SAMPLE_METADATA_IMAGE}"}}, r"the \$ in image"),
        ({"default": {"image": "a", "mem_limit": "much"}}, "not a size"),
        ({"default": {"init": True}}, "needs an `image` or a `build`"),
    ],
)
async def test_what_a_guest_cannot_honour_in_a_compose_file_is_named(services, message):
    with pytest.raises(InvalidRequest, match=message):
        await TreesearchSandbox.task_init("task", ComposeConfig(services=services))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"template": "a", "image": "b"}, "only one of template and image"),
        ({"template": "a", "vcpus": 2}, "sizes are for an image"),
        ({"tempalte": "a"}, "tempalte"),
    ],
)
def test_a_config_that_makes_no_sense_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        SandboxEnvironmentSpec("treesearch", config)
