"""HTTP and WebSocket to any port of a sandbox. Each request has a connection of its own."""

import asyncio
import re
from dataclasses import dataclass

import h11
from starlette.types import Receive, Scope, Send
from websockets import ClientProtocol, Frame, Headers, Request, Response
from websockets.frames import EXTERNAL_CLOSE_CODES, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from api.e2b.dataplane.session import PortConnection, PortFailed
from api.exchange import INERT_HEADERS, Exchange, RawHeaders, raise_on_disconnect
from api.middleware.keys import Keys
from storage.concurrency import race
from treesearch.errors import InvalidRequest, Unauthorized

_MAX_HEAD = 1 << 17
_MAX_WEBSOCKET_MESSAGE = 16 << 20

_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"expect"}
_FOR_THE_SERVER = {b"x-api-key", b"x-access-token", b"e2b-traffic-access-token", b"proxy-authorization"}
# The web server adds the first two itself. The others would reach beyond the guest's own name.
_NOT_PASSED_BACK = {b"date", b"server", b"alt-svc", b"clear-site-data", b"strict-transport-security"}
_NOT_ON_OUR_ORIGIN = {b"set-cookie", b"cache-control", b"service-worker-allowed", b"nel", b"report-to"}


@dataclass(frozen=True)
class HeaderFilter:
    """Decides which headers cross between a client and a guest."""

    keys: Keys
    own_origin: bool
    """The request came to the server's own name, and not to one of the sandbox's."""

    def to_guest(self, headers: RawHeaders) -> RawHeaders:
        dropped = _hop_by_hop(headers) | _FOR_THE_SERVER | ({b"cookie"} if self.own_origin else set())
        if any(name == b"authorization" and self.is_server_key(value.decode("latin-1")) for name, value in headers):
            dropped.add(b"authorization")
        return [(name, value) for name, value in headers if name not in dropped]

    def to_client(self, headers: RawHeaders) -> RawHeaders:
        dropped = _hop_by_hop(headers) | _NOT_PASSED_BACK | (_NOT_ON_OUR_ORIGIN if self.own_origin else set())
        kept = [(name, value) for name, value in headers if name not in dropped and not _CONTROL.search(value)]
        kept = [(name, _without_domain(value) if name == b"set-cookie" else value) for name, value in kept]
        return kept + INERT_HEADERS if self.own_origin else kept

    def is_server_key(self, credential: str) -> bool:
        """Whether it ends in one of the server's keys, or in a viewer's token."""
        try:
            self.keys.identify(credential.rpartition(" ")[2])
        except Unauthorized:
            return False
        return True


async def forward_http(exchange: Exchange, port: PortConnection, header_filter: HeaderFilter) -> None:
    if exchange.method == "CONNECT":  # Once a guest agreed to it, `relay_response` would spin without ever waiting.
        raise InvalidRequest("CONNECT is not passed on; use a WebSocket")
    connection = h11.Connection(h11.CLIENT, _MAX_HEAD)
    headers = [*header_filter.to_guest(exchange.scope["headers"]), (b"connection", b"close")]
    if "transfer-encoding" in exchange.headers:
        headers.append((b"transfer-encoding", b"chunked"))
    if "host" not in exchange.headers:
        headers.append((b"host", b"localhost"))
    try:
        head = connection.send(h11.Request(method=exchange.method, target=_target(exchange.scope), headers=headers))
    except h11.LocalProtocolError as error:
        raise InvalidRequest(f"the request cannot be passed on: {error}") from None

    async def send_request() -> None:
        await port.send(head)
        async for piece in exchange.stream():
            await port.send(connection.send(h11.Data(data=piece)) if piece else b"")
        await port.send(connection.send(h11.EndOfMessage()))
        await raise_on_disconnect(exchange)

    async def relay_response() -> None:
        while not isinstance(event := connection.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                connection.receive_data(await port.receive())
            elif isinstance(event, h11.Response):
                if event.status_code > 599:
                    raise PortFailed(f"the program in the sandbox answered with status {event.status_code}")
                given = list(event.headers)
                if event.status_code in (204, 304) or any(name == b"transfer-encoding" for name, _ in given):
                    given = [(name, value) for name, value in given if name != b"content-length"]
                await exchange.start_raw(event.status_code, header_filter.to_client(given))
            elif isinstance(event, h11.Data):
                await exchange.write(bytes(event.data))
        await exchange.write(b"", last=True)

    try:
        await race(relay_response(), send_request())
    except h11.RemoteProtocolError as error:
        raise PortFailed(f"the program in the sandbox gave no whole HTTP reply: {str(error)[:200]}") from None


class WebSocketRelay:
    def __init__(self, scope: Scope, receive: Receive, send: Send, header_filter: HeaderFilter) -> None:
        self._scope, self._receive, self._send, self._filter = scope, receive, send, header_filter
        offered = [name for name in scope["subprotocols"] if not header_filter.is_server_key(name)]
        self._protocol = ClientProtocol(
            parse_uri("ws://localhost"), subprotocols=offered or None, max_size=_MAX_WEBSOCKET_MESSAGE
        )
        self._writing = asyncio.Lock()
        self.accepted = False

    async def run(self, port: PortConnection) -> None:
        await self._receive()
        ours, headers = self._protocol.connect().headers, Headers()
        for name, value in self._filter.to_guest(self._scope["headers"]):
            if not name.startswith(b"sec-websocket-"):
                headers[name.decode("latin-1")] = value.decode("latin-1")
        headers.update([(name, value) for name, value in ours.raw_items() if name not in headers])
        self._protocol.send_request(Request(_target(self._scope).decode("latin-1"), headers))
        await self._flush(port)
        await race(self._from_guest(port), self._from_client(port))

    async def _from_client(self, port: PortConnection) -> None:
        while (message := await self._receive())["type"] == "websocket.receive":
            if self._protocol.state is State.OPEN:
                if message.get("text") is None:
                    self._protocol.send_binary(message["bytes"])
                else:
                    self._protocol.send_text(message["text"].encode())
                await self._flush(port)
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(_close_code(message["code"], 1001), message.get("reason") or "")
            await self._flush(port)

    async def _from_guest(self, port: PortConnection) -> None:
        protocol, pieces, is_text = self._protocol, bytearray(), False
        while not (protocol.close_rcvd or protocol.parser_exc):
            if data := await port.receive():
                protocol.receive_data(data)
            else:
                protocol.receive_eof()
            if protocol.handshake_exc:
                raise PortFailed(f"the program in the sandbox refused: {str(protocol.handshake_exc)[:200]}")
            for event in protocol.events_received():
                if isinstance(event, Response):
                    await self._accept(event)
                elif isinstance(event, Frame) and event.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                    is_text = is_text if event.opcode is Opcode.CONT else event.opcode is Opcode.TEXT
                    pieces += event.data
                    if event.fin:
                        whole, pieces = bytes(pieces), bytearray()
                        content = {"text": whole.decode(errors="replace")} if is_text else {"bytes": whole}
                        await self._send({"type": "websocket.send", **content})
            await self._flush(port)
        if not (close := protocol.close_rcvd):
            raise PortFailed("the program in the sandbox broke off")
        await self._send({"type": "websocket.close", "code": _close_code(close.code, 1000), "reason": close.reason})

    async def _accept(self, response: Response) -> None:
        values = response.headers.get_all("set-cookie")
        cookies = [(b"set-cookie", value.encode("ascii", "replace")) for value in values]
        accept = {"subprotocol": self._protocol.subprotocol, "headers": self._filter.to_client(cookies)}
        self.accepted = True
        await self._send({"type": "websocket.accept", **accept})

    async def _flush(self, port: PortConnection) -> None:
        if data := b"".join(self._protocol.data_to_send()):
            async with self._writing:  # Or a pong could land in the middle of a large message.
                await port.send(data)


def _target(scope: Scope) -> bytes:
    address: bytes = scope["raw_path"]
    return address + b"?" + scope["query_string"] if scope["query_string"] else address


def _hop_by_hop(headers: RawHeaders) -> set[bytes]:
    named = {token.strip().lower() for name, value in headers if name == b"connection" for token in value.split(b",")}
    return _HOP_BY_HOP | named - {b"content-length", b"host"}


def _without_domain(cookie: bytes) -> bytes:
    return re.sub(rb"(?i);\s*domain\s*=[^;]*", b"", cookie)


def _close_code(code: int, otherwise: int) -> int:
    return code if code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000 else otherwise
