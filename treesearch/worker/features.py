"""What a runtime lacks on every host, so that it can be refused before any guest starts. docs/runtimes.md lists it."""

from collections.abc import Iterable
from typing import Literal

from treesearch.errors import Incompatible
from vmm.compatibility import GVISOR

Feature = Literal["reboot", "build", "image"]

_NO_DISK = "what it writes stays in its memory, and never reaches a disk"
_LACKING: dict[str, dict[Feature, str]] = {
    GVISOR: {
        "reboot": f"a guest on gVisor cannot reboot, or be paused without its memory: {_NO_DISK}",
        "build": f"nothing can be built from a node on gVisor, not even its form for another runtime: {_NO_DISK}",
        "image": f"a node on gVisor cannot be saved as an image: {_NO_DISK}",
    }
}


def require_features(runtime: str, features: Iterable[Feature]) -> None:
    for feature in features:
        if reason := _LACKING.get(runtime, {}).get(feature):
            raise Incompatible(f'{reason}. Use a tree with runtime="vm"')
