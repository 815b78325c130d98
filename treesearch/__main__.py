"""Where the command starts, since a user's own `api` or `storage` may come before ours on the path."""

import os
import sys
from importlib import import_module

from treesearch.sdk.local import PACKAGES_FOLDER, own_packages_first


def main() -> None:
    sys.path.insert(0, PACKAGES_FOLDER)
    if os.environ.get("PYTHONPATH"):  # For the server's helper processes.
        os.environ.update(own_packages_first())
    import_module("api.cli").main()


if __name__ == "__main__":
    main()
