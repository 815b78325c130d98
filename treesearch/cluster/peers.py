"""Asking the other hosts' actors for blobs, on behalf of `storage.remote.sources`. It all blocks."""

import time
from contextlib import suppress
from typing import Any

import ray

from storage.errors import Unavailable

_NEAR = 4
_ANSWER_SECONDS, _LAST_RESORT_SECONDS, _AVOID_SECONDS = 5, 60, 60
_SLOWEST_BYTES_A_SECOND = 1 << 20


class PeerClient:
    def __init__(self, own: str | None = None) -> None:
        self._own = own
        self._near: list[str] = []
        self._actors: dict[str, Any] = {}
        self._avoided: dict[str, float] = {}
        """Until when. The API server may reach a host that this one cannot, and go on recommending it."""

    def __call__(self, question: str, *arguments: Any) -> Any:
        return getattr(self, question)(*arguments)

    def set_peers(self, hosts: list[str]) -> None:
        """These are asked first from now on. Asking all of them for every layer would not scale."""
        hosts = [host for host in hosts if host != self._own and self._avoided.get(host, 0) < time.monotonic()]
        self._near = list(dict.fromkeys(hosts + self._near))[:_NEAR]

    def find(self, digest: str, everyone: bool) -> list[tuple[str, str, int]]:
        asked, found, silent = {}, [], []
        try:
            for host in set(ray.util.list_named_actors()) - {self._own} if everyone else self._near:
                with suppress(ValueError):  # It has left the cluster.
                    asked[host] = self._actor(host).stat_blob.remote(digest)
        except ray.exceptions.RayError as error:
            raise Unavailable(f"a host may have layer sha256:{digest}, but Ray's head does not answer") from error
        if asked:
            ray.wait(list(asked.values()), num_returns=len(asked), timeout=_ANSWER_SECONDS)
        for host, reply in asked.items():
            try:
                if copy := ray.get(reply, timeout=0):
                    found.append((host, copy[0], copy[1]))
            except ray.exceptions.RayError:
                silent.append(host)
                self._avoid(host)
        if everyone and silent and not found:
            raise _silence(silent[0], digest)
        return found

    def read(self, host: str, digest: str, offset: int, length: int, everyone: bool) -> Any:
        # A guest's command may be waiting for this read, so a host is soon passed over if there is anywhere else to go.
        seconds = (_LAST_RESORT_SECONDS if everyone else _ANSWER_SECONDS) + length / _SLOWEST_BYTES_A_SECOND
        if not everyone and self._avoided.get(host, 0) > time.monotonic():
            raise FileNotFoundError(digest)
        try:
            return ray.get(self._actor(host).read_blob.remote(digest, offset, length), timeout=seconds)
        except (ray.exceptions.RayTaskError, ValueError) as error:  # Its copy has gone, or it has left the cluster.
            raise FileNotFoundError(digest) from error
        except ray.exceptions.RayError as error:
            self._avoid(host)
            raise _silence(host, digest) if everyone else FileNotFoundError(digest) from error

    def _actor(self, host: str) -> Any:
        return self._actors.get(host) or self._actors.setdefault(host, ray.get_actor(host))

    def _avoid(self, host: str) -> None:
        self._actors.pop(host, None)
        self._near = [each for each in self._near if each != host]
        self._avoided[host] = time.monotonic() + _AVOID_SECONDS


def _silence(host: str, digest: str) -> Unavailable:
    return Unavailable(f"host {host} may have layer sha256:{digest}, but does not answer")
