"""Where a server is and keeps its data, unless told otherwise. Clients need this too."""

import json
import os
from pathlib import Path

from treesearch.decoding import decode_json

DEFAULT_PORT = 8642


def _login_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "treesearch", "login.json").expanduser()


def save_login(url: str, api_key: str) -> Path:
    (file := _login_file()).parent.mkdir(parents=True, exist_ok=True)
    file.touch(0o600)
    file.chmod(0o600)
    file.write_text(json.dumps({"url": url, "api_key": api_key}))
    return file


def saved_login() -> tuple[str, str]:
    """The address and the key that `treesearch login` saved, or two empty texts."""
    try:
        saved = json.loads(decode_json(_login_file().read_bytes()))
        return str(saved["url"]).rstrip("/"), str(saved["api_key"])
    except (OSError, ValueError, KeyError, TypeError):
        return "", ""


def default_data_dir() -> Path:
    if chosen := os.environ.get("TREESEARCH_DATA_DIR"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "treesearch").expanduser().resolve()
