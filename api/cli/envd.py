"""A sandbox's processes and files, through the E2B protocol that the server speaks."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from treesearch import Client, Sandbox, TreesearchError, Unreachable

Json = dict[str, Any]

_LAST_FRAME = 2


class Envd:
    def __init__(self, client: Client, sandbox: Sandbox, user: str) -> None:
        """Resumes the sandbox."""
        self._http = httpx.Client(
            base_url=client.url, timeout=httpx.Timeout(None, connect=10), trust_env=client._transport.http.trust_env
        )
        self._user = user
        with self._exchange("GET", f"/sandboxes/{sandbox.resume().id}", headers={"X-API-Key": client.api_key}) as reply:
            token = json.loads(reply.read())["envdAccessToken"]
        self._http.headers.update({"E2b-Sandbox-Id": sandbox.id, "X-Access-Token": token})
        self._http.auth = (user, "")

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, **request: Any) -> Json:
        with self._exchange("POST", f"/process.Process/{method}", json=request) as reply:
            return dict(json.loads(reply.read()))

    def events(self, method: str, **request: Any) -> Iterator[Json]:
        body, headers = json.dumps(request).encode(), {"Content-Type": "application/connect+json"}
        content, unread = b"\0" + len(body).to_bytes(4) + body, b""
        with self._exchange("POST", f"/process.Process/{method}", content=content, headers=headers) as reply:
            for chunk in reply.iter_bytes():
                unread += chunk
                while len(unread) >= (end := 5 + int.from_bytes(unread[1:5])):
                    flag, message, unread = unread[0], json.loads(unread[5:end]), unread[end:]
                    if flag != _LAST_FRAME:
                        yield message["event"]
                    elif "error" in message:
                        raise TreesearchError(message["error"]["message"])

    def write(self, path: str, pieces: Iterable[bytes]) -> None:
        headers, query = {"Content-Type": "application/octet-stream"}, {"path": path, "username": self._user}
        with self._exchange("POST", "/files", params=query, content=pieces, headers=headers) as reply:
            reply.read()

    def read(self, path: str) -> Iterator[bytes]:
        with self._exchange("GET", "/files", params={"path": path, "username": self._user}) as reply:
            yield from reply.iter_bytes()

    @contextmanager
    def _exchange(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as reply:
                if not reply.is_success:
                    raise TreesearchError(json.loads(reply.read())["message"])
                yield reply
        except (httpx.TransportError, json.JSONDecodeError) as error:
            raise Unreachable(f"the line to the server broke ({error!r})") from error
