"""mini-swe-agent's SWE-bench runner, with an image for each instance."""

import pytest

from tests.treesearch.builds import registries
from tests.treesearch.builds.registries import Image, member, tar


@pytest.mark.slow
def test_the_runner_gets_each_instances_image(client, registry, busybox, monkeypatch, tmp_path):
    settings = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_GLOBAL_CONFIG_DIR": tmp_path, "MSWEA_SILENT_STARTUP": 1}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    from minisweagent.config import builtin_config_dir, get_config_from_spec
    from minisweagent.run.benchmarks.swebench import get_sb_environment

    config = get_config_from_spec(builtin_config_dir / "benchmarks" / "swebench.yaml")
    config["environment"] |= {
        "environment_class": "treesearch.adapters.minisweagent.TreesearchEnvironment",
        "url": client.url,
        "api_key": client.api_key,
    }
    bash = tar(member("bin/bash", registries.debian_file("bash-static", "bin/bash-static").read_bytes()))

    def instance(name):
        bashrc = f'[ -z "$PS1" ] && return\nexport PATH=/envs/{name}:$PATH\n'
        own = tar(
            member("root/.bashrc", bashrc.encode()),
            member(f"envs/{name}/python", f"#!/bin/sh\necho {name} $PWD".encode()),
        )
        return {"instance_id": name, "image_name": registry.push(f"swe/{name}", Image(busybox, bash, own))}

    def seen(instance):
        environment = get_sb_environment(config, instance)
        try:
            return environment.execute({"command": "python"})["output"]
        finally:
            environment.cleanup()

    one, two = instance("one"), instance("two")
    assert [seen(one), seen(two)] == ["one /testbed\n", "two /testbed\n"]
    made = [each for each in client.templates() if each.source in (one["image_name"], two["image_name"])]
    assert [each.cached for each in made] == [True, True]
    assert seen(one) == "one /testbed\n" and all(each in client.templates() for each in made)
    config["environment"]["image"] = two["image_name"]
    assert seen(one) == "two /testbed\n"
