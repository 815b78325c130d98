"""TRL's own trainer, with a real model and real guests."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from tests.servers import cli
from tests.trainers.small import ENDS_A_WORD, policy
from treesearch import InvalidRequest, NoReward, Task
from treesearch.adapters.trl import TreeGRPOTrainer

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def config(tmp_path):
    def config(**changes):
        options = {"num_generations": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {"max_completion_length": 6, "temperature": 0.8, "max_steps": 1, "learning_rate": 1e-5}
        options |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "logging_steps": 1}
        return GRPOConfig(str(tmp_path / "out"), report_to="none", save_strategy="no", **options | changes)

    return config


class Watched(TreeGRPOTrainer):
    """Keeps what each loss was computed from, with the log-probabilities that the trainer itself finds."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **{"length": 2, "policy": policy, "stop": ENDS_A_WORD} | options)
        self.batches = []

    def _get_per_token_logps_and_entropies(self, *arguments, **options):
        found = super()._get_per_token_logps_and_entropies(*arguments, **options)
        self.batches[-1]["logprobs"] = found[0].detach()
        return found

    def compute_loss(self, model, inputs, **options):
        self.batches.append(dict(inputs))
        return super().compute_loss(model, inputs, **options)

    def tokens(self, *columns):
        """For each unmasked token."""
        return [
            values
            for batch in self.batches
            for mask in [(batch["completion_mask"] * batch["tool_mask"]).bool()]
            for values in zip(*(batch[name][:, : mask.size(1)][mask].tolist() for name in columns), strict=True)
        ]


def test_a_step_trains_on_the_sampled_tokens_with_their_own_advantages(client, model, task, config):
    before = model.model.norm.weight.clone()
    trainer = Watched(model, client, [task], config(), forks=2, advantage="treerl")
    trainer.train()
    assert not torch.equal(model.model.norm.weight, before)

    trained = trainer.tokens("completion_ids", "advantages", "logprobs", "sampling_per_token_logps")
    assert max(abs(theirs - ours) for _, _, theirs, ours in trained) < 0.001
    [tree] = client.trees(run=trainer.run)
    rows = client.samples(tree, advantage="treerl")
    columns = (zip(row["response_ids"], row["advantages"], row["response_mask"], strict=True) for row in rows)
    wanted = [(id, float(torch.tensor(value))) for row in columns for id, value, unmasked in row if unmasked]
    assert sorted((id, value) for id, value, _, _ in trained) == sorted(wanted) and any(dict(wanted).values())

    log = trainer.state.log_history[0]
    assert (len(rows), log["tree/tokens"]) == (4, len(wanted)) and log["tree/saved_tokens"] > 0
    assert log["reward"] == pytest.approx(sum(row["reward"] for row in rows) / 4)
    [listed] = json.loads(cli("runs", trainer.run, client=client).stdout)
    assert (listed["task"], listed["cause"], listed["tree"]) == ("say", "paths_ended", tree.name)


def test_the_next_update_is_sampled_from_the_new_weights(client, model, task, config):
    options = {"max_steps": 2, "learning_rate": 1e-4, "num_generations_eval": 2, "per_device_eval_batch_size": 2}
    trainer = Watched(model, client, [task], config(**options), eval_tasks=[task], prune=True)
    trainer.train()
    assert max(abs(theirs - ours) for theirs, ours in trainer.tokens("logprobs", "sampling_per_token_logps")) < 0.001
    trainer.evaluate()
    found = []
    for tree in map(client.get_tree, (record.id for record in client.trees(run=trainer.run))):
        [version] = {node.metadata["policy_version"] for node in tree.nodes() if node.parent}
        found.append((tree.metadata["mode"], tree.metadata["step"], version, tree.root.visits, tree.root.state))
    assert sorted(found) == [("eval", 2, 2, 2, "pruned"), ("train", 0, 0, 4, "pruned"), ("train", 1, 1, 4, "pruned")]


@pytest.mark.parametrize("advantage", ["grpo", "tree_grpo"])
def test_without_forks_the_loss_and_its_gradient_are_stock_grpos(client, model, task, config, advantage):
    def uneven(sampler, task):
        """The second episode is short, since the loss of episodes of one length is 0."""

        async def step(node, index):
            action = await policy(sampler, task)(node, index)
            action["metadata"] |= {"ending": "terminated"} if index == 1 else {}
            return action

        return step

    stock_model = copy.deepcopy(model)
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_grad_norm": 0}
    ours = Watched(model, client, [task], config(**options), forks=0, advantage=advantage, policy=uneven)
    gradients = []
    for each in model, stock_model:
        each.model.layers[0].mlp.down_proj.weight.register_hook(gradients.append)
    our_loss = ours.train().training_loss

    rows = client.samples(client.trees(run=ours.run))
    names = {"prompt_ids": "prompt_ids", "completion_ids": "response_ids", "env_mask": "response_mask"}
    rollout = {theirs: [row[name] for row in rows] for theirs, name in (names | {"logprobs": "logprobs"}).items()}
    stock = GRPOTrainer(
        stock_model,
        lambda **_: [row["reward"] for row in rows],
        config(**options),
        Dataset.from_list([{"prompt": task.instruction}]),
        rollout_func=lambda *_: rollout,
    )
    # TRL adds 0.0001 to the deviation that it divides by.
    deviation = torch.tensor([row["reward"] for row in rows]).std().item()
    scale = deviation / (deviation + 1e-4)
    assert stock.train().training_loss == pytest.approx(our_loss * scale, abs=1e-6) and abs(our_loss) > 1e-5
    assert (gradients[1] - gradients[0] * scale).norm() < 1e-3 * gradients[1].norm()


def test_an_episode_that_a_fault_ended_teaches_nothing(client, model, task, config):
    class Flaky(Task):
        graded = 0

        async def scorer(self, node):
            self.graded += 1
            if self.graded == 1:
                raise NoReward("the grader broke")
            return await super().scorer(node)

    trainer = Watched(model, client, [Flaky(task.folder, template="base")], config(), forks=0)
    trainer.train()
    rows = [row for row in client.samples(client.trees(run=trainer.run)) if row["ending"] != "errored"]
    assert len(rows) == 3 and len(trainer.tokens("advantages")) == sum(sum(row["response_mask"]) for row in rows)
    log = trainer.state.log_history[0]
    assert (log["tree/faults"], log["reward"]) == (1, pytest.approx(sum(row["reward"] for row in rows) / 3))


def test_a_batch_of_nothing_but_faults_stops_the_training(client, model, task, config):
    (task.folder / "tests/test.sh").write_text("#!/bin/bash\n")
    with pytest.raises(NoReward):
        Watched(model, client, [Task(task.folder, template="base")], config(), length=1).train()


def test_settings_that_would_train_wrongly_are_refused(client, model, task, config):
    for tasks, changes, options, message in [
        ([], {}, {}, "one `Task` or more"),
        ([task.folder], {}, {}, "one `Task` or more"),
        ([task], {"top_p": 0.9}, {}, "leave top_p at 1"),
        ([task], {"use_vllm": True}, {}, "leave use_vllm"),
        ([task], {"mask_truncated_completions": True}, {}, "by the last token"),
        ([task], {}, {"forks": 4}, "below num_generations"),
        ([task], {}, {"advantage": "ppo"}, "tree_grpo"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            TreeGRPOTrainer(model, client, tasks, config(**changes), **options)


def test_the_tutorial(client, tmp_path):
    page = (CHECKOUT / "docs/training.md").read_text()
    subprocess.run([sys.executable, CHECKOUT / "examples/train/tasks.py", tmp_path / "training/tasks"], check=True)
    env = os.environ | {"TREESEARCH_URL": client.url, "TREESEARCH_API_KEY": client.api_key}
    typed = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    ran = subprocess.run([sys.executable, "-i"], input=typed, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert not re.search(r"Traceback|SyntaxError", ran.stderr), ran.stderr
    assert "tokens were sampled" in ran.stdout and len(client.trees(run="tutorial")) == 2
