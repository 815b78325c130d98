"""The server's log. Each line made while serving a request carries that request's id."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
access = logging.getLogger("api.access")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"[{request}] {super().format(record)}" if (request := request_id.get()) else super().format(record)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request": request_id.get(),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def configure(structured: bool) -> None:
    """Only the structured log has a line for every request."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if structured else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("treesearch").setLevel(logging.INFO)
    # It takes a monitor's death for a bug of its own. The error that the caller gets has the cause.
    logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL + 1)
    access.setLevel(logging.INFO if structured else logging.WARNING)
