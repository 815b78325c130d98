"""The end of a build: mount the last stage's disk, start what the template runs, and capture the whole guest."""

from functools import partial
from typing import Any

from storage.concurrency import uncancellable
from storage.oci.tars import rooted
from treesearch.builds.plan import Log
from treesearch.builds.session import BuildSession, digest
from treesearch.builds.stages import StageState, make_workdir
from treesearch.builds.startup import Startup
from treesearch.guest.client import GuestClient
from treesearch.models.actions import Run
from treesearch.models.templates import ImageSettings, Options
from treesearch.worker import VmManager

# Every fork then finds these programs in its page cache. An image may have none of them.
_WARM_UP = Run(run="ls / | cat; bash -c true; python3 -IBc 'import json, os, re'", cwd="/")


async def save_template(session: BuildSession, state: StageState, metadata: dict[str, Any]) -> None:
    options, config = session.options, state.config
    project, templates = session.project, session.context.lineage.templates
    config.env = config.env | options.env
    if options.workdir:
        config.workdir = rooted(options.workdir, config.workdir)
    chosen = Startup(options.start, options.ready, options.command)
    startup = chosen if chosen != Startup() else state.startup
    known = config.model_dump() | {"source": state.source, "start": startup.line(config), "ready": startup.ready}
    known |= {"metadata": metadata, "programs": options.programs}
    known |= {name: value for name, value in (("command", startup.command), ("cached", options.cached)) if value}
    known |= options.model_dump(include={"user", "folders"}, exclude_defaults=True)
    version = digest(state.node, (await session.bare(state.machine)).state, known)

    async def save(vm: str) -> None:
        capture = await session.context.worker.vms.capture(vm, resume=False)
        stored = known | {"steps": session.steps, "start_user": config.user, "ready_timeout": options.ready_timeout}
        stored["start_network"] = session.network.model_dump() if session.network and startup != Startup() else None
        add = partial(templates.add, metadata=stored, project=project, node=state.node, stored=capture.size.stored)

        def record() -> None:
            add(options.name, version, capture.manifest, capture.blobs)
            session.context.bytes.require_quota(project, 0)  # Only now, since it may have replaced another.

        await session.shared.commit(capture, record)

    async with session.exclusive((options.name, version)):
        if not options.no_cache and (found := templates.find(options.name, project)) and found.version == version:
            return session.log(f"{options.name} is up to date")
        async with session.guest(state.node, state.machine, online=startup != Startup()) as guest:
            await start_up(session.context.worker.vms, guest, config, startup, options, session.log)
            await uncancellable(save(guest.vm))


async def start_up(
    vms: VmManager, guest: GuestClient, config: ImageSettings, startup: Startup, options: Options, log: Log
) -> None:
    """Bring a guest that has only the template's files to the state that trees start from."""
    await make_workdir(guest, config)
    await guest.configure(config.env, config.workdir, config.user)
    for folder in map(rooted, options.folders):
        await guest.disk.unpack([["parents", folder, 0, 0]])
        await guest.files.place(folder.encode(), mode=0o777, owner=0, group=0)
    await startup.run(guest, config, options.ready_timeout, log)
    if options.user:
        await guest.account(options.user)  # An unknown one fails the build.
        await guest.configure(config.env, config.workdir, options.user)
    log(f"Saving {options.name}")
    await guest.run(_WARM_UP)
    await vms.settle(guest.vm)
