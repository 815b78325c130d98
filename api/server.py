"""Running the service behind uvicorn, from start to a clean end."""

import asyncio
import gc
import signal
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn

from api.app import create_app
from api.middleware import logs
from api.middleware.head import BoundedHead
from api.middleware.keys import Keys
from treesearch.errors import InvalidRequest
from treesearch.local_files import read_text
from treesearch.server_process import enlarge_thread_pool, prepare_process
from treesearch.service import Service
from treesearch.service.projects import new_key
from treesearch.settings import Settings

_DRAIN_SECONDS, _CLEAN_UP_SECONDS = 30, 30

Announce = Callable[[str, str], None]
"""Given the server's URL and key once it answers."""


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` handles them, since it has more to end than the web server.

    def abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def run(settings: Settings, announce: Announce, drain: float = _DRAIN_SECONDS) -> None:
    """Serve until SIGINT or SIGTERM. Then give the requests under way `drain` seconds, and pause the sandboxes."""
    logs.configure(structured=settings.log_format == "json")
    _require_usable_tls(settings)
    prepare_process()
    with _bind(settings) as listener, suppress(asyncio.CancelledError):
        asyncio.run(_serve(settings, listener, announce, drain))


async def _serve(settings: Settings, listener: socket.socket, announce: Announce, drain: float) -> None:
    task = asyncio.current_task()
    assert task
    enlarge_thread_pool(settings.max_vms)
    _on_signal(task.cancel)
    async with Service.open(settings) as service:
        key = _key(settings)
        app = create_app(service, Keys(service.projects, key, settings.read_only_keys.get_secret_value().split(",")))
        config = uvicorn.Config(
            app,
            http=BoundedHead,
            ws_per_message_deflate=False,  # A few kilobytes could be inflated to many messages of 16 MiB at once.
            lifespan="off",  # The app has none, and a second signal would end its task with a traceback.
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=int(drain) + _CLEAN_UP_SECONDS,
        )
        server = _Uvicorn(config)

        def cancel_work() -> None:
            app.state.requests.cancel_all()
            service.detached.cancel()
            # The error replies go out first. A caller who neither sends nor reads is not waited for.
            asyncio.get_running_loop().call_later(1, server.abort_connections)

        def stop() -> None:
            asyncio.get_running_loop().call_later(0 if server.should_exit else drain, cancel_work)
            server.force_exit, server.should_exit = server.should_exit, True
            service.trees.end_waits()
            app.state.stopping.set()

        _on_signal(stop)
        gc.freeze()  # Or each full collection stalls every request while it walks all that was imported.
        listener.listen(config.backlog)
        url = f"{'https' if settings.tls_cert else 'http'}://{_address(listener)}"
        (settings.data_dir / "url").write_text(url)
        announce(url, key)
        await server.serve([listener])
        await service.detached.drain()


def _on_signal(handler: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, handler)


def _require_usable_tls(settings: Settings) -> None:
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            raise InvalidRequest(f"tls_cert and tls_key must be a PEM pair with no passphrase ({error})") from None


def _bind(settings: Settings) -> socket.socket:
    """Before any slow set-up, so that a port in use is found at once."""
    # asyncio turns Nagle's delay off only where the protocol is named.
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        where = f"{settings.host} port {settings.port}"
        raise InvalidRequest(f"cannot listen on {where} ({error.strerror}); choose another --host or --port") from None
    return listener


def _address(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _key(settings: Settings) -> str:
    if settings.api_key and (key := settings.api_key.get_secret_value().strip()):
        return key
    file = settings.data_dir / "api-key"
    if not (file.exists() and read_text(file).strip()):
        file.write_text(f"{new_key()}\n")
    return read_text(file).strip()
