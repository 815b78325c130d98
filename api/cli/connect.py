"""Finding a server: `treesearch login`, and the data directory's server for a command that can start its own."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

import treesearch
from api.cli.options import ApiKey, DataDir, MonitorOptions, Url
from api.cli.output import note
from treesearch import Client, Conflict, NotFound
from treesearch.local_files import read_text
from treesearch.locations import default_data_dir, save_login, saved_login

commands = typer.Typer()


@dataclass
class ServerOptions:
    url: Url = None
    api_key: ApiKey = None
    data_dir: DataDir = None

    @property
    def folder(self) -> Path:
        return (self.data_dir or default_data_dir()).expanduser()

    @property
    def has_data(self) -> bool:
        """A new data directory has the trees of its repository."""
        if self.url or is_data_dir(self.folder):
            return True
        from api.config import load_settings

        return bool(load_settings(data_dir=self.folder).repository)

    @property
    def uses_login(self) -> bool:
        """The server that `treesearch login` saved stands in for a default data directory that does not exist."""
        return not (self.data_dir or self.has_data) and bool(saved_login()[0])

    @contextmanager
    def connect(self, vm: MonitorOptions | None = None, network: bool = False, make: bool = False) -> Iterator[Client]:
        """The one named, or else the data directory's: the one that is running, or a new one with those options.

        Only a command that makes trees may `make` a data directory. To any other, a missing one is a typo.
        """
        folder, named = self.folder, self.url or (self.uses_login and not make)
        if not (named or self.has_data):
            if not make:
                raise no_data_dir(folder)
            note(f"{folder} is a new data directory.")
            if self.uses_login:
                note(f"To work on the server that you logged in to instead, give --url {saved_login()[0]}")
        settings = {"network": network or None} | (asdict(vm) if vm else {})
        with ExitStack() as stack:
            try:
                opening = Client(self.url, self.api_key) if named else treesearch.local(folder, **settings)
                client = stack.enter_context(opening)
            except Conflict:
                if not (running := server_using(folder, self.api_key)):
                    raise
                client = stack.enter_context(running)
            yield client


def is_data_dir(folder: Path) -> bool:
    return os.path.exists(folder / "lineage.db")


def no_data_dir(folder: Path) -> NotFound:
    return NotFound(f"{folder} is not a data directory; give --data-dir, or --url for a running server")


def server_using(data_dir: Path, api_key: str | None) -> Client | None:
    """A client of the server that has locked the data directory, if it is a server that has."""
    url, saved_key = (read_text(file) if file.exists() else None for file in (data_dir / "url", data_dir / "api-key"))
    return Client(url, api_key or saved_key) if url else None


@commands.command()
def login(
    url: Annotated[str, typer.Argument(help="The server's address.")],
    api_key: Annotated[
        str,
        typer.Option(envvar="TREESEARCH_API_KEY", prompt="API key", hide_input=True, help="Asked for unless given."),
    ],
) -> None:
    """Check a server's address and key, and save them for the commands and the SDK."""
    with Client(url if "://" in url else f"http://{url}", api_key) as client:
        client.server()
    print(f"Saved in {save_login(client.url, client.api_key)}", file=sys.stderr)
