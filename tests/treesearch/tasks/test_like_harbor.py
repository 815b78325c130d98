"""The core cannot import Harbor, so this holds its reading of a task to Harbor's own."""

import json
import math
import subprocess

import pytest

from tests.treesearch.builds.test_harbor import harbor  # noqa: F401
from tests.treesearch.tasks.test_reading import DOCKERFILE, built
from treesearch import InvalidRequest, Task

READ = """
import json, sys
from harbor.environments import definition
from harbor.models.task.task import Task
from harbor.utils.env import resolve_env_vars

def read(folder):
    try:
        task = Task(folder)
    except ValueError:
        return None
    config, paths = task.config, task.paths
    table, image = config.environment, config.environment.docker_image
    policy, check = config.agent.explicit_phase_policy() or table.resolve_baseline(), table.healthcheck
    tests = task.file_filter.select(paths.tests_dir).relative_paths
    pulls = definition.should_use_prebuilt_docker_image(paths.environment_dir, docker_image=image, force_build=False)
    return {
        "instruction": task.instruction.strip(),
        "pulls": pulls,
        "uploads": definition.should_upload_environment_dir(paths.environment_dir, docker_image=image),
        "sizes": [table.cpus, table.memory_mb, table.storage_mb],
        "network": policy.allowed_hosts or policy.network_mode.value == "public",
        "env": [resolve_env_vars(each.env) for each in (table, config.verifier)],
        "workdir": table.workdir,
        "users": [user if user is None else str(user) for user in (config.agent.user, config.verifier.user)],
        "timeout": config.verifier.timeout_sec,
        "healthcheck": check and check.model_dump(exclude={"start_interval_sec"}),
        "tests": sorted(f"/tests/{path}" for path in tests if (paths.tests_dir / path).is_file()),
    }

print(json.dumps([read(folder) for folder in sys.argv[1:]]))
"""
IMAGE = 'environment.docker_image = "a:1"'
CASES = [
    ("", DOCKERFILE),
    (IMAGE, DOCKERFILE),
    (IMAGE, {"environment/loose": ""}),
    (IMAGE, {"instruction.md": "<!-- Canary -->\n  # the canary\n\n\nDo it.\n# canary\n"}),
    (IMAGE, {"instruction.md": "\n# canary\nDo it."}),
    (IMAGE, {"tests/.harborignore": "*.log\nd/\n!b.log", "tests/a.log": "", "tests/b.log": "", "tests/d/e": ""}),
    ('[environment]\ncpus = 0.5\nmemory = "1.5g"\nstorage = "20971520K"\nworkdir = "/w"', DOCKERFILE),
    ("[environment]\ncpus = 3\nmemory_mb = 4096\nstorage_mb = 10240\nallow_internet = false", DOCKERFILE),
    ('[environment]\nallow_internet = false\nnetwork_mode = "public"', DOCKERFILE),
    ('environment.network_mode = "no-network"\nagent.network_mode = "public"', DOCKERFILE),
    ('[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["*.Example.com.", "192.0.2.0/24"]', DOCKERFILE),
    ('environment.env = {A = "${UNSET:-a}", B = "x${HOME}"}\nverifier.env.C = "${UNSET:-}"', DOCKERFILE),
    ('agent.user = 1000\n[verifier]\nuser = "judge"\ntimeout_sec = 12.5', DOCKERFILE),
    ('environment.healthcheck.command = "true"', DOCKERFILE),
    ('[environment]\nmemory = "1G"\nmemory_mb = 512', DOCKERFILE),
    ('environment.allowed_hosts = ["example.com"]', DOCKERFILE),
    ('environment.os = "plan9"', DOCKERFILE),
]


def read(folder):
    try:
        task = Task(folder, network=True)
    except InvalidRequest:
        return None
    build, grader, check = built(task), task._verifier.options, task._config.environment.healthcheck
    return {
        "instruction": task.instruction,
        "pulls": build["dockerfile"].startswith("FROM a:1"),
        "uploads": "COPY" in build["dockerfile"],
        "sizes": [build.get("vcpus"), build["memory_mib"], build.get("disk_mib")],
        "network": task.network["allow"] if isinstance(task.network, dict) else task.network,
        "env": [build["env"], grader["env"] or {}],
        "workdir": build.get("workdir"),
        "users": [build.get("user"), grader["user"]],
        "timeout": grader["timeout"],
        "healthcheck": check and check.model_dump(),
        "tests": sorted(task._verifier.files),
    }


@pytest.mark.slow
def test_a_task_is_read_as_harbor_reads_it(harbor, write, tmp_path):  # noqa: F811
    folders = [write(files, str(number), toml) for number, (toml, files) in enumerate(CASES)]
    environment = {"HOME": tmp_path, "HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    said = subprocess.check_output([harbor.with_name("python"), "-c", READ, *folders], env=environment)
    for case, folder, theirs in zip(CASES, folders, json.loads(said), strict=True):
        if theirs:  # A VM has whole CPUs, and needs a size for its memory.
            cpus, memory, storage = theirs["sizes"]
            theirs["sizes"] = [cpus and math.ceil(cpus), memory or 2048, storage]
        assert read(folder) == theirs, case
