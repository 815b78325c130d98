"""The one place where the errors of the packages below become the service's."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from envd.features import Outdated
from envd.protocol import Disconnected, Refused
from storage.errors import BrokenBlob, Misconfigured, NewerFormat, StorageError, Unavailable, Unconditional
from storage.space import is_disk_full
from treesearch import errors, shells
from vmm import pool
from vmm.bootimage import BuildError
from vmm.machine import MachineError, MachineGone, MachineStalled
from vmm.monitors import installed
from vmm.network.policy import NetworkOff
from vmm.runtime import Unsupported

T = TypeVar("T")

_REFUSALS: dict[str, type[errors.TreesearchError]] = {
    "ENOENT": errors.NotFound,
    "ESRCH": errors.NotFound,
    "EEXIST": errors.Conflict,
    "EACCES": errors.Forbidden,
    "EPERM": errors.Forbidden,
    "ENOSPC": errors.NoSpace,
}
_REBUILD = (
    "A node keeps the envd that its template was made with. Make the template again with `treesearch build` or "
    "`treesearch pull` (the server renews `base` itself), and start a new tree from it"
)


class ServerFull(errors.NoSpace):
    """The disk that is full is the server's, so no guest is to be judged by it."""


class RepositoryRefused(errors.Unreachable):
    """Waiting will not help: a setting is wrong."""


class RepositoryReadOnly(RepositoryRefused):
    """It lacks conditional writes, so this server only reads it."""


@contextmanager
def translating() -> Iterator[None]:
    try:
        yield
    except Outdated as error:
        raise errors.Incompatible(f"{error}. {_REBUILD}") from error
    except Refused as error:
        too_long = error.code == "E2BIG" and not error.message.endswith(" entries")  # A listing has its own limit.
        advice = f": {shells.TOO_LONG}" if too_long else ""
        raise _REFUSALS.get(error.code, errors.InvalidRequest)(f"{error}{advice}") from error
    except (Disconnected, MachineGone) as error:
        raise errors.GuestDied(f"the guest died: {error}") from error
    except installed.CannotRestore as error:
        raise errors.Incompatible(f"this host cannot restore the snapshot: {error}") from error
    except (NewerFormat, Unsupported) as error:
        raise errors.Incompatible(str(error)) from error
    except NetworkOff as error:
        raise errors.InvalidRequest(str(error)) from error
    except pool.PoolFull as error:
        raise errors.Busy(str(error)) from error
    except Unconditional as error:
        raise RepositoryReadOnly(str(error)) from error
    except Misconfigured as error:
        raise RepositoryRefused(str(error)) from error
    except (Unavailable, MachineStalled) as error:
        raise errors.Unreachable(str(error)) from error
    except BrokenBlob as error:
        raise errors.Damaged(f"{error}; `treesearch check` lists the nodes that need it") from error
    except (StorageError, MachineError, BuildError, OSError) as error:
        if is_disk_full(error):
            raise ServerFull("the server's disk is full, or nearly; prune some nodes or make room") from error
        raise errors.TreesearchError(str(error)) from error


def translated(cls: type[T]) -> type[T]:
    """Runs each public coroutine of a class under `translating`."""

    def wrap(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        @functools.wraps(method)
        async def wrapper(*arguments: Any, **options: Any) -> Any:
            with translating():
                return await method(*arguments, **options)

        return wrapper

    for name, method in inspect.getmembers(cls, inspect.iscoroutinefunction):
        if not name.startswith("_"):
            setattr(cls, name, wrap(method))
    return cls
