"""A real language model on loopback: SmolLM2, served by conda-forge's llama.cpp."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from vmm.bootimage.cache import cache_dir
from vmm.process import tethered

CONVERT = Path(__file__).parents[1] / "examples" / "smollm2" / "convert.py"
LLAMA_CPP = 9222


def _llama_server(folder):
    prefix = folder / f"llama.cpp-{LLAMA_CPP}"
    if not (prefix / "complete").exists():
        assert shutil.which("micromamba"), "the tests install llama.cpp with micromamba; put micromamba on PATH"
        shutil.rmtree(prefix, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--override-channels"]
        subprocess.run(tethered([*create, "--channel", "conda-forge", f"llama.cpp={LLAMA_CPP}=cpu*"]), check=True)
        (prefix / "complete").touch()
    return prefix / "bin" / "llama-server"


def _weights(folder, size):
    """Named for the converter, so that a change to it is tested."""
    path = folder / f"smollm2-{size}-{hashlib.sha256(CONVERT.read_bytes()).hexdigest()[:12]}.gguf"
    if not path.exists():
        command = [sys.executable, CONVERT, f"HuggingFaceTB/SmolLM2-{size}-Instruct", path]
        subprocess.run(tethered(command), env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}, check=True)
    return path


@contextmanager
def serving(size="135M", *, context=2048, api_key=None):
    """Yields the base URL of an OpenAI-compatible endpoint, which answers to any model name.

    The first use installs llama.cpp and converts the model, `135M` or `360M`, into treesearch's cache folder.
    """
    folder = cache_dir() / "models"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = [_llama_server(folder), "--model", _weights(folder, size)]
    command += ["--host", "127.0.0.1", "--port", "0", "--offline", "--device", "none", "--threads", "1"]
    command += ["--parallel", "1", "--ctx-size", str(context), "--n-predict", "256", "--cache-ram", "512"]
    command += ["--api-key", api_key] if api_key else []
    with subprocess.Popen(tethered(command), stderr=subprocess.PIPE, text=True, errors="replace") as server:
        log = []
        drain = threading.Thread(target=server.stderr.read)  # A full pipe would stop the server.
        try:
            for line in server.stderr:
                log.append(line)
                if url := re.search(r"server is listening on (http://\S+)", line):
                    break
            else:
                raise AssertionError(f"llama-server did not start:\n{''.join(log[-20:])}")
            drain.start()
            yield f"{url[1]}/v1"
        finally:
            server.kill()
            if drain.is_alive():
                drain.join()
