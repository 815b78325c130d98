"""mini-swe-agent's environment class `treesearch.adapters.minisweagent.TreesearchEnvironment`."""

import hashlib
import inspect
from functools import cached_property
from typing import Any

from minisweagent.exceptions import Submitted
from minisweagent.utils.serialize import recursive_merge
from pydantic import BaseModel, Field

from treesearch.sdk.client import Client
from treesearch.sdk.handle import given

_FINISH = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class Config(BaseModel):
    url: str | None = None
    api_key: str | None = Field(None, exclude=True, repr=False)
    tree: str | None = Field(None, description="Opened or made by this name.")
    template: str | None = None
    runtime: str | None = None
    node: str | None = Field(None, description="Where to start, in place of a tree's root.")
    image: str | None = Field(None, description="Made a cached template on first use, unless `template` is given.")
    vcpus: int | None = Field(None, description="For `image`, as are the next two.")
    memory_mib: int = 2048
    disk_mib: int | None = None
    bashrc: bool | None = Field(None, description="Whether commands see ~/.bashrc. They do with `image`, unless told.")
    cwd: str = ""
    env: dict[str, str] = Field(default_factory=dict)
    timeout: float = 30
    interpreter: list[str] = Field(default_factory=lambda: ["bash", "-c"])


class TreesearchEnvironment:
    """Each command makes a node. Set `node` to go back, or start another agent from any node's id."""

    def __init__(self, **settings: Any) -> None:
        self.config = config = Config(**settings)
        self._client = client = Client(config.url, config.api_key)
        if not (config.image or config.template or config.node or config.tree):
            config.image = _image_of_instance()
        if config.node:
            self.node = client.node(config.node)
        else:
            self.node = client.tree(config.tree, self._template(), runtime=config.runtime).root

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        config, timeout = self.config, timeout or self.config.timeout
        command = [*config.interpreter, f"exec 2>&1; {action.get('command', '')}"]
        bashrc = bool(config.image) if config.bashrc is None else config.bashrc
        [self.node] = self.node.expand(
            [command], **given(cwd=cwd or config.cwd or None, env=config.env, timeout=timeout, bashrc=bashrc or None)
        )
        seen = self.node.observation
        assert seen
        output = seen.stdout + seen.stderr
        first, _, submission = output.lstrip().partition("\n")
        if first.strip() == _FINISH and seen.exit_code == 0:
            extra = {"exit_status": "Submitted", "submission": submission, "node": self.node.id}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {
            "output": output,
            "returncode": -1 if seen.timed_out else seen.exit_code,
            "exception_info": f"The command timed out after {timeout:g} seconds" if seen.timed_out else "",
            "extra": {"node": self.node.id},
        }

    def get_template_vars(self, **extra: Any) -> dict[str, Any]:
        return recursive_merge(self.config.model_dump(), self._uname, extra)

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        config = {"environment": self.config.model_dump(mode="json"), "environment_type": kind}
        return {"info": {"config": config, "treesearch": {"tree": self.node.tree, "node": self.node.id}}}

    def cleanup(self) -> None:
        self._client.close()

    def _template(self) -> str | None:
        config = self.config
        if config.template or not config.image:
            return config.template
        # What `docker run -w CWD IMAGE sleep` gives.
        options = given(vcpus=config.vcpus, memory_mib=config.memory_mib, disk_mib=config.disk_mib)
        options |= given(workdir=config.cwd or None, command=["sleep", "infinity"])
        name = f"image-{hashlib.sha256(repr((config.image, options)).encode()).hexdigest()[:16]}"
        return self._client.pull(config.image, name, cached=True, **options).name

    @cached_property
    def _uname(self) -> dict[str, str]:
        """The guest's, which the stock prompts show to the model."""
        with self.node.branch()[0] as sandbox:
            lines = sandbox.run("for part in s r v m; do uname -$part; done").stdout.splitlines()
        return dict(zip(("system", "release", "version", "machine"), lines, strict=False))


def _image_of_instance() -> str | None:
    """The SWE-bench runner names the image only to its own classes, so we look for the instance in its frame."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "get_sb_environment" and "instance" in frame.f_locals:
            return str(frame.f_globals["get_swebench_docker_image_name"](frame.f_locals["instance"]))
    return None
