"""These tests need torch, so `make test-trainers` runs them in the trainers' own environments."""

import os

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1", "WANDB_MODE": "disabled"}
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "OMP_WAIT_POLICY": "passive"}

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.trainers.small import MODEL
from treesearch import Task


@pytest.fixture
def model():
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def task(tmp_path):
    """Its reward is a checksum of what the model has said, so that episodes differ whatever that is."""
    (folder := tmp_path / "tasks/say/tests").mkdir(parents=True)
    (folder / "test.sh").write_text("#!/bin/bash\nset -- $(cksum /said)\necho 0.$1 > /logs/verifier/reward.txt\n")
    (folder.parent / "instruction.md").write_text("Name an animal.")
    (folder.parent / "task.toml").touch()
    return Task(folder.parent, template="base")
