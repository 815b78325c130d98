"""What can be checked of deploy/ with no container engine, no cluster and no running Ray."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from treesearch.builds.dockerfile import parse
from treesearch.local_files import DockerIgnore
from treesearch.locations import DEFAULT_PORT
from treesearch.settings import Settings

CHECKOUT = Path(__file__).parents[1]
DEPLOY = CHECKOUT / "deploy"
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
EVERYTHING = "\n".join(path.read_text() for path in DEPLOY.rglob("*") if path.is_file())
UNITS = sorted(DEPLOY.glob("systemd/*.service"))
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
MANIFESTS = {each["kind"]: each for path in DEPLOY.glob("kuberay/*") for each in yaml.safe_load_all(path.read_text())}

PARSE_ONLY = """
import json, sys
from ray.scripts.scripts import start
print(json.dumps([start.make_context("start", words).params["resources"] for words in json.load(sys.stdin)]))
"""


def test_ray_accepts_each_start_and_only_hosts_have_the_resource():
    cluster, api_server = MANIFESTS["RayCluster"]["spec"], MANIFESTS["StatefulSet"]["spec"]["template"]["spec"]
    lines = {unit.stem: unit.read_text() for unit in UNITS} | {"pod": api_server["containers"][0]["command"][-1]}
    for name, service in SERVICES.items():
        lines[name] = command if isinstance(command := service["command"], str) else command[-1]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        options = " ".join(f"--{name}={value}" for name, value in group["rayStartParams"].items())
        lines[group.get("groupName", "head group")] = f"ray start {options}"
    starts = {name: found[1] for name, line in lines.items() if (found := re.search(r"ray start ([^&\n]*)", line))}
    words = json.dumps([shlex.split(options) for options in starts.values()])
    parsed = subprocess.check_output([sys.executable, "-c", PARSE_ONLY], input=words, text=True)
    resources = dict(zip(starts, map(json.loads, json.loads(parsed)), strict=True))
    hosts = {name: {"treesearch": 1} for name in ("treesearch-host", "host-1", "host-2", "hosts")}
    assert {name: given for name, given in resources.items() if given} == hosts


def environment(container, secrets):
    """What Kubernetes gives it. `secrets` has the contents of each by name."""
    found = {}
    for source in container.get("envFrom", []):
        found |= secrets[source["secretRef"]["name"]]
    for entry in container.get("env", []):
        reference = entry.get("valueFrom", {}).get("secretKeyRef")
        found[entry["name"]] = secrets[reference["name"]][reference["key"]] if reference else entry["value"]
    return found


def containers():
    """By name, with those that KubeRay's operator adds, and the part of the manifest that it copies into each."""
    cluster = MANIFESTS["RayCluster"]["spec"]
    pods = cluster["headGroupSpec"], *cluster["workerGroupSpecs"], MANIFESTS["StatefulSet"]["spec"]
    found = {each["name"]: each for pod in pods for each in pod["template"]["spec"]["containers"]}
    found["wait-gcs-ready"] = {"env": found["host"].get("env", [])}
    if cluster.get("enableInTreeAutoscaling"):
        found["autoscaler"] = cluster.get("autoscalerOptions", {})
    return found


def readme_secrets(token):
    """Those that the README has the user make."""
    values = {"RAY_AUTH_TOKEN": token, "key": "e2b_0"}
    made = re.findall(
        r"secret generic (\S+) --from-(?:literal |env-file .*# )(\w+)", (DEPLOY / "README.md").read_text()
    )
    return {name: {key: values.get(key, "any")} for name, key in made}


def test_every_process_of_rays_has_the_token_and_each_that_stores_has_credentials():
    pods = {name: environment(container, readme_secrets("token")) for name, container in containers().items()}
    compose = {name: service["environment"] for name, service in SERVICES.items() if name != "s3"}
    assert [name for name, env in (pods | compose).items() if "RAY_AUTH_TOKEN" not in env] == []
    storing = pods["host"], pods["front-door"], *(compose[name] for name in ("host-1", "host-2", "front-door"))
    assert all("AWS_ACCESS_KEY_ID" in env for env in storing)
    file = re.compile(r"^EnvironmentFile=-?/etc/treesearch/environment$", re.MULTILINE)
    assert [unit.name for unit in UNITS if not file.search(unit.read_text())] == []


def test_whatever_ends_with_rays_head_is_started_again():
    assert all(re.search(r"^Restart=(always|on-failure)$", unit.read_text(), re.MULTILINE) for unit in UNITS)
    assert {service["restart"] for name, service in SERVICES.items() if name != "bucket"} == {"unless-stopped"}


def test_every_variable_is_a_setting():
    named = {name.lower() for name in re.findall(r"TREESEARCH_(\w+)", EVERYTHING)}
    assert named - Settings.model_fields.keys() <= {"cache_dir"}


def test_versions_follow_the_project():
    assert set(re.findall(r"(?:treesearch:|newTag: )(\d+\.[\d.]+)", EVERYTHING)) == {PROJECT["project"]["version"]}
    assert re.search(r"uv==\S+", EVERYTHING)[0] in (CHECKOUT / "scripts/python-packages").read_text()


def test_only_the_api_is_published():
    published = {name: service["ports"] for name, service in SERVICES.items() if "ports" in service}
    assert published == {"front-door": [f"127.0.0.1:{DEFAULT_PORT}:{DEFAULT_PORT}"]}
    from_anywhere = [rule for rule in MANIFESTS["NetworkPolicy"]["spec"]["ingress"] if "from" not in rule]
    assert from_anywhere == [{"ports": [{"port": DEFAULT_PORT}]}]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_units(tmp_path):
    for unit in UNITS:
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/treesearch", sys.prefix))
    verified = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    ours = [line for line in verified.stderr.splitlines() if "treesearch" in line]
    assert [line for line in ours if "DelegateSubgroup" not in line] == []  # Which is new in systemd 254.
    assert verified.returncode == 0


def test_the_image_has_all_that_it_copies():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    assert [stage.name for stage in parse(dockerfile, {}, "amd64")] == ["packages", None]
    ignored = DockerIgnore((DEPLOY / "Dockerfile.dockerignore").read_text())
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = [*re.findall(r"^COPY (\w\S+)", dockerfile, re.MULTILINE), "pyproject.toml", "uv.lock", "README.md"]
    needed += [f"{package}/__init__.py" for package in packages]
    assert [name for name in needed if name in ignored or not (CHECKOUT / name).exists()] == []
    assert ".venv/bin/python" in ignored


def test_the_images_python_imports_what_exists():
    imports = re.findall(r"from [\w.]+ import [\w, ]+", (DEPLOY / "Dockerfile").read_text())
    assert imports
    exec("\n".join(imports), {})


def test_the_guest_is_unpacked_with_its_holes_and_times(tmp_path):
    (disk := tmp_path / "guest" / "disk").parent.mkdir()
    disk.write_bytes(b"ext4")
    os.truncate(disk, 1 << 30)
    os.utime(disk, ns=(0, 1_234_567_891))
    env = os.environ | {"TREESEARCH_CACHE_DIR": str(tmp_path)}
    pack = re.search(r"tar --create.*", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""))[0]
    subprocess.run(["sh", "-c", pack], env=env, check=True)
    assert not disk.parent.exists()
    for _ in ("first start", "restart"):
        assert subprocess.check_output([DEPLOY / "with-guest", "head", "-c4", disk], env=env) == b"ext4"
    status = disk.stat()
    assert (status.st_size, status.st_mtime_ns) == (1 << 30, 1_234_567_891) and status.st_blocks < 1000
