"""Cancels a request whose caller has hung up or lost its key, and every request when the server will wait no longer."""

import asyncio
import logging
import re
from contextlib import nullcontext

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.middleware.errors import error_response
from storage.concurrency import Interruptible, alongside
from treesearch.errors import Cancelled, TreesearchError, Unauthorized, Unreachable

log = logging.getLogger(__name__)

CANCELLED_POSTS = re.compile(
    r"/v1/nodes/[^/]+/(expand|branch|warm|link|grade|upload)"
    r"|(/v1|/v2)?/sandboxes(/[^/]+/(run|fork|checkpoint|snapshots|rollback|resume|connect))?"
    r"|/v1/check"
)
"""These may wait long, and are left either done or undone. Any other change, such as a deletion, runs to its end."""

_READ_AHEAD = 4
"""Messages. A hang-up is seen only once all that came before it has been read."""
_STOPPING = "the server is stopping"


class OpenRequests:
    def __init__(self) -> None:
        self.blocks, self.refusing = Interruptible(), False

    def cancel_all(self) -> None:
        """And any that are yet to come."""
        self.refusing = True
        self.blocks.interrupt_all(Unreachable(_STOPPING))


class CancellationMiddleware:
    def __init__(self, app: ASGIApp, requests: OpenRequests, by_key: Interruptible) -> None:
        self._app, self._requests, self._by_key = app, requests, by_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        inbox, replied = asyncio.Queue[Message](_READ_AHEAD), False

        async def watch() -> None:
            while not _is_disconnect(message := await receive()):
                await inbox.put(message)
            if not replied:  # A streamed reply listens for itself, and a finished one looks like a hang-up.
                self._requests.blocks.interrupt([inbox], Cancelled("the caller hung up"))
            await inbox.put(message)

        async def receive_watched() -> Message:
            if _is_disconnect(message := await inbox.get()):
                inbox.put_nowait(message)
            return message

        async def send_noted(message: Message) -> None:
            nonlocal replied
            replied |= message["type"] in ("http.response.start", "websocket.close")
            await send(message)

        watched = scope.get("method", "GET") in ("GET", "HEAD") or (
            scope["method"] == "POST" and CANCELLED_POSTS.fullmatch(scope["path"])
        )
        key = access.key_id if (access := scope.get("state", {}).get("access")) else ""
        try:
            if self._requests.refusing:
                raise Unreachable(_STOPPING)
            async with alongside(watch()) if watched else nullcontext():
                with self._requests.blocks.under(inbox), self._by_key.under(key) if key else nullcontext():
                    await self._app(scope, receive_watched if watched else receive, send_noted)
        except (Cancelled, Unauthorized, Unreachable) as error:
            if scope["type"] == "http" and not replied:
                await error_response(error)(scope, receive, send)
            elif scope["type"] == "http" and self._requests.refusing:
                # The server is about to cut the connection. Until then, it would log a half-sent reply as a bug.
                while not _is_disconnect(await receive()):
                    pass
            elif scope["type"] == "http" and not isinstance(error, Unauthorized):  # That reply is left unfinished.
                raise
        except RuntimeError as error:
            # Starlette's word for an error in the middle of a reply. Leaving that unfinished cuts the connection.
            if not (replied and isinstance(error.__cause__, TreesearchError)):
                raise
            log.warning("The reply to %r was cut short: %s", scope["path"], error.__cause__)


def _is_disconnect(message: Message) -> bool:
    return message["type"] in ("http.disconnect", "websocket.disconnect")
