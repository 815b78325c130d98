"""nftables through its library, which spares a process for each change and lets a table die with its owner."""

import ctypes
import threading
from functools import cache

from vmm.machine import MachineError

_lock = threading.Lock()  # The library has global state.


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError as error:
        raise MachineError("libnftables is missing; install the package nftables") from error
    library.nft_ctx_new.restype = ctypes.c_void_p
    library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return library


class Nftables:
    """Bound for good to the namespace of the thread that makes it. Every call blocks."""

    def __init__(self) -> None:
        with _lock:
            self._context = ctypes.c_void_p(_library().nft_ctx_new(0))
            _library().nft_ctx_buffer_error(self._context)

    def run(self, script: str) -> None:
        """All of it takes effect at once, or none."""
        with _lock:
            if _library().nft_run_cmd_from_buffer(self._context, script.encode()):
                said = _library().nft_ctx_get_error_buffer(self._context).decode(errors="replace").strip()
                raise MachineError(f"nftables refused the rules: {said[:500]}")

    def close(self) -> None:
        with _lock:
            _library().nft_ctx_free(self._context)
