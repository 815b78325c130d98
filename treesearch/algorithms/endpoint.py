"""Requests to a model's server, with the retries and the errors that every kind of server gets."""

import re
import ssl
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import httpx
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from treesearch.algorithms.search import CallRefused, ContextExceeded
from treesearch.errors import InvalidRequest, Unreachable
from treesearch.sdk.transport import as_json, is_loopback

T = TypeVar("T")

_TRIES, _PAUSES = 5, wait_chain(*map(wait_fixed, (1, 2, 5, 15)))
_BAD_BODY = 400, 413, 422
_ABORTED = "abort", "error", "insufficient_system_resource"
# Servers share no code for this, so their wordings are listed.
_TOO_LONG = re.compile(
    r"context[ _-]?(length|size|window|limit|exceeded)|exceed\w*[ _]((the|its|model'?s?|available|max\w*) )*context"
    r"|maximum (model|prompt|input) length|max_model_len|(prompt|input) (is )?too long|too many (input )?tokens"
    r"|exceeds? the (maximum number of tokens|configured limit)|tokens \+ `max_new_tokens`|current length is"
    r"|reduce the length of the (messages|prompt)",
    re.I,
)


class _Transient(Unreachable):
    """A failure that another try may get past. Only that of the last try reaches the caller."""


class _TransientRefusal(_Transient, CallRefused):
    pass


class Endpoint:
    """It keeps no connection, so any thread or event loop may use it."""

    def __init__(
        self, base_url: str, api_key: str | None, headers: Mapping[str, str] | None = None, *, for_agent: bool = False
    ) -> None:
        """An agent chooses the body and the API, so an error that those can cause is then a `CallRefused`."""
        if not re.match(r"https?://[^/\s]+", base_url):
            raise InvalidRequest(f"the model's address {base_url!r} must look like http://HOST:PORT/v1")
        self._base_url, self._headers = base_url, {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._headers |= headers or {}
        self._has_answered, self._for_agent = False, for_agent

    async def post(self, path: str, body: Mapping[str, Any], read: Callable[[Any], T], expected: str) -> T:
        """What `read` makes of the reply's JSON. If it cannot, the error says what was `expected`."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_Transient), wait=_PAUSES, stop=stop_after_attempt(_TRIES), reraise=True
        )
        return await retrying(self._try, self._base_url + path, body, read, expected)

    async def _try(self, url: str, body: Mapping[str, Any], read: Callable[[Any], T], expected: str) -> T:
        options: dict[str, Any] = {"timeout": httpx.Timeout(900, connect=10), "trust_env": not is_loopback(url)}
        try:
            async with httpx.AsyncClient(verify=_tls(options["trust_env"]), **options) as http:
                response = await http.post(url, content=as_json(body), headers=self._headers)
        except httpx.TransportError as error:
            if isinstance(error, httpx.ConnectError) and not self._has_answered:  # Otherwise it may be restarting.
                raise Unreachable(f"no model answers at {url} ({error}); check the address") from None
            raise _Transient(f"after {_TRIES} tries, the model at {url} failed ({error!r})") from None
        self._has_answered = True
        problem = f"answered {response.status_code}: {response.text[:500]}"
        if response.is_success:
            try:
                result = read(response.json())
            except (ValueError, LookupError, TypeError, AttributeError):
                raise Unreachable(f"{url} did not answer with {expected}: {response.text[:200]!r}") from None
            if getattr(result, "finish_reason", None) not in _ABORTED:
                return result
        elif response.status_code in _BAD_BODY and _TOO_LONG.search(response.text[:2000]):
            raise ContextExceeded(f"the conversation is too long for the model at {url}, which {problem}")
        elif response.status_code not in (408, 429) and not response.is_server_error:
            refused = self._for_agent and response.status_code in (*_BAD_BODY, 404)
            raise (CallRefused if refused else InvalidRequest)(f"the model at {url} {problem}")
        elif self._for_agent and response.status_code == 500:  # As llama.cpp answers a history that it cannot parse.
            raise _TransientRefusal(f"after {_TRIES} tries, the model at {url} {problem}")
        raise _Transient(f"after {_TRIES} tries, the model at {url} {problem}")


@cache
def _tls(trust_env: bool) -> ssl.SSLContext:
    """Loading the certificates would hold up an event loop at every request."""
    return httpx.create_ssl_context(trust_env=trust_env)
