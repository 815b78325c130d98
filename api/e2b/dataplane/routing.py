"""Tells a sandbox's traffic from the server's own, and checks that it may pass."""

import hashlib
import re
import time
from base64 import b64encode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from api.e2b.common import Json
from api.e2b.dataplane import connect_rpc, filesystem, interpreter, processes, transfers
from api.e2b.dataplane.proxy import HeaderFilter, WebSocketRelay, forward_http
from api.e2b.dataplane.session import NotRunning, find_sandbox, open_session
from api.exchange import Exchange, raise_on_disconnect, raise_on_shutdown
from api.middleware.errors import error_response
from api.middleware.keys import Keys, same_secret
from storage.concurrency import race
from treesearch.errors import Forbidden, InvalidRequest, NotFound, TreesearchError, Unauthorized
from treesearch.sandboxes import SandboxRow
from treesearch.service import Service

ENVD_PORT, INTERPRETER_PORT = 49983, 49999

_RPC_METHODS = filesystem.rpc.methods | processes.rpc.methods
_HOST_NAME = re.compile(rb"(\d{1,5})-([0-9a-f]{16})\.", re.IGNORECASE)


@dataclass(frozen=True)
class _Address:
    sandbox: str | None
    """None where only a signature can tell."""
    port: str
    own_origin: bool


def _address(scope: Scope) -> _Address | None:
    sandbox, port = None, str(ENVD_PORT)
    for name, value in scope["headers"]:
        if name == b"host" and (named := _HOST_NAME.match(value)):
            return _Address(named[2].decode().lower(), named[1].decode(), own_origin=False)
        if name == b"e2b-sandbox-id":
            sandbox = value.decode("latin-1")
        elif name == b"e2b-sandbox-port":
            port = value.decode("latin-1")
    if sandbox is not None:
        return _Address(sandbox, port, own_origin=True)
    return _Address(None, str(ENVD_PORT), own_origin=True) if scope["path"] == "/files" else None


class DataPlaneMiddleware:
    def __init__(self, app: ASGIApp, service: Service, keys: Keys) -> None:
        self._app, self._service, self._keys = app, service, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (address := _address(scope)):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            with suppress(OSError):  # The client has gone.
                await self._websocket(scope, receive, send, address)
        else:
            exchange = Exchange(scope, receive, send)
            try:
                await race(self._http(exchange, address), raise_on_shutdown(exchange))
            except ClientDisconnect:
                pass
            except TreesearchError as error:
                if not exchange.started:  # Otherwise the reply is left unfinished, which tells the client.
                    await exchange.send_json(_error_body(error, address), error.code)

    async def _http(self, exchange: Exchange, address: _Address) -> None:
        sandbox, port = address.sandbox or self._signer(exchange), _port(address)
        row = find_sandbox(self._service, sandbox)
        if port == ENVD_PORT:
            return await self._envd(exchange, row)
        _require_traffic_token(exchange, row)
        if port == INTERPRETER_PORT:
            # The SDKs send the access token only with code to run.
            if exchange.scope["path"] == "/execute" or not _has_traffic_token(exchange, row):
                _require_token(exchange, row)
            async with open_session(self._service, sandbox) as session:
                return await interpreter.serve(exchange, session)
        async with open_session(self._service, sandbox) as session, session.connect(port) as connection:
            await forward_http(exchange, connection, HeaderFilter(self._keys, address.own_origin))

    async def _envd(self, exchange: Exchange, row: SandboxRow) -> None:
        sandbox, method, path = row.id, exchange.method, exchange.scope["path"]
        if path == "/health":  # The SDKs ask after any broken stream, so this must not undo a pause.
            if row.private and not _has_traffic_token(exchange, row):
                _require_token(exchange, row)
            if row.paused_by_user:
                raise NotRunning(sandbox, paused=True)
            return await exchange.send_json(None, 204)
        if path == "/files" and "signature" in exchange.query_params:
            _require_signature(exchange, [row])
        else:
            _require_token(exchange, row)
        if method == "POST" and path in _RPC_METHODS:
            return await connect_rpc.serve(exchange, _RPC_METHODS[path], self._service, sandbox)
        if path != "/files" or method not in ("GET", "HEAD", "POST", "PUT"):
            raise NotFound(f"envd has no route {method} {path[:200]}")
        async with open_session(self._service, sandbox) as session:
            if method in ("GET", "HEAD"):
                await race(transfers.download(exchange, session), raise_on_disconnect(exchange))
            else:
                await transfers.upload(exchange, session)

    async def _websocket(self, scope: Scope, receive: Receive, send: Send, address: _Address) -> None:
        relay = WebSocketRelay(scope, receive, send, HeaderFilter(self._keys, address.own_origin))
        try:
            if not address.sandbox or (port := _port(address)) in (ENVD_PORT, INTERPRETER_PORT):
                raise NotFound("there is no WebSocket here")
            _require_traffic_token(HTTPConnection(scope), find_sandbox(self._service, address.sandbox))
            async with open_session(self._service, address.sandbox) as session, session.connect(port) as connection:
                await relay.run(connection)
        except TreesearchError as error:
            if relay.accepted:
                await send({"type": "websocket.close", "code": 1011, "reason": error.type})
            else:
                await error_response(error)(scope, receive, send)

    def _signer(self, exchange: Exchange) -> str:
        if "signature" not in exchange.query_params:
            raise Unauthorized("missing signature query parameter")
        return _require_signature(exchange, self._service.sandboxes.all())


def _error_body(error: TreesearchError, address: _Address) -> Json:
    """E2B's envd sends no `type`, and its clients may compare the whole body."""
    return {"code": error.code, "message": error.message} if address.port == str(ENVD_PORT) else error.to_json()


def _port(address: _Address) -> int:
    if not (re.fullmatch("[0-9]{1,5}", address.port) and 0 < int(address.port) < 1 << 16):
        raise InvalidRequest("the sandbox's port must be from 1 to 65535")
    return int(address.port)


def _require_token(request: HTTPConnection, row: SandboxRow) -> None:
    if not same_secret(request.headers.get("x-access-token"), row.token.encode()):
        raise Unauthorized("send the sandbox's access token in X-Access-Token")


def _has_traffic_token(request: HTTPConnection, row: SandboxRow) -> bool:
    return same_secret(request.headers.get("e2b-traffic-access-token"), row.issued_traffic_token.encode())


def _require_traffic_token(request: HTTPConnection, row: SandboxRow) -> None:
    if row.private and not _has_traffic_token(request, row):
        raise Forbidden("this sandbox is private; send its traffic token in E2B-Traffic-Access-Token")


def _require_signature(exchange: Exchange, candidates: Iterable[SandboxRow]) -> str:
    """The sandbox whose token signed the address. A refusal is in E2B's words, since no code tells them apart."""
    query, operation = exchange.query_params, "read" if exchange.method in ("GET", "HEAD") else "write"
    offered = query.get("signature", "").replace(" ", "+")
    expiry = [query["signature_expiration"]] if "signature_expiration" in query else []
    if ":" in query.get("username", "") or not all(re.fullmatch("-?[0-9]{1,18}", text) for text in expiry):
        raise InvalidRequest("the address has a malformed username or signature_expiration")
    for row in candidates:
        signed = ":".join([query.get("path", ""), operation, query.get("username", ""), row.token, *expiry])
        digest = b64encode(hashlib.sha256(signed.encode()).digest()).rstrip(b"=")
        if same_secret(offered, b"v1_" + digest):
            if expiry and int(expiry[0]) < time.time():
                raise Unauthorized("signature is already expired")
            return row.id
    raise Unauthorized("invalid signature")
