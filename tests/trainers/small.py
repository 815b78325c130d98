"""A small real model, and a policy that keeps its episodes short."""

import torch

from treesearch.algorithms import TokenPolicy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDS_A_WORD = [" ", "\n", ".", ","]


def policy(sampler, task):
    """Whatever the model says is added to /said."""

    def parser(reply):
        return ["sh", "-c", 'echo "$0" >> /said', reply["content"]]

    return TokenPolicy(sampler, task.instruction, system="Be brief.", parser=parser, renderer=lambda seen: "Another.")


def logprobs(model, prompt, response, temperature=1):
    """By one plain forward pass."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(response)), response].tolist()
