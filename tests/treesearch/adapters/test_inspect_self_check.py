"""Inspect's own checks of a sandbox provider: all of them, as they are."""

import asyncio

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from treesearch.adapters.inspect import TreesearchConfig, TreesearchSandbox

# The checks expect a user whom file modes can stop, so not root. They also call `adduser`, which `base` lacks.
DOCKERFILE = r"""
FROM base
RUN printf '#!/bin/sh\nfor last; do :; done\nexec useradd -m "$last"\n' > /sbin/adduser && chmod +x /sbin/adduser
USER user
WORKDIR /home/user
"""
SLOW = ["exec_timeout", "exec_timeout_kills_process", "exec_timeout_kills_child_processes"]
SLOW += ["exec_input_large", "read_and_write_large_file_binary"]
SIDE_BY_SIDE = [globals().pop(f"test_{name}") for name in SLOW]


@pytest.fixture(scope="module")
async def sandbox_env(client, tmp_path_factory):
    (dockerfile := tmp_path_factory.mktemp("self-check") / "Dockerfile").write_text(DOCKERFILE)
    config = TreesearchConfig(dockerfile=str(dockerfile), memory_mib=512)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREESEARCH_URL", client.url)
        patch.setenv("TREESEARCH_API_KEY", client.api_key)
        environments = await TreesearchSandbox.sample_init("self-check", config, {})
    yield environments["default"]
    await TreesearchSandbox.sample_cleanup("self-check", config, environments, False)


async def test_the_checks_that_take_seconds_pass_side_by_side(sandbox_env):
    await asyncio.gather(*(check(sandbox_env) for check in SIDE_BY_SIDE))
