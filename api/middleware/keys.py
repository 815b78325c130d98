"""Who a caller is: the holder of a key, or of an expiring token that was signed with one.

Tokens are not stored. They outlive a restart, and all those of a key end when that key is changed or revoked.
"""

import hmac
import json
import re
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from treesearch.errors import Forbidden, InvalidRequest, Unauthorized
from treesearch.models.projects import DEFAULT_PROJECT, KeyRecord
from treesearch.service.projects import AccessScope, ProjectService

TokenKind = Literal["link", "session"]
"""A link's token is seen in terminals and chats, so all it can do is get a browser a session, and not for long."""

LIFETIMES: dict[TokenKind, int] = {"link": 3600, "session": 7 * 86400}

_TOKEN = re.compile(
    r"(?P<claim>(?P<kind>link|session)\.(?P<rights>read|write)\.(?P<expiry>[0-9]{1,12})"
    r"(\.(?P<key_id>[0-9a-f]*)\.(?P<limits>[\w-]+))?)\.[0-9a-f]{32}"
)
_ADVICE = "send a key in X-API-Key: one that you were given, or the server's, which is `api-key` in its data directory"


@dataclass(frozen=True)
class Access:
    kind: str
    read_only: bool
    secret: bytes = field(repr=False)
    """What its tokens are signed with."""
    scope: AccessScope = AccessScope(DEFAULT_PROJECT)  # noqa: RUF009
    key_id: str = ""
    """Empty for the keys in the server's settings."""

    @property
    def server_wide(self) -> bool:
        """Whether it may see to what belongs to no project, such as the hosts."""
        return not (self.key_id or self.scope.limited)

    @property
    def administers(self) -> bool:
        """Whether it may see to every project. A sign-in may not, or it could outlast itself by making a key."""
        return self.server_wide and self.kind == "key" and not self.read_only

    def require_server_wide(self) -> None:
        if not self.server_wide:
            raise Forbidden("this concerns the whole server, so it needs the server's own key")

    def token(self, kind: TokenKind, read_only: bool = False, tree: str | None = None, run: str | None = None) -> str:
        """One with no more rights than its maker. No token can renew itself."""
        if self.kind not in ("key", "link") or self.kind == kind:
            raise Forbidden(f"a {self.kind} token cannot make a {kind} token; use a key")
        rights = "read" if read_only or self.read_only else "write"
        claim = f"{kind}.{rights}.{int(time.time()) + LIFETIMES[kind]}"
        limits = [self.scope.tree or tree, self.scope.run or run]
        if self.key_id or any(limits):
            claim += f".{self.key_id}.{urlsafe_b64encode(json.dumps(limits).encode()).decode().rstrip('=')}"
        return _signed(claim, self.secret)


class Keys:
    def __init__(self, projects: ProjectService, key: str, read_only: Iterable[str] = ()) -> None:
        self._projects = projects
        self._own = Access("key", False, key.encode())
        self._viewers = [Access("key", True, each.strip().encode()) for each in read_only if each.strip()]
        if any(viewer.secret == self._own.secret for viewer in self._viewers):
            raise InvalidRequest("the server's own key is among the read-only keys; give viewers another")

    def require(self, offered: str | None) -> Access:
        """A key that may write, and nothing less."""
        if (access := self.identify(offered)).kind != "key" or access.read_only:
            raise Unauthorized("this route takes neither a read-only key nor a sign-in; send a key that may write")
        return access

    def identify(self, offered: str | None) -> Access:
        for holder in (self._own, *self._viewers):
            if same_secret(offered, holder.secret):
                return holder
        if token := _TOKEN.fullmatch(offered or ""):
            return self._of_token(token)
        return self._of_stored(self._projects.matching_key(offered or ""))

    def _of_stored(self, key: KeyRecord | None) -> Access:
        if not key:
            raise Unauthorized(_ADVICE)
        # From the server's key, so that a copy of the database is not enough to sign with.
        secret = hmac.digest(self._own.secret, f"key {key.id}".encode(), "sha256")
        return Access("key", key.read_only, secret, AccessScope(key.project), key.id)

    def _of_token(self, token: re.Match[str]) -> Access:
        key_id = token["key_id"]
        for holder in [self._of_stored(self._projects.find_key(key_id))] if key_id else [self._own, *self._viewers]:
            if same_secret(token[0], _signed(token["claim"], holder.secret).encode()):
                if int(token["expiry"]) < time.time():
                    raise Unauthorized("this sign-in has expired; use a new link, or a key")
                limits = json.loads(urlsafe_b64decode(f"{token['limits']}==")) if token["limits"] else ()
                scope, read_only = AccessScope(holder.scope.project, *limits), token["rights"] == "read"
                return replace(holder, kind=token["kind"], read_only=holder.read_only or read_only, scope=scope)
        raise Unauthorized(_ADVICE)


def _signed(claim: str, key: bytes) -> str:
    return f"{claim}.{hmac.new(key, f'browser sign-in {claim}'.encode(), 'sha256').hexdigest()[:32]}"


def same_secret(offered: str | None, secret: bytes) -> bool:
    return hmac.compare_digest((offered or "").encode("latin-1", "replace"), secret)
