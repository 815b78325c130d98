"""A scripted sampler whose tokens can be read: one for each character, and two that only a template or a model uses."""

import re

from treesearch.algorithms import ContextExceeded, Generation

START, END = 1, 2
_CONTROL = {"<|start|>": START, "<|end|>": END}
MERGED = 3
"""The text `ec` as one token. The model samples it, and the tokenizer never gives it."""


def encode(text):
    return [_CONTROL.get(piece) or ord(piece) for piece in re.findall(r"<\|start\|>|<\|end\|>|.", text, re.S)]


def decode(ids):
    return "".join({START: "<|start|>", END: "<|end|>", MERGED: "ec"}.get(id) or chr(id) for id in ids)


def template(messages):
    turns = (f"<|start|>{message['role']}\n{message['content']}<|end|>\n" for message in messages)
    return "".join(turns) + "<|start|>assistant\n"


class Letters:
    """`reply(prompt)` gives the text, which the model ends itself unless it ends in a newline or a tilde, for a cut."""

    def __init__(self, reply, context=100_000):
        self.reply, self.context, self.prompts, self.tokenized = reply, context, [], []

    async def tokenize(self, messages):
        self.tokenized.append(template(messages))
        return encode(template(messages))

    async def generate(self, prompt_ids):
        if len(prompt_ids) > self.context:
            raise ContextExceeded("too long")
        self.prompts.append(prompt_ids)
        text = self.reply(decode(prompt_ids))
        ids = encode(text.replace("ec", chr(MERGED))) + [END] * (text[-1] not in "\n~")
        return Generation(ids, [-id / 1000 for id in ids], text, "length" if text[-1] == "~" else "stop", 7)
