"""Where one image may come from, in order: each mirror and then its registry, with each login that applies."""

import asyncio
import functools
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from storage.concurrency import in_thread
from storage.oci import errors as oci
from storage.oci.images import Descriptor
from storage.oci.references import Reference, parse_mirrors, registry_name
from storage.oci.registry import Registry, RegistryAccess, RegistryBlob
from treesearch import docker_config, errors
from treesearch.builds.plan import Log
from treesearch.builds.session import BuildSession
from treesearch.models.templates import Login, Options

T = TypeVar("T")

ANYONE = ""
"""The `login_hash` of a caller with no login."""
_RETRY_SECONDS = 180
_MIRROR_RETRY_SECONDS = 10
_TELL_EVERY = 10


@dataclass(frozen=True)
class ImageSource:
    registry: Registry
    is_mirror: bool
    login_hash: str
    """Stands for its login wherever that has to be recognized later."""

    def access_for(self, layer: Descriptor) -> RegistryAccess:
        """For a layer that stays in the registry. It blocks.

        It is tried first, since older templates will read the layer by it too. A login may expire, so it is left out
        if the layer can be read without it.
        """

        def tried(access: RegistryAccess) -> RegistryAccess:
            RegistryBlob(access, layer.digest, layer.size).read(0, min(layer.size, 1))
            return access

        if (access := self.registry.access).username is not None:
            with suppress(oci.ImageError):
                return tried(replace(access, username=None, password=None))
        return tried(access)


class ImageSources:
    def __init__(self, sources: list[ImageSource], log: Log) -> None:
        self._sources, self._log = sources, log
        self.login_hashes = {ANYONE, *(source.login_hash for source in sources)}

    @classmethod
    async def of(cls, session: BuildSession, reference: Reference, takes_login: bool) -> "ImageSources":
        """For use by the calling task. Nothing is contacted yet."""
        settings, salt = session.context.settings, session.context.lineage.replication.server
        mirrored = [
            (mirror.address, mirror.prefix + reference.repository, True)
            for mirror in parse_mirrors(settings.registry_mirrors)
            if mirror.of == reference.registry
        ]
        loop = asyncio.get_running_loop()

        def tell(line: str) -> None:
            loop.call_soon_threadsafe(session.log, line)

        pause = functools.partial(_pause, asyncio.current_task(), tell)

        def listed() -> Iterator[ImageSource]:
            if settings.docker_config and not settings.docker_config.exists():
                tell(f"There is no {settings.docker_config}, which the server's docker_config setting names")
            for address, repository, is_mirror in [*mirrored, (reference.registry, reference.repository, False)]:
                shared = docker_config.logins(settings.docker_config, [address], tell) if settings.docker_config else []
                for login in logins_for(address, session.options, shared, takes_login and not is_mirror):
                    access = RegistryAccess(address, repository, *(login.username, login.password) if login else ())
                    registry = Registry(access, pause, _MIRROR_RETRY_SECONDS if is_mirror else _RETRY_SECONDS)
                    login_hash = _hash(salt, address, login.username, login.password) if login else ANYONE
                    yield ImageSource(registry, is_mirror, login_hash)

        return cls(await in_thread(lambda: list(listed())), session.log)

    async def first(self, work: Callable[[ImageSource], Awaitable[T]]) -> T:
        """A mirror that fails, or a saved login that is refused, is not tried again."""
        refusal = None
        while self._sources[1:]:
            source = self._sources[0]
            try:
                return await work(source)
            except (oci.ImageError, errors.Unreachable, errors.Damaged) as error:
                if not (source.is_mirror or isinstance(error, oci.Denied)):
                    raise
                refusal = refusal or (None if source.is_mirror else error)
                self._log(f"Going on without {'a mirror' if source.is_mirror else 'a saved login'}: {error}")
            self._sources.pop(0).registry.close()
        try:
            return await work(self._sources[0])
        except oci.Denied as error:
            raise refusal or error from None

    def close(self) -> None:
        for source in self._sources:
            source.registry.close()


def logins_for(address: str, options: Options, shared: list[Login], takes_login: bool) -> list[Login | None]:
    """A password goes to one registry alone. One that was only found may be stale, so it is tried and then left out."""

    def names_it(login: Login) -> bool:
        return registry_name(login.registry or "") == registry_name(address)

    if options.login and (names_it(options.login) if options.login.registry else takes_login):
        return [options.login]
    return [*filter(names_it, [*options.saved_logins, *shared]), None]


@functools.lru_cache(64)
def _hash(salt: str, *login: str) -> str:
    """It is stored, so it is made as the hash of a password is."""
    return hashlib.scrypt(ascii(login).encode(), salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=32).hex()


def _pause(task: "asyncio.Task[object] | None", tell: Callable[[str], object], seconds: float, why: str) -> None:
    """In a thread, which a cancelled build waits for."""
    end, told = time.monotonic() + seconds, float("inf")
    while (left := end - time.monotonic()) > 0:
        if task and task.cancelling():
            raise oci.RegistryUnavailable("the pull was cancelled")
        if told - left >= _TELL_EVERY:
            tell(f"{why}; trying again in {(told := left):.0f} s")
        time.sleep(min(left, 0.1))
