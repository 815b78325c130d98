"""Who a caller is: the holder of a key, or of an expiring token that was signed with one.

Tokens are not stored. They outlive a restart, and all those of a key end when that key is changed.
"""

import hmac
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from treesearch.errors import Forbidden, InvalidRequest, Unauthorized

TokenKind = Literal["link", "session"]
"""A link's token is seen in terminals and chats, so all it can do is get a browser a session, and not for long."""

LIFETIMES: dict[TokenKind, int] = {"link": 3600, "session": 7 * 86400}

_TOKEN = re.compile(r"(?P<claim>(?P<kind>link|session)\.(?P<rights>read|write)\.(?P<expiry>[0-9]{1,12}))\.[0-9a-f]{32}")
_ADVICE = "send the server's key in X-API-Key: TREESEARCH_API_KEY, or `api-key` in its data directory"


@dataclass(frozen=True)
class Access:
    kind: str
    read_only: bool
    key: bytes = field(repr=False)

    def token(self, kind: TokenKind, read_only: bool = False) -> str:
        """One with no more rights than its maker. No token can renew itself."""
        if self.kind not in ("key", "link") or self.kind == kind:
            raise Forbidden(f"a {self.kind} token cannot make a {kind} token; use a key")
        rights = "read" if read_only or self.read_only else "write"
        return _signed(f"{kind}.{rights}.{int(time.time()) + LIFETIMES[kind]}", self.key)


class Keys:
    def __init__(self, key: str, read_only: Iterable[str] = ()) -> None:
        self._own = Access("key", False, key.encode())
        self._viewers = [Access("key", True, each.strip().encode()) for each in read_only if each.strip()]
        if any(viewer.key == self._own.key for viewer in self._viewers):
            raise InvalidRequest("the server's own key is among the read-only keys; give viewers another")

    def require(self, offered: str | None) -> None:
        """The server's own key, and nothing less."""
        if not same_secret(offered, self._own.key):
            raise Unauthorized(_ADVICE)

    def identify(self, offered: str | None) -> Access:
        token = _TOKEN.fullmatch(offered or "")
        for holder in (self._own, *self._viewers):
            if same_secret(offered, holder.key):
                return holder
            if token and same_secret(offered, _signed(token["claim"], holder.key).encode()):
                if int(token["expiry"]) < time.time():
                    raise Unauthorized("this sign-in has expired; use a new link, or the server's key")
                return Access(token["kind"], holder.read_only or token["rights"] == "read", holder.key)
        raise Unauthorized(_ADVICE)


def _signed(claim: str, key: bytes) -> str:
    return f"{claim}.{hmac.new(key, f'browser sign-in {claim}'.encode(), 'sha256').hexdigest()[:32]}"


def same_secret(offered: str | None, secret: bytes) -> bool:
    return hmac.compare_digest((offered or "").encode("latin-1", "replace"), secret)
