"""A template's form for another runtime: a guest with the template's files, in which its start-up has run again.

A form is made when a tree first needs it, and is then kept for as long as its template has its name.
"""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from storage.concurrency import uncancellable
from treesearch.builds.finish import start_up
from treesearch.builds.plan import Log
from treesearch.builds.shared import SharedWork
from treesearch.builds.startup import Startup
from treesearch.context import Context, outcome
from treesearch.errors import Cancelled, NodePruned, NotFound, TreesearchError
from treesearch.lineage.templates import TemplateRow
from treesearch.models.network import Network
from treesearch.models.templates import ImageSettings, Options
from treesearch.vm_queue import Ticket
from treesearch.worker import Feature
from vmm.manifest import Manifest

log = logging.getLogger(__name__)


@dataclass
class _Making:
    """One form in the making, and the logs of those who wait for it."""

    title: str
    logs: list[Log] = field(default_factory=list)
    task: asyncio.Task[TreesearchError | None] = field(init=False)

    def tell(self, line: str) -> None:
        for each in self.logs:
            each(line)


class TemplateForms:
    def __init__(self, context: Context, shared: SharedWork, deletion_lock: asyncio.Lock) -> None:
        self._context, self._shared, self._deletion_lock = context, shared, deletion_lock
        self._lineage, self._templates = context.lineage, context.lineage.templates
        self._vms, self._blobs = context.worker.vms, context.worker.blobs
        self._making: dict[tuple[str, str], _Making] = {}

    def runtime_for(self, template: TemplateRow, asked: str | None) -> str:
        """One that was saved from a node is there for its running processes, which only its own runtime has."""
        return asked or (template.manifest.runtime if template.is_of_node else self._context.settings.runtime)

    async def prepare(
        self, project: str, name: str, asked: str | None, on_log: Log | None = None, needs: Iterable[Feature] = ()
    ) -> None:
        """Wait until the template has a form that can be restored. If this is cancelled, the making goes on."""
        template = self._templates.get(name, project)
        self._vms.require_features(runtime := self.runtime_for(template, asked), needs)
        if runtime == template.manifest.runtime:
            return
        form = self._templates.form(template, runtime)
        if form and await self._vms.can_restore(form.manifest):
            return
        if not (making := self._making.get((template.id, runtime))):
            if self._templates.form(template, runtime) != form:  # Another caller has just had it made.
                return
            making = self._start(template, runtime)
        logs = [on_log] if on_log else []
        for each in logs:
            each(making.title)
        making.logs += logs
        try:
            await asyncio.wait([making.task])
        finally:
            making.logs = [each for each in making.logs if each not in logs]
        if making.task.cancelled():
            raise Cancelled("the server is stopping; try again later")
        if self._templates.get(name, project).id != template.id:  # It was rebuilt meanwhile.
            return await self.prepare(project, name, asked, on_log, needs)
        if failure := making.task.result():
            message = f"the template {name!r} could not be prepared for {runtime}: {failure.message}"
            raise TreesearchError.from_json(failure.to_json() | {"message": message})

    def find(self, template: TemplateRow, asked: str | None) -> TemplateRow | None:
        """What a new tree starts from. After `prepare`, it is missing only if the template has changed since."""
        runtime = self.runtime_for(template, asked)
        return template if runtime == template.manifest.runtime else self._templates.form(template, runtime)

    def _start(self, template: TemplateRow, runtime: str) -> _Making:
        self._vms.require_features(template.manifest.runtime, ["build"])
        making = self._making[template.id, runtime] = _Making(f"Preparing {template.name} for {runtime}, once")
        log.info("%s", making.title)

        async def make() -> None:
            try:
                await self._make(template, runtime, making.tell)
            finally:
                del self._making[template.id, runtime]

        making.task = self._context.background.start(outcome(make(), "preparing a template"))
        return making

    async def _make(self, template: TemplateRow, runtime: str, on_log: Log) -> None:
        known, project, machine = template.metadata, template.project, template.manifest.machine_config
        config = ImageSettings(**known | {"user": known.get("start_user", known.get("user"))})
        startup = Startup(known.get("start"), known.get("ready"), known.get("command"))
        chosen = {key: known[key] for key in ("user", "folders", "ready_timeout") if known.get(key)}
        options = Options(name=template.name, **chosen)
        # A node's template has its tree's metadata, which may have come in an archive, and so grants no network.
        online = self._context.settings.network and not template.is_of_node and known.get("start_network")
        self._context.bytes.require_quota(project)

        async def save(vm: str) -> None:
            capture = await self._vms.capture(vm, resume=False)

            def record() -> None:
                self._templates.add_form(template, capture.manifest, capture.blobs, capture.size.stored)
                self._context.bytes.require_quota(project, 0)

            await self._shared.commit(capture, record)

        async with self._context.queue.holding(Ticket(project or None)), AsyncExitStack() as held:
            files = await self._files(template, held)
            on_log("Making its root image")
            vm = await self._vms.boot(files, machine, Network(**online) if online else None, runtime)
            async with self._context.closing_vm(vm) as guest:
                await self._vms.allow(guest.vm, self._context.bytes.of_project(project))
                await start_up(self._vms, guest, config, startup, options, on_log)
                await uncancellable(save(guest.vm))

    async def _files(self, template: TemplateRow, held: AsyncExitStack) -> Manifest:
        """A snapshot with the template's files on a clean disk, which stays whole while it is `held`."""
        if template.node and not template.is_of_node:  # Its build's last step has nothing that `start` left behind.
            with suppress(NotFound, NodePruned):
                return held.enter_context(self._context.protect(template.node))
        async with self._deletion_lock:
            self._templates.require_current(template)
            pin = await self._blobs.pin(await self._blobs.needed([template.manifest]))
            held.push_async_callback(self._blobs.release, pin)
        async with self._context.open_vm(template.manifest) as guest:
            await guest.disk.seal()
            sealed = await self._vms.capture_disk(guest.vm, template.manifest)
            held.push_async_callback(self._blobs.release, sealed.pin, abandon=True)
        return sealed.manifest
