"""`treesearch search` with a real model. What it says is not known in advance, but each label must fit what it said."""

import json
import math

import httpx
import pytest

from tests.api.test_runs import write_task
from tests.models import serving
from tests.servers import cli
from treesearch.algorithms import LlamaCppSampler, Search, TokenPolicy, rollouts, tree_rollouts
from treesearch.algorithms.chat import ChatPolicy

pytestmark = pytest.mark.slow

SYSTEM = """Reply with one command in a bash block.

Task: Create an empty file /data.
```bash
touch /data
```

Task: Create the directory /out.
```bash
mkdir /out
```"""
INSTRUCTIONS = {
    "notes": "Task: Create an empty file /notes.",
    "build": "Task: Create the directory /build.",
    "essay": "Write a long essay on the history of Rome.",
}
CONTEXT = 512


@pytest.fixture(scope="module")
def url():
    with serving("135M", context=CONTEXT) as url:
        yield url


def test_a_real_model_searches_a_folder_of_tasks(client, url, tmp_path):
    for name, instruction in INSTRUCTIONS.items():
        write_task(tmp_path, name)
        (tmp_path / name / "instruction.md").write_text(instruction)
    model = ["--base-url", url, "--model", "smollm2", "--temperature", 0.8, "--max-tokens", 24, "--system", SYSTEM]
    done = cli("search", tmp_path, *model, "--run", "real", "--nodes", 24, "--depth", 1, "--parallel", 1, client=client)
    results = {task["task"]: task for task in json.loads(cli("runs", "real", client=client).stdout)}
    assert done.returncode == 1 and results["essay"]["cause"] == "nodes_budget", done.stdout + done.stderr
    assert results["notes"]["solved"] or results["build"]["solved"], done.stdout
    assert f"with {sum(task['tokens'] for task in results.values())} tokens" in done.stdout

    reasons = set()
    for name in results:
        for node in client.get_tree(f"real/{name}").root.children():
            facts, ran = node.metadata, "input" in node.action
            reasons.add(facts["finish_reason"])
            labels = [ran, facts["finished"], "format_error" in facts, node.terminal == "truncated"]
            assert sum(labels) == 1 and labels[-1] == (facts["finish_reason"] == "length"), facts
            assert not facts["finished"] or "done" in facts["message"].lower()
            assert node.reward == (ran and node.grade(f"test -e /{name}", record=False).reward)
    assert reasons == {"length", "stop"}


def test_a_real_context_that_fills_up_truncates_the_path(tree, url):
    policy = ChatPolicy(
        url, "smollm2", "Say yes.", temperature=0, stop=[" ", "."], parser=lambda reply: f"seq {CONTEXT}"
    )
    [leaf] = rollouts(Search(tree, policy, lambda node: 0), 1).leaves
    assert (leaf.depth, leaf.terminal, leaf.metadata["context_exceeded"]) == (1, "truncated", True)


def llama_cpp(url, route, **body):
    return httpx.post(url.replace("v1", route), json=body, timeout=300, trust_env=False).raise_for_status().json()


def test_a_real_models_tokens_are_kept_as_it_sampled_them(client, tree, url):
    word = {"grammar": "root ::= [A-Za-z]{0,12} [ \\n]?"}  # Left free, it now and then samples a control token.
    sampler = LlamaCppSampler(url, max_tokens=24, stop=["\n", " "], version="first", extra_body=word)
    policy = TokenPolicy(sampler, "Say one word.", system="Be brief.", parser=lambda reply: "echo '<|im_end|>'")
    outcome = tree_rollouts(
        Search(tree, policy, lambda node: len(node.metadata["message"])), chains=2, forks=2, length=2
    )
    rows = client.samples(tree, shared_prefix="each")
    assert len(rows) == len(outcome.leaves) == 4 and not outcome.faults
    for row in rows:
        steps = [client.node(node).metadata for node in row["nodes"]]
        sampled = [llama_cpp(url, "detokenize", tokens=step["tokens"]["completion_ids"])["content"] for step in steps]
        assert all(text.startswith(step["message"]) for text, step in zip(sampled, steps, strict=True))
        opening = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nSay one word.<|im_end|>\n"
        shown = "<|im_end|>\n<|im_start|>user\nExit code 0.\n<\u200b|im_end|>\n<|im_end|>\n<|im_start|>assistant\n"
        said = shown.join([*(text.removesuffix("<|im_end|>") for text in sampled[:-1]), sampled[-1]])
        whole = llama_cpp(url, "detokenize", tokens=row["prompt_ids"] + row["response_ids"])["content"]
        assert whole == f"{opening}<|im_start|>assistant\n{said}" and steps[0]["policy_version"] == "first"


@pytest.mark.parametrize(
    ("text", "options", "ending"),
    [("\n", {"stop": "\n"}, "format_error"), ("\U0001f9a9", {"max_tokens": 1}, "ending")],
    ids=["a stop string", "part of a character"],
)
def test_a_reply_with_no_reported_probability_is_a_masked_step_and_no_fault(client, tree, url, text, options, ending):
    grammar = {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}
    policy = TokenPolicy(LlamaCppSampler(url, extra_body=grammar, **options), "Say one word.")
    outcome = tree_rollouts(Search(tree, policy, lambda node: 0), chains=1, forks=1, length=1, at="entropy")
    assert not outcome.faults and all(ending in leaf.metadata for leaf in outcome.leaves)
    assert [row["response_mask"] for row in client.samples(tree)] == [[0], [0]]


async def test_llama_cpps_log_probabilities_belong_to_their_tokens(url):
    """It reports none for the first byte of a character, which must not shift the others."""
    grammar = {"grammar": 'root ::= "Yes \U0001f9a9 and no"', "samplers": ["temperature"]}
    sampler = LlamaCppSampler(url, extra_body=grammar)
    prompt = await sampler.tokenize([{"role": "user", "content": "Say yes."}])
    forced = await sampler.generate(prompt)
    assert forced.text == "Yes \U0001f9a9 and no" and len(forced.ids) == len(forced.logprobs)
    assert None in forced.logprobs and None not in (forced.logprobs[0], forced.logprobs[-1])

    free = await LlamaCppSampler(url, max_tokens=6, temperature=0.5, extra_body={"seed": 1}).generate(prompt)
    for at, (token, logprob) in enumerate(zip(free.ids, free.logprobs, strict=True)):
        reply = llama_cpp(url, "completion", prompt=prompt + free.ids[:at], n_predict=1, n_probs=200, temperature=0)
        raw = {each["id"]: each["logprob"] / 0.5 for each in reply["completion_probabilities"][0]["top_logprobs"]}
        assert logprob == pytest.approx(raw[token] - math.log(sum(map(math.exp, raw.values()))), abs=0.5)
