"""Limits a request's address and headers, which httptools would otherwise keep however long they grow."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from api.middleware.errors import error_response
from treesearch.errors import TooLarge

MAX_ADDRESS = 65_535
"""httptools parses none that is longer."""
MAX_HEADERS = 256 << 10

_LONG_ADDRESS = f"an address is limited to {MAX_ADDRESS:,} bytes; put less in its query"
_LONG_HEADERS = f"a request's headers are limited to {MAX_HEADERS >> 10} KiB; send fewer or shorter ones"


class BoundedHead(HttpToolsProtocol):
    _header_bytes = _pending_bytes = 0
    _refusal: str | None = None

    def data_received(self, data: bytes) -> None:
        """The parser reports a header only at its end, so count the reads in which it reported nothing."""
        self._pending_bytes += len(data)
        super().data_received(data)
        if self._pending_bytes > MAX_HEADERS and not self.transport.is_closing():
            self._refusal = _LONG_HEADERS
            self.send_400_response("")

    def on_message_begin(self) -> None:
        self._header_bytes = self._pending_bytes = 0
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > MAX_ADDRESS:
            self._refuse(_LONG_ADDRESS)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes, self._pending_bytes = self._header_bytes + len(name) + len(value) + len(": \r\n"), 0
        if self._header_bytes > MAX_HEADERS:
            self._refuse(_LONG_HEADERS)
        super().on_header(name, value)

    def on_body(self, body: bytes) -> None:
        self._pending_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        if not self._refusal:
            return super().send_400_response(msg)
        reply = error_response(TooLarge(self._refusal), {"connection": "close"})
        headers = b"".join(b"%s: %s\r\n" % header for header in reply.raw_headers)
        self.transport.write(b"HTTP/1.1 413 Content Too Large\r\n%s\r\n%s" % (headers, reply.body))
        self.transport.close()

    def _refuse(self, reason: str) -> None:
        """An error in a callback ends the parsing, and uvicorn then calls `send_400_response`."""
        self._refusal = reason
        raise TooLarge(reason)
