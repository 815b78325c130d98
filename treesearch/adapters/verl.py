"""An agent loop for verl, in which a prompt's sessions share one tree and each gets a leaf of it."""

import asyncio
from collections.abc import Callable
from statistics import fmean
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput

from treesearch.adapters.task_rollouts import TaskRollouts
from treesearch.algorithms.groups import ForkPoint, require_rollout_options
from treesearch.algorithms.samplers import Generation, Sampler
from treesearch.algorithms.search import ContextExceeded, Policy
from treesearch.algorithms.token_policy import TokenPolicy
from treesearch.errors import InvalidRequest, Unreachable
from treesearch.samples.rows import Sample
from treesearch.sdk.client import AsyncClient
from treesearch.tasks import Task

_gathering: dict[object, list[asyncio.Future[AgentLoopOutput]]] = {}
"""By prompt: the sessions that wait for the first of them to begin."""


# Not under `@register`: importing this module would then replace the options in the user's configuration.
class TreeAgentLoop(AgentLoopBase):  # type: ignore[misc]
    """A data set's row names its task's folder as `extra_info.task`, and its prompt opens the conversation.

    `forks` of a prompt's `rollout.n` sessions are forks. `task_options` are for `Task`.
    `policy(sampler, task)` makes a policy of your own, and `max_tokens` limits each reply.
    """

    def __init__(
        self,
        *arguments: Any,
        url: str | None = None,
        api_key: str | None = None,
        run: str | None = None,
        forks: int | None = None,
        length: int = 8,
        at: ForkPoint = "random",
        score_steps: bool = False,
        max_tokens: int = 512,
        task_options: dict[str, Any] | None = None,
        policy: Callable[[Sampler, Task], Policy] | None = None,
        prune: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        sessions = self.rollout_config.n
        self._forks = sessions // 2 if forks is None else forks
        if self._forks >= sessions:
            raise InvalidRequest(f"forks must be below rollout.n, {sessions}, to leave a chain")
        if self.rollout_config.get("full_determinism"):
            raise InvalidRequest("turn off rollout.full_determinism: it would give every chain the same replies")
        require_rollout_options(sessions - self._forks, self._forks, length, at)
        self._server, self._policy, self._max_tokens = (url, api_key), policy, max_tokens
        self._task_options = dict(task_options or {})
        # verl gives one advantage to a whole sequence, so a shared step is trained in each that has it.
        run = run or str(self.config.trainer.experiment_name)
        self._rollouts = TaskRollouts(run, length, at, score_steps, prune, {"shared_prefix": "each"})

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        """One output, since verl would give every output of a list the reward of the last."""
        if not isinstance(folder := (row.get("extra_info") or {}).get("task"), str):
            raise InvalidRequest("each row of the data set needs `extra_info.task`, the folder of its task")
        prompt = folder, str(row.get("uid", row.get("index")))
        sessions = _gathering.setdefault(prompt, [])
        sessions.append(mine := asyncio.get_running_loop().create_future())
        if len(sessions) > 1:
            return await mine
        try:
            try:
                await asyncio.sleep(0)  # verl starts a prompt's sessions together, so they have all come after this.
            finally:
                del _gathering[prompt]
            outputs = await self._play(Task(folder, **self._task_options), len(sessions), sampling_params, row)
            for session, output in zip(sessions, outputs, strict=True):
                if not session.done():
                    session.set_result(output)
        except Exception as error:
            for session in sessions:
                if not session.done():
                    session.set_exception(error)
        finally:
            for session in sessions:
                session.cancel()
        return await mine

    async def _play(self, task: Task, sessions: int, sampling: dict[str, Any], row: Any) -> list[AgentLoopOutput]:
        sampler = _VerlSampler(self, sampling, self._max_tokens)
        policy = self._policy(sampler, task) if self._policy else TokenPolicy(sampler, list(row["raw_prompt"]))
        forks = self._forks * sessions // self.rollout_config.n  # A worker may have only some of the sessions.
        async with AsyncClient(*self._server) as client:
            metadata = {"step": row.get("global_steps")}
            outcome, rows = await self._rollouts.play(client, task, policy, sessions - forks, forks, metadata)
        if not (played := [row for row in rows if row]):
            raise outcome.faults[0] if outcome.faults else InvalidRequest(f"the policy took no step in {task.name}")
        # verl needs a reward even for a fault. The others' mean, with every token masked, moves no baseline.
        masked = played[0] | {"response_mask": [0] * len(played[0]["response_mask"]), "ending": "errored", "leaf": None}
        masked["reward"] = fmean(row["reward"] for row in played)
        return [_output(row or masked, sampler.versions) for row in rows]


class _VerlSampler:
    """verl's inference servers, within the lengths that its batches have room for."""

    def __init__(self, loop: TreeAgentLoop, sampling: dict[str, Any], max_tokens: int) -> None:
        self._loop, self._sampling, self._max_tokens = loop, sampling | {"logprobs": True}, max_tokens
        self._request = uuid4().hex  # One for the tree, so that one server has all its prefixes cached.
        self._most_tokens: int | None = None
        self.versions: set[int] = set()

    async def tokenize(self, messages: list[dict[str, Any]]) -> list[int]:
        options = {**self._loop.apply_chat_template_kwargs, "add_generation_prompt": True, "return_dict": False}
        return list(self._loop.tokenizer.apply_chat_template(messages, **options))

    async def generate(self, prompt_ids: list[int]) -> Generation:
        config, tokenizer = self._loop.rollout_config, self._loop.tokenizer
        if self._most_tokens is None:
            if len(prompt_ids) > config.prompt_length:
                raise ContextExceeded(f"the first prompt has {len(prompt_ids)} tokens; raise rollout.prompt_length")
            self._most_tokens = len(prompt_ids) + config.response_length
        if (room := min(self._max_tokens, self._most_tokens - len(prompt_ids))) < 1:
            raise ContextExceeded("the conversation fills rollout.response_length")
        output = await self._loop.server_manager.generate(
            request_id=self._request, prompt_ids=prompt_ids, sampling_params=self._sampling | {"max_tokens": room}
        )
        if output.stop_reason == "aborted" or not output.token_ids:
            raise Unreachable("verl's inference server aborted a reply")
        steps = (output.extra_fields.get(name) for name in ("global_steps", "min_global_steps", "max_global_steps"))
        self.versions.update(versions := {step for step in steps if step is not None})
        ids = list(output.token_ids)
        cut_off = len(ids) >= room and ids[-1] != tokenizer.eos_token_id  # verl calls both endings `completed`.
        text, reason = tokenizer.decode(ids, skip_special_tokens=True), "length" if cut_off else "stop"
        return Generation(ids, list(output.log_probs or ()), text, reason, min(versions, default=None))


def _output(row: Sample, versions: set[int]) -> AgentLoopOutput:
    extra = {"tree": row["tree"], "leaf": row["leaf"], "ending": row["ending"], "turn_scores": [], "tool_rewards": []}
    extra |= {"min_global_steps": min(versions, default=None), "max_global_steps": max(versions, default=None)}
    return AgentLoopOutput(
        prompt_ids=row["prompt_ids"],
        response_ids=row["response_ids"],
        response_mask=row["response_mask"],
        response_logprobs=row["logprobs"],
        reward_score=row["reward"],
        num_turns=2 * len(row["nodes"]),
        metrics=AgentLoopMetrics(),
        extra_fields=extra | {"reward_extra_info": {}},
    )
