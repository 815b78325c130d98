"""verl's own worker, configuration and advantages. A real model on the CPU stands in for its GPU servers."""

from pathlib import Path

import numpy as np
import pytest
import ray
import torch
import verl
from huggingface_hub import snapshot_download
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.protocol import DataProto
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage
from verl.workers.rollout.replica import TokenOutput

from tests.trainers.small import ENDS_A_WORD, MODEL, logprobs
from treesearch import InvalidRequest, NoReward, Task
from treesearch.adapters.transformers import TransformersSampler

SESSIONS = 4


class CpuServer:
    """It answers as verl's `LLMServerClient` does."""

    def __init__(self, model, tokenizer):
        self.model, self.tokenizer, self.samplers = model, tokenizer, {}

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        options = {name: sampling_params[name] for name in ("temperature", "max_tokens")}
        new = TransformersSampler(self.model, self.tokenizer, stop=ENDS_A_WORD, **options)
        reply = await self.samplers.setdefault(repr(options), new).generate(prompt_ids)
        extra = {"global_steps": 5, "min_global_steps": 5, "max_global_steps": 5}
        return TokenOutput(token_ids=reply.ids, log_probs=reply.logprobs, stop_reason="completed", extra_fields=extra)


@pytest.fixture
def worker(client, model, tokenizer, tmp_path):
    def worker(response_length=64, **options):
        loop = {"name": "treesearch", "_target_": "treesearch.adapters.verl.TreeAgentLoop", "run": tmp_path.name}
        loop |= {"url": client.url, "api_key": client.api_key, "task_options": {"template": "base"}}
        loop |= {"policy": {"_target_": "tests.trainers.small.policy", "_partial_": True}, "length": 2, "max_tokens": 8}
        OmegaConf.save([loop | options], tmp_path / "loops.yaml")
        rollout = {"name": "vllm", "n": SESSIONS, "prompt_length": 128, "response_length": response_length}
        rollout |= {"agent.agent_loop_config_path": tmp_path / "loops.yaml", "agent.default_agent_loop": "treesearch"}
        overrides = [f"actor_rollout_ref.rollout.{name}={value}" for name, value in rollout.items()]
        overrides += [f"actor_rollout_ref.model.path={snapshot_download(MODEL, allow_patterns=['*.json', '*.txt'])}"]
        with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
            return AgentLoopWorker(compose("ppo_trainer", overrides), CpuServer(model, tokenizer))

    yield worker
    assert not ray.is_initialized()  # It would look for a cloud's metadata service.


def batch_of(task, *uids, sessions=SESSIONS):
    rows = {"uid": np.array(uids, dtype=object), "raw_prompt": np.empty(len(uids), object)}
    rows["raw_prompt"][:] = [[{"role": "user", "content": "Name an animal."}] for _ in uids]
    rows["extra_info"] = np.array([{"task": task and str(task.folder)} for _ in uids])
    return DataProto(non_tensor_batch=rows).repeat(sessions, interleave=True)


async def test_sessions_share_a_tree_and_keep_their_own_rewards(client, worker, model, task, tmp_path):
    output = await worker(forks=2).generate_sequences(batch_of(task, "one", "two"))
    tensors, extra = output.batch, output.non_tensor_batch
    trees = client.trees(run=tmp_path.name)
    assert sorted(extra["tree"][::SESSIONS]) == sorted(tree.id for tree in trees) and len(set(extra["leaf"])) == 8
    rewards = tensors["rm_scores"].sum(-1).tolist()
    assert rewards == pytest.approx([client.node(leaf).reward for leaf in extra["leaf"]]) and len(set(rewards)) > 4
    assert sum(tree.spent.nodes for tree in trees) < sum(client.node(leaf).depth for leaf in extra["leaf"])
    assert set(extra["min_global_steps"]) == {5} == {client.node(it).metadata["policy_version"] for it in extra["leaf"]}

    rows = {row["leaf"]: row for row in client.samples(trees, shared_prefix="each")}
    theirs, _ = compute_grpo_outcome_advantage(tensors["rm_scores"], tensors["response_mask"], extra["uid"])
    for at, row in enumerate(map(rows.get, extra["leaf"])):
        used, mask = tensors["attention_mask"][at].bool(), tensors["response_mask"][at].bool()
        assert tensors["input_ids"][at][used].tolist() == row["prompt_ids"] + row["response_ids"]
        found = torch.tensor(logprobs(model, row["prompt_ids"], row["response_ids"]))[mask[: len(row["response_ids"])]]
        assert tensors["rollout_log_probs"][at][mask].tolist() == pytest.approx(found.tolist(), abs=1e-3)
        assert theirs[at, : len(row["advantages"])].tolist() == pytest.approx(row["advantages"], abs=1e-3)


async def test_an_episode_stops_where_verls_batch_has_no_more_room(worker, task):
    output = await worker(response_length=20, length=9, policy=None).generate_sequences(batch_of(task, "a", sessions=1))
    assert output.batch["responses"].shape == (1, 20) and output.non_tensor_batch["ending"][0] == "truncated"


async def test_a_fault_has_no_tokens_and_no_advantage(worker, task, monkeypatch):
    scorer, graded = Task.scorer, []

    async def flaky(task, node):
        graded.append(node)
        if len(graded) == 1:
            raise NoReward("the grader broke")
        return await scorer(task, node)

    monkeypatch.setattr(Task, "scorer", flaky)
    output = await worker(forks=0).generate_sequences(batch_of(task, "one"))
    *others, fault = output.batch["rm_scores"].sum(-1).tolist()
    assert fault == pytest.approx(sum(others) / 3) and output.non_tensor_batch["ending"][-1] == "errored"
    assert output.batch["response_mask"].any(-1).tolist() == [True, True, True, False]
    columns = output.batch["rm_scores"], output.batch["response_mask"], output.non_tensor_batch["uid"]
    advantages, _ = compute_grpo_outcome_advantage(*columns, norm_adv_by_std_in_grpo=False)
    assert advantages[:, 0].tolist() == pytest.approx([*(reward - fault for reward in others), 0], abs=1e-6)


async def test_every_session_hears_what_is_wrong(worker, task):
    with pytest.raises(InvalidRequest, match=r"extra_info\.task"):
        await worker().generate_sequences(batch_of(None, "one"))
    (task.folder / "instruction.md").unlink()
    with pytest.raises(InvalidRequest, match=r"no instruction\.md"):
        await worker().generate_sequences(batch_of(task, "one"))
