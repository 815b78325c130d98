"""TRL's GRPO trainer, with trees for its groups and an advantage for each token."""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch
from anyio.from_thread import start_blocking_portal
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from treesearch.adapters.task_rollouts import TaskRollouts, require_supported
from treesearch.adapters.transformers import TransformersSampler
from treesearch.algorithms.groups import ForkPoint, require_rollout_options
from treesearch.algorithms.samplers import Sampler
from treesearch.algorithms.search import Policy
from treesearch.algorithms.token_policy import TokenPolicy
from treesearch.errors import InvalidRequest
from treesearch.samples.advantages import Advantage
from treesearch.samples.rows import Sample, SampleOptions
from treesearch.sdk.client import AsyncClient, Client
from treesearch.tasks import Task

_UNSUPPORTED = {"use_vllm": False, "top_p": 1, "top_k": 0, "min_p": None, "repetition_penalty": 1}
"""The values that these options of TRL's must keep. The model itself is sampled, from its whole distribution."""


class TreeGRPOTrainer(GRPOTrainer):  # type: ignore[misc]
    """For each task of a batch it plays `num_generations` episodes in a new tree, and `forks` of them are forks.

    `policy(sampler, task)` makes a task's policy, which is otherwise a `TokenPolicy` for its instruction.
    Any other option is `GRPOTrainer`'s. In its `args`, `max_completion_length` limits each reply.
    """

    def __init__(
        self,
        model: Any,
        client: Client,
        tasks: Iterable[Task],
        args: GRPOConfig | None = None,
        *,
        eval_tasks: Iterable[Task] = (),
        run: str | None = None,
        forks: int | None = None,
        length: int = 8,
        at: ForkPoint = "random",
        score_steps: bool = False,
        advantage: str | Advantage = "tree_grpo",
        shared_prefix: Literal["once", "each"] = "once",
        gamma: float = 1,
        policy: Callable[[Sampler, Task], Policy] | None = None,
        stop: str | Sequence[str] = (),
        prune: bool = False,
        **options: Any,
    ) -> None:
        training, held_out = list(tasks), list(eval_tasks)
        self._client, self._tasks, self._stop = client, [*training, *held_out], stop
        if not training or not all(isinstance(task, Task) for task in self._tasks):
            raise InvalidRequest("the trainer needs one `Task` or more, such as `map(Task, Task.find(FOLDER))`")
        for task in self._tasks:
            require_supported(task)
        self._policy = policy or (lambda sampler, task: TokenPolicy(sampler, task.instruction))
        self.run = run or f"trl-{secrets.token_hex(4)}"
        sample_options = SampleOptions(advantage, shared_prefix, gamma)
        self._rollouts = TaskRollouts(self.run, length, at, score_steps, prune, asdict(sample_options))
        self._samples: list[Sample] = []
        if args:
            _require_usable(args)
        # A prompt only names its task. What the model is sent is up to the policy.
        rows = [{"prompt": task.instruction, "task": number} for number, task in enumerate(self._tasks)]
        datasets = {"train_dataset": Dataset.from_list(rows[: len(training)])}
        datasets |= {"eval_dataset": Dataset.from_list(rows[len(training) :])} if held_out else {}
        super().__init__(model, task_reward, args, rollout_func=lambda *_: self._as_rollout(), **datasets, **options)
        self._forks = self.num_generations // 2 if forks is None else forks
        if self._forks >= self.num_generations:
            raise InvalidRequest(f"forks must be below num_generations, {self.num_generations}, to leave a chain")
        require_rollout_options(self.num_generations - self._forks, self._forks, length, at)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        with start_blocking_portal() as portal:  # This thread may run an event loop already, as a notebook's does.
            self._samples = portal.call(self._sample, [self._tasks[row["task"]] for row in inputs])
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        advantages = torch.zeros(batch["completion_ids"].shape, device=batch["completion_ids"].device)
        for row, sample in zip(advantages, self._samples, strict=True):
            row[: len(sample["advantages"])] = torch.tensor(sample["advantages"])
        return batch | {"advantages": advantages}

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        # TRL trims a batch's padding from its own columns only.
        advantages = inputs["advantages"][:, : inputs["completion_ids"].size(1)]
        return super()._compute_loss(model, inputs | {"advantages": advantages})

    async def _sample(self, tasks: list[Task]) -> list[Sample]:
        """TRL repeats each task once for each of its episodes. An evaluation has no forks, so they are independent."""
        mode, step = "train" if self.model.training else "eval", self.state.global_step
        size, forks = (self.num_generations, self._forks) if mode == "train" else (self.num_generations_eval, 0)
        if len(tasks) % size:
            raise InvalidRequest(f"a tree is played in one process, so its batch must be a multiple of {size}")
        sampler = TransformersSampler(
            self.accelerator.unwrap_model(self.model),
            self._tokenizer,
            temperature=self.temperature,
            max_tokens=self.max_completion_length,
            stop=self._stop,
            batch_size=len(tasks),
            chat_template_kwargs=self.chat_template_kwargs,
            version=step,
        )
        async with AsyncClient(self._client.url, self._client.api_key) as client:
            play = partial(self._rollouts.play, chains=size - forks, forks=forks, metadata={"step": step, "mode": mode})
            played = await asyncio.gather(*(play(client, it, self._policy(sampler, it)) for it in tasks[::size]))
        faults = [fault for outcome, _ in played for fault in outcome.faults]
        if faults and not any(row for _, rows in played for row in rows):
            raise faults[0]
        self._metrics[mode]["tree/faults"].append(len(faults))
        for name in ("steps", "tokens", "saved_steps", "saved_tokens"):
            self._metrics[mode][f"tree/{name}"].append(sum(getattr(outcome, name) for outcome, _ in played))
        end = [self._tokenizer.eos_token_id]  # TRL needs a token in every row.
        masked = {"prompt_ids": end, "response_ids": end, "response_mask": [0], "logprobs": [0.0], "advantages": [0.0]}
        return [row or masked | {"reward": None} for _, rows in played for row in rows]

    def _as_rollout(self) -> Mapping[str, list[Any]]:
        names = {"prompt_ids": "prompt_ids", "completion_ids": "response_ids", "env_mask": "response_mask"}
        names |= {"logprobs": "logprobs", "leaf_reward": "reward"}
        return {theirs: [sample[ours] for sample in self._samples] for theirs, ours in names.items()}


def _require_usable(args: GRPOConfig) -> None:
    for name, value in _UNSUPPORTED.items():
        if getattr(args, name) not in (value, None):
            raise InvalidRequest(f"leave {name} at {value}: this trainer samples its own model's whole distribution")
    if args.mask_truncated_completions:
        raise InvalidRequest("leave out mask_truncated_completions: TRL would tell by the last token, and be wrong")
    if args.fsdp or args.deepspeed:
        raise InvalidRequest("each process samples with a whole copy of the model, so leave out fsdp and deepspeed")


def task_reward(leaf_reward: list[float | None], **_: Any) -> list[float | None]:
    """TRL only logs these, since the advantages are ours."""
    return leaf_reward
