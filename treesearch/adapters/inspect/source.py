"""What a sample starts from, and the build that makes a template of an image or a Dockerfile."""

import hashlib
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treesearch import AsyncClient, TemplateRecord
from treesearch.adapters.inspect.config import TreesearchConfig
from treesearch.local_files import read_text
from treesearch.sdk.handle import given

log = logging.getLogger(__name__)

_MEMORY_MIB = 2048
"""Images are written for containers, which may use all of their host's memory."""
_STAY_ALIVE = ["tail", "-f", "/dev/null"]
"""What Inspect hands to an image's entrypoint under Docker."""


@dataclass(frozen=True)
class SampleSource:
    config: TreesearchConfig
    context: Path | None = None
    """For the build, in place of the Dockerfile's folder."""
    options: dict[str, Any] = field(default_factory=lambda: {"command": _STAY_ALIVE})
    """Those of the template, besides its sizes."""

    @property
    def needs_build(self) -> bool:
        return bool(self.config.image or self.config.dockerfile)

    async def build(self, client: AsyncClient) -> TemplateRecord:
        config = self.config
        options = given(vcpus=config.vcpus, memory_mib=config.memory_mib or _MEMORY_MIB, disk_mib=config.disk_mib)
        options |= self.options | {"cached": True, "on_log": log.info}
        if config.image:
            return await client.pull(config.image, self._name(), **options)
        dockerfile = Path(config.dockerfile or "")
        return await client.build(self.context or dockerfile.parent, self._name(), dockerfile=dockerfile, **options)

    async def template(self, client: AsyncClient) -> tuple[str, str | None]:
        """Its name, and the working folder if that is not left to the template."""
        if not self.needs_build:
            return (self.config.template, None) if self.config.template else ("base", "/")
        # The task's start built it, but the server keeps only so many.
        name = self._name()
        built = next((each for each in await client.templates() if each.name == name), None) or await self.build(client)
        return name, built.workdir or "/"

    def _name(self) -> str:
        text = self.config.dockerfile and read_text(Path(self.config.dockerfile))
        facts = self.config.model_dump(exclude={"runtime", "network"}), self.context, self.options, text
        return f"inspect-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
