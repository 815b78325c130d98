"""Where the kernel starts envd."""

import gc

# Importing a module registers its operations.
from envd.guest import (  # noqa: F401
    agents,
    background,
    boot,
    children,
    commands,
    files,
    grader_paths,
    gvisor,
    inodes,
    kernel,
    listeners,
    loop,
    network,
    oom,
    overlay,
    resources,
    scan,
    sessions,
    transport,
    tunnels,
    unpack,
    uploads,
    watchers,
)
from envd.guest.server import Dispatcher


def main() -> None:
    if kernel.GVISOR:
        transport.PipeTransport(*gvisor.prepare_guest(), Dispatcher())
    else:
        boot.prepare_guest()
        network.bring_up()
        transport.serve(Dispatcher())
    children.start_reaping()
    # A collection writes to every object that it visits, and each page written goes into the next snapshot.
    gc.collect()
    gc.freeze()
    loop.run()
