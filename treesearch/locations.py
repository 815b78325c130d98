"""Where a server is and keeps its data, unless told otherwise. Clients need this too."""

import os
from pathlib import Path

DEFAULT_PORT = 8642


def default_data_dir() -> Path:
    if chosen := os.environ.get("TREESEARCH_DATA_DIR"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "treesearch").expanduser().resolve()
