"""Agents as their makers publish them, each in a folder with its own interpreter. They run only in guests."""

import json
import os
import subprocess
from pathlib import Path

from vmm.bootimage.cache import cache_dir, cached

MINI, PI = "mini-swe-agent==2.4.6", "@mariozechner/pi-coding-agent@0.73.1"

MINI_COMMAND = (
    "MSWEA_CONFIGURED=1 MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True "
    '/opt/agent/bin/python -m minisweagent -m openai/model --yolo --exit-immediately -t "$TREESEARCH_INSTRUCTION"'
)


def pi_command(api):
    """It reads its endpoint from a file."""
    address = "$ANTHROPIC_BASE_URL" if api == "anthropic-messages" else "$OPENAI_BASE_URL"
    provider = {"baseUrl": address, "api": api, "apiKey": "OPENAI_API_KEY", "models": [{"id": "model"}]}
    return (
        f"mkdir -p ~/.pi/agent; cat > ~/.pi/agent/models.json <<END\n{json.dumps({'providers': {'relay': provider}})}\n"
        "END\nPATH=$PATH:/opt/agent/bin exec pi --offline --no-session --model relay/model --print"
    )


def _with_interpreter(folder, package):
    subprocess.run(
        ["micromamba", "create", "-qyp", folder, "--override-channels", "-c", "conda-forge", package], check=True
    )


def mini_folder():
    def install(folder):
        _with_interpreter(folder, "python=3.13")
        uv = Path(__file__).parents[2] / ".tools" / "bin" / "uv"
        # Only its benchmark runners use `datasets`, which is half of all the bytes.
        command = [uv, "pip", "install", "-q", "--python", folder, "--compile-bytecode", "--excludes", "-", MINI]
        subprocess.run(command, input=b"datasets", cwd="/", check=True)

    return cached(cache_dir(), "test-mini", MINI, install, print)


def pi_folder():
    def install(folder):
        _with_interpreter(folder, "nodejs=22")
        command = ["npm", "install", "--global", "--ignore-scripts", "--no-audit", "--prefix", folder, PI]
        subprocess.run(command, env=os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}, check=True)

    return cached(cache_dir(), "test-pi", PI, install, print)
