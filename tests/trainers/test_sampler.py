"""A real model in this process."""

import asyncio

import pytest

from tests.trainers.small import logprobs
from treesearch.adapters.transformers import TransformersSampler
from treesearch.algorithms import ContextExceeded, Search, TokenPolicy, rollouts


async def test_prompts_of_different_lengths_share_a_batch_and_keep_their_own_log_probabilities(model, tokenizer):
    sampler, batches = TransformersSampler(model, tokenizer, temperature=0.7, max_tokens=6, version=3), set()
    hook = model.register_forward_pre_hook(lambda _, __, given: batches.add(len(given["input_ids"])), with_kwargs=True)
    texts = "Hi.", "Tell me a long story about a ship.", "Say only yes."
    prompts = [await sampler.tokenize([{"role": "user", "content": text}]) for text in texts]
    replies = await asyncio.gather(*map(sampler.generate, prompts))
    hook.remove()
    assert batches == {3} and replies[1].finish_reason == "length"
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.logprobs == pytest.approx(logprobs(model, prompt, reply.ids, 0.7), abs=1e-3)
        assert (reply.text, reply.version) == (tokenizer.decode(reply.ids, skip_special_tokens=True), 3)


async def test_a_cancelled_request_stops_and_a_full_context_is_told(model, tokenizer):
    loop, began, passes = asyncio.get_running_loop(), asyncio.Event(), []
    model.register_forward_hook(lambda *_: passes.append(loop.call_soon_threadsafe(began.set)))
    sampler = TransformersSampler(model, tokenizer, temperature=0, max_tokens=500, stop=["5", "Par"])
    endless = asyncio.create_task(sampler.generate(tokenizer.encode("a b a b a b a b a b a b a b")))
    await began.wait()
    endless.cancel()
    reply = await sampler.generate(tokenizer.encode("1, 2, 3,"))
    assert (reply.text, reply.finish_reason) == (" 4, 5", "stop") and len(passes) < 50
    reply = await sampler.generate(tokenizer.encode("The Eiffel Tower is in the city of"))
    assert (reply.text, tokenizer.decode(reply.ids)) == (" Par", " Paris")
    with pytest.raises(ContextExceeded, match="8192"):
        await sampler.generate([1] * 8192)


def test_a_path_is_what_the_models_own_template_would_make_of_it(client, tree, model, tokenizer):
    sampler = TransformersSampler(model, tokenizer, temperature=0, max_tokens=40)
    policy = TokenPolicy(sampler, "Say hello.", system="Be brief.", parser=lambda reply: "echo Again.")
    [leaf] = rollouts(Search(tree, policy, lambda node: 0), 1, length=2).leaves
    [row] = client.samples(tree)
    rendered = tokenizer.apply_chat_template(policy.messages(leaf)[:-2], add_generation_prompt=True, tokenize=False)
    second_prompt = (row["prompt_ids"] + row["response_ids"])[: -len(leaf.metadata["tokens"]["completion_ids"])]
    assert leaf.depth == 2 and tokenizer.decode(second_prompt) == rendered
