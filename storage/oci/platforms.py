"""Which of an index's images suits this server."""

from pydantic import BaseModel

_ALIASES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
# The level also has cx16, which every guest has, but which an emulated one's kernel is told not to list.
_V2 = {"lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"}
_V3 = _V2 | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
_LEVELS = {"v2": _V2, "v3": _V3, "v4": _V4}
"""The levels of x86-64, each with what it needs, as /proc/cpuinfo names it."""


class Platform(BaseModel):
    os: str = "linux"
    architecture: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return f"{self.os}/{_ALIASES.get(self.architecture, self.architecture)}"

    @property
    def cpu_flags(self) -> set[str]:
        """What its programs need beyond the architecture's baseline."""
        return _LEVELS.get(self.variant or "", set()) if str(self) == "linux/amd64" else set()
