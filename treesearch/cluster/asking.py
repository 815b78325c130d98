"""Asking the other hosts' actors for blobs, on behalf of `storage.peers`. It all blocks."""

from contextlib import suppress
from typing import Any

import ray

from storage.errors import Unavailable

_NEAR = 4
_FIND_SECONDS, _READ_SECONDS = 5, 60


class Asking:
    def __init__(self, own: str | None = None) -> None:
        self._own = own
        self._near: list[str] = []
        self._actors: dict[str, Any] = {}

    def __call__(self, question: str, *arguments: Any) -> Any:
        return getattr(self, question)(*arguments)

    def introduce(self, hosts: list[str]) -> None:
        """These are asked first from now on. Asking all of them for every layer would not scale."""
        self._near = [host for host in dict.fromkeys(hosts + self._near) if host != self._own][:_NEAR]

    def find(self, digest: str, everyone: bool) -> list[tuple[str, str, int]]:
        asked, found, silent = {}, [], []
        for host in set(ray.util.list_named_actors()) - {self._own} if everyone else self._near:
            with suppress(ValueError):  # It has left the cluster.
                asked[host] = self._actor(host).offer.remote(digest)
        if asked:
            ray.wait(list(asked.values()), num_returns=len(asked), timeout=_FIND_SECONDS)
        for host, reply in asked.items():
            try:
                if copy := ray.get(reply, timeout=0):
                    found.append((host, copy[0], copy[1]))
            except ray.exceptions.RayError:
                silent.append(host)
                self._shun(host)
        if everyone and silent and not found:
            raise Unavailable(f"host {silent[0]} may have layer sha256:{digest}, but does not answer")
        return found

    def read(self, host: str, digest: str, offset: int, length: int) -> Any:
        try:
            return ray.get(self._actor(host).lend.remote(digest, offset, length), timeout=_READ_SECONDS)
        except (ray.exceptions.RayError, ValueError) as error:
            self._shun(host)
            raise FileNotFoundError(digest) from error

    def _actor(self, host: str) -> Any:
        return self._actors.get(host) or self._actors.setdefault(host, ray.get_actor(host))

    def _shun(self, host: str) -> None:
        self._actors.pop(host, None)
        self._near = [each for each in self._near if each != host]
