"""A process in a sandbox, with live input and output."""

import base64
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from treesearch.models.actions import Command, Environment
from treesearch.models.fields import Name, Request


def _from_base64(text: Any) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise ValueError("give it as base64") from None


class TerminalSize(Request):
    cols: int = Field(ge=1, le=65535)
    rows: int = Field(ge=1, le=65535)


class StartProcess(Request):
    run: Command = Field(description="A shell line, run by `/bin/sh -c`, or a program and its arguments.")
    cwd: str | None = None
    env: Environment = Field(default_factory=dict)
    user: str | None = None
    stdin: bool = Field(False, description="Keep its standard input open. Otherwise it reads /dev/null.")
    terminal: TerminalSize | None = Field(None, description="Give it a terminal in place of its three pipes.")
    name: Name | None = Field(None, description="If a running process has this name, attach to it and start none.")


class ControlProcess(Request):
    """What is given is done, in this order."""

    terminal: TerminalSize | None = None
    stdin: Annotated[bytes, BeforeValidator(_from_base64)] | None = Field(None, description="Base64.")
    close_stdin: bool = Field(False, description="On a terminal, this types Ctrl-D.")
    signal: int | None = Field(None, ge=1, le=64, description="A Linux signal's number, for its process group.")
