"""The options and the output that commands share: tables on a terminal, JSON in a pipe."""

import json
import sys
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.table import Table
from rich.text import Text

from treesearch.display import plain


class MonitorName(StrEnum):
    auto = "auto"
    firecracker = "firecracker"
    qemu = "qemu"


class AcceleratorName(StrEnum):
    auto = "auto"
    kvm = "kvm"
    emulated = "emulated"


Url = Annotated[str | None, typer.Option(envvar="TREESEARCH_URL", help="The server's address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="TREESEARCH_API_KEY", help="The server's key.")]
DataDir = Annotated[Path | None, typer.Option(envvar="TREESEARCH_DATA_DIR", help="Where trees and layers are kept.")]
Monitor = Annotated[
    MonitorName | None,
    typer.Option(
        envvar="TREESEARCH_MONITOR", case_sensitive=False, help="auto, the default, takes the best that works."
    ),
]
Accelerator = Annotated[
    AcceleratorName | None,
    typer.Option(
        envvar="TREESEARCH_ACCELERATOR",
        case_sensitive=False,
        help="auto, the default, takes KVM if it works. emulated never opens /dev/kvm.",
    ),
]
Kernel = Annotated[Path | None, typer.Option(envvar="TREESEARCH_KERNEL", help="A guest kernel of your own.")]
Firecracker = Annotated[Path | None, typer.Option(envvar="TREESEARCH_FIRECRACKER", help="A Firecracker of your own.")]

console = Console(highlight=False)


def show(data: Any, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if not sys.stdout.isatty():
        print(json.dumps(to_jsonable_python(data), indent=2))
        return
    table = Table(box=None, header_style="bold", pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold", no_wrap=column in ("id", "node", "sandbox"))
    for row in rows:
        table.add_row(*(plain(f"{cell:.6g}" if isinstance(cell, float) else cell) for cell in row))
    console.print(table)


def say(text: str = "", style: str = "") -> None:
    console.print(plain(text), style=style, soft_wrap=True)


def print_error(message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text("error: ", style="bold red") + plain(message))


def warn(message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text("warning: ", style="bold yellow") + plain(message))
