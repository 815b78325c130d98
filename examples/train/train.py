"""Trains SmolLM2-135M on the tasks of tasks.py, and plots its success on those that it never trains on.

`make train` runs this. docs/training.md explains it, and has the results.
"""

import argparse
import json
import os
import time
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Threads that spin would take the cores from the guests.

import plot
import tasks
import torch
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
from trl import GRPOConfig

import treesearch
from treesearch.adapters.trl import TreeGRPOTrainer
from treesearch.algorithms import TokenPolicy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = [
    {"role": "system", "content": "Reply with one shell command."},
    {"role": "user", "content": "Do what the file todo says."},
    {"role": "assistant", "content": "cat todo"},
]


def policy(sampler, task):
    """A reply is a bare command, and only the start of its output is shown, since every token takes time."""
    return TokenPolicy(
        sampler,
        [*EXAMPLE, {"role": "user", "content": task.instruction}],
        parser=lambda reply: {"run": reply["content"].strip() or "true", "timeout": 10, "merge_stderr": True},
        renderer=lambda seen: seen.stdout.strip()[:40] or "ok",
    )


class Progress(TrainerCallback):
    """Prints and keeps the curves. It evaluates half way through the sampled tokens, and at their end it stops."""

    def __init__(self, budget):
        self.budget, self.tokens, self.began, self.curves = budget, 0, time.monotonic(), {"train": [], "held-out": []}

    def on_log(self, args, state, control, logs, **_):
        if "tree/tokens" in logs:
            before, self.tokens = self.tokens, self.tokens + round(logs["tree/tokens"])
            control.should_training_stop = self.tokens >= self.budget
            control.should_evaluate = control.should_training_stop or before < self.budget / 2 <= self.tokens
        for curve, metric in ("train", "reward"), ("held-out", "eval_reward"):
            if metric in logs:
                seconds, update, success = round(time.monotonic() - self.began), state.global_step, logs[metric]
                point = {"update": update, "tokens": self.tokens, "seconds": seconds, "success": success}
                self.curves[curve].append(point)
                print(f"{seconds:5} s  update {update:2}  {self.tokens:5} tokens  {curve} {success:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forks", type=int, default=4, help="Of each task's 8 episodes. 0 is plain GRPO on chains.")
    parser.add_argument("--tokens", type=int, default=2400, help="How many to sample for training.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runtime", choices=["gvisor", "vm"], default="gvisor")
    parser.add_argument("--out", type=Path, default=Path("training"), help="The plot has every result in this folder.")
    options = parser.parse_args()
    method = "trees" if options.forks else "chains"
    folder, progress = options.out / f"{method}-{options.seed}", Progress(options.tokens)

    tasks.write(folder / "tasks")
    training, held_out = (
        [treesearch.Task(path, clean=["/work"], runtime=options.runtime) for path in treesearch.Task.find(part)]
        for part in (folder / "tasks/train", folder / "tasks/held-out")
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for part in model.model.embed_tokens, model.model.layers[:10]:  # An update is cheaper without them.
        part.requires_grad_(False)
    config = GRPOConfig(
        output_dir=str(folder),
        seed=options.seed,
        num_generations=8,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=4,  # So an update has four tasks.
        num_generations_eval=4,
        per_device_eval_batch_size=32,
        eval_on_start=True,
        max_completion_length=8,
        temperature=0.7,
        learning_rate=3e-5,
        lr_scheduler_type="constant",
        max_steps=options.tokens,  # The tokens run out long before.
        bf16=False,
        activation_checkpointing=False,
        dataloader_pin_memory=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    with treesearch.local(folder / "data") as client:
        print("Building the tasks' environment, and checking one task")
        if (check := training[0].check(client)).verdict != "ok":
            raise SystemExit(f"{check.task}: {check.reason}")
        print("Evaluating the model as it is")
        trainer = TreeGRPOTrainer(
            model,
            client,
            training,
            config,
            eval_tasks=held_out,
            run=f"{folder.name} {time.strftime('%F %T')}",
            forks=options.forks,
            length=2,
            advantage="tree_grpo" if options.forks else "grpo",
            policy=policy,
            stop="\n",
            callbacks=[progress],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    trainer.save_model(folder / "model")
    (folder / "curves.json").write_text(json.dumps({"method": method, "seed": options.seed} | progress.curves))
    print(f"The plot is {plot.draw(options.out)}. To browse the trees: treesearch serve --data-dir {folder / 'data'}")


if __name__ == "__main__":
    main()
