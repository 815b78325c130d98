"""Where settings come from: flags first, then the environment, then a TOML file."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from api.middleware.errors import explain
from treesearch.decoding import decode
from treesearch.errors import InvalidRequest
from treesearch.settings import Settings

_MAX_FILE = 1 << 20
_PATHS = "data_dir", "kernel", "firecracker", "runsc", "tls_cert", "tls_key", "docker_config"


def load_settings(config: Path | str | None = None, **chosen: Any) -> Settings:
    """What is None here is left to the other sources."""
    config = config or os.environ.get("TREESEARCH_CONFIG")
    chosen = {name: value for name, value in chosen.items() if value is not None}
    _require_known(chosen, "the settings")
    from_file = _read(Path(config).expanduser()) if config else {}
    from_file = {name: value for name, value in from_file.items() if not os.environ.get(f"TREESEARCH_{name.upper()}")}
    try:
        return Settings(**from_file | chosen)
    except ValidationError as error:
        raise InvalidRequest(f"a setting is wrong: {explain(error.errors())}") from None


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_FILE)
        written = tomllib.loads(decode(data))
    except OSError as error:
        raise InvalidRequest(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{file} is not TOML in UTF-8: {error}") from None
    settings = {name.lower().replace("-", "_").removeprefix("treesearch_"): value for name, value in written.items()}
    if len(settings) < len(written):
        raise InvalidRequest(f"{file} gives one setting twice, in two spellings; keep one")
    _require_known(settings, str(file))
    for name, value in settings.items():
        if isinstance(value, list):
            settings[name] = ",".join(map(str, value))
        elif name in _PATHS and isinstance(value, str):
            settings[name] = file.parent / Path(value).expanduser()
    return settings


def _require_known(settings: dict[str, Any], where: str) -> None:
    for name in settings.keys() - Settings.model_fields.keys():
        close = difflib.get_close_matches(name, Settings.model_fields, 1)
        advice = f"did you mean {close[0]}?" if close else "docs/commands.md lists them, and none is in a [table]"
        raise InvalidRequest(f"{name!r} in {where} is not a setting; {advice}")
