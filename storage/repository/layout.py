"""The object that says which repository this is, and in which format."""

import json
import uuid

from storage.errors import Misconfigured, NewerFormat
from storage.repository.contract import Repository

FORMAT = 1
"""Raised whenever a repository changes in a way that an older release would misread."""
KEY = "treesearch.json"


def identify(repository: Repository, expected: str | None) -> str:
    """Its id. Unless one is `expected`, an empty place is made a repository."""
    try:
        text = repository.read(KEY)
    except FileNotFoundError:
        if expected:
            raise _another(repository) from None
        repository.create(KEY, json.dumps({"format": FORMAT, "id": uuid.uuid4().hex}).encode())
        text = repository.read(KEY)
    try:
        found = json.loads(text)
        if found["format"] > FORMAT:
            raise Misconfigured(str(NewerFormat(str(repository), found["format"])))
        if expected not in (None, found["id"]):
            raise _another(repository)
        return str(found["id"])
    except (ValueError, KeyError, TypeError) as error:
        raise Misconfigured(f"{KEY} in {repository} is damaged; restore it, or choose another repository") from error


def _another(repository: Repository) -> Misconfigured:
    return Misconfigured(
        f"{repository} is not the repository that holds this data directory's layers; "
        "mount or name that one, or use a new data directory"
    )
