"""The description of one snapshot."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, computed_field, field_serializer, model_validator
from pydantic_core import PydanticCustomError

from storage.maps import Volume
from vmm import versions
from vmm.compatibility import GVISOR, Compatibility
from vmm.machine import MachineConfig

FORMAT = 2
"""Raised whenever a snapshot changes in a way that an older release could not read. 2 added displacements to maps."""


class Manifest(BaseModel):
    """Names all that a snapshot needs. The kernel and envd need no blobs: both are in its memory."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)  # Aliases are stored.

    machine_config: MachineConfig = Field(alias="shape")
    compatibility: Compatibility = Field(alias="signature")
    state: str
    """The digest of the monitor's device state, or of all but the pages of gVisor's checkpoint."""
    memory: Volume
    disk: Volume
    """In gVisor, the root image, which never changes."""
    boot: str
    """Shared by all that descend from one boot, whose memories are therefore alike."""
    cumulative_dirty_bytes: int = Field(default=0, alias="drift")
    """Bytes of memory changed since that boot, step by step: a cheap hint of how far apart two images are."""
    balloon: bool | None = None
    """Devices are fixed at that boot. Older manifests do not say: every Firecracker guest then had a balloon."""
    clock_stopped: bool = Field(default=False, exclude_if=lambda stopped: not stopped)
    """In gVisor: its forks' monotonic clocks go on from where it was captured, as every VM's do."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def format(self) -> int:
        """The earliest that can describe it, so that an older release restores all that it is able to."""
        return 2 if self.memory.displaced or self.disk.displaced else 1

    @property
    def runtime(self) -> str:
        return self.compatibility.runtime

    @property
    def has_sizes_of_its_machine(self) -> bool:
        config = self.machine_config
        return (self.memory.size, self.disk.size) == (memory_size(config, self.runtime), config.disk_mib << 20)

    @property
    def has_balloon(self) -> bool:
        return self.compatibility.monitor == "firecracker" if self.balloon is None else self.balloon

    @property
    def has_unsafe_balloon(self) -> bool:
        """No series has both an affected release and a cured one, so this holds wherever it is restored."""
        return self.has_balloon and versions.numbers(self.compatibility.version) < versions.FIRST_WITH_SAFE_BALLOON

    @model_validator(mode="before")
    @classmethod
    def _of_a_known_format(cls, fields: Any) -> Any:
        found = fields.get("format", 1) if isinstance(fields, dict) else 1
        if found not in range(1, FORMAT + 1):
            raise PydanticCustomError("format", "its format is {found}", {"found": found})
        return fields

    @field_serializer("compatibility")
    def _what_is_known(self, compatibility: Compatibility) -> dict[str, object]:
        return {name: value for name, value in vars(compatibility).items() if value is not None}


def memory_size(config: MachineConfig, runtime: str) -> int:
    """In gVisor, what a guest writes to its files is in its memory."""
    return (config.memory_mib + (config.disk_mib if runtime == GVISOR else 0)) << 20


def newer_format(error: ValidationError) -> int | None:
    """The format of a manifest that did not parse because a later release wrote it."""
    found = (each["ctx"]["found"] for each in error.errors() if each["type"] == "format")
    return next((number for number in found if isinstance(number, int) and number > FORMAT), None)
