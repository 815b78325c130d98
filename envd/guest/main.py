"""Where the kernel starts envd."""

import ctypes
import gc

# Importing a module registers its operations.
from envd.guest import (  # noqa: F401
    background,
    boot,
    children,
    commands,
    extents,
    files,
    grader_paths,
    listeners,
    loop,
    network,
    reclaim,
    scan,
    sessions,
    shortcut,
    system,
    transport,
    tunnels,
    unpack,
    uploads,
    watchers,
)
from envd.guest.server import Dispatcher


def main() -> None:
    library = ctypes.CDLL(shortcut.LIBRARY)
    boot.prepare_guest()
    network.bring_up()
    signals = children.start_reaping()
    serial = transport.serve(server := Dispatcher(system.Entropy()))
    stand_in = shortcut.Shortcut(library, serial, server, signals).wait if serial else lambda _: False
    # A collection writes to every object that it visits, and each page written goes into the next snapshot.
    gc.collect()
    gc.freeze()
    loop.run(stand_in)
