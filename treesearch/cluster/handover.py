"""Whose blobs a host has yet to upload. To any other API server they look like garbage, which it would collect."""

from pathlib import Path

from pydantic import BaseModel

from storage.store import sync


class _Served(BaseModel):
    last: str
    unsent: dict[str, set[str]] = {}
    """By earlier server, the blobs that it may come back for."""


def hand_over(data_dir: Path, server: str, unsent: set[str]) -> set[str]:
    """Note that `server` is the API server now, and return those of the unsent blobs that are another's. Blocks."""
    file = data_dir / "front-doors.json"  # Hosts of every release keep it under this name.
    served = _Served.model_validate_json(file.read_bytes()) if file.exists() else _Served(last=server)
    owners = served.unsent | {served.last: unsent.difference(*served.unsent.values())}
    others = {owner: kept for owner, digests in owners.items() if owner != server and (kept := digests & unsent)}
    if (now := _Served(last=server, unsent=others)) != served or not file.exists():
        (staged := file.with_suffix(".new")).write_text(now.model_dump_json())
        sync(staged)
        staged.rename(file)
        sync(data_dir)
    return set[str]().union(*others.values())
