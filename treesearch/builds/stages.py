"""Carrying out a plan's stages, each only if something needs it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

from storage.concurrency import in_thread
from storage.oci.references import canonical
from storage.oci.tars import reading, rooted
from treesearch.builds import plan, pull
from treesearch.builds.commands import LoggedProcess
from treesearch.builds.copy import TarFiles, copy_in, copy_out, owner_of
from treesearch.builds.plan import BaseImage, CopyStep, DeferredStep, RunStep, Stage, Step
from treesearch.builds.session import BuildSession, Work
from treesearch.builds.startup import Startup
from treesearch.errors import BuildFailed, InvalidRequest, NotFound, TreesearchError
from treesearch.guest.client import GuestClient
from treesearch.lineage.templates import HIDDEN, TemplateRow, TemplateTable
from treesearch.models.templates import ImageSettings, Options
from vmm.machine import MachineConfig

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OFFLINE = (
    "\nThe step had no network. If it needs one, start the server with TREESEARCH_NETWORK=true and leave `network` on;"
    " or else download its files yourself and COPY them in."
)


@dataclass
class StageState:
    """A stage, as far as it has come."""

    node: str
    machine: MachineConfig
    config: ImageSettings
    source: str
    startup: Startup = field(default_factory=Startup)
    """That of the template that it began with."""
    args: dict[str, str] = field(default_factory=dict)
    has_cmd: bool = False


class Stages:
    def __init__(self, session: BuildSession, stages: Sequence[Stage], context: Path | None) -> None:
        self._session, self._stages, self._context = session, stages, context
        self._done: dict[int, StageState] = {}
        self._files: dict[Path, TarFiles] = {}

    async def build(self, index: int) -> StageState:
        if index not in self._done:
            stage = self._stages[index]
            self._session.log(f"FROM {stage.base}")
            state = await self._base(stage.base, index, takes_login=index == self._main())
            for step in stage.steps:
                self._session.log(title := _title(step))
                try:
                    with pull.translating(), reading("a source"):
                        variables = {"PATH": _PATH} | state.args | state.config.env
                        resolved = step.step(variables) if isinstance(step, DeferredStep) else step
                        await self._apply(state, resolved, index)
                except TreesearchError as error:
                    kind = BuildFailed if type(error) in (InvalidRequest, NotFound) else type(error)
                    raise kind(f"{title}: {error}") from error
            self._done[index] = state
        return self._done[index]

    async def _base(self, base: str | BaseImage, before: int, takes_login: bool = False) -> StageState:
        session = self._session
        if isinstance(base, str):
            for index in reversed(range(before)):
                if self._is_called(index, base):
                    earlier = await self.build(index)
                    return replace(earlier, config=earlier.config.model_copy(deep=True), has_cmd=False)
            if base == "scratch":
                machine = session.with_options(MachineConfig())
                return StageState(await session.blank(machine), machine, ImageSettings(), base)
        if template := template_for(session.context.lineage.templates, session.project, base, session.options):
            if template.name != base:
                session.log(f"The template {template.name} stands in for this image")
            machine, known = session.with_options(template.manifest.machine_config), template.metadata
            startup = Startup(known.get("start"), known.get("ready"), known.get("command"))
            node = await session.of_template(template, machine)
            return StageState(node, machine, ImageSettings(**known), template.name, startup)
        image = BaseImage(base) if isinstance(base, str) else base
        return StageState(*await pull.pull(session, image, takes_login), str(image))

    def _is_called(self, index: int, name: str | BaseImage) -> bool:
        return isinstance(name, str) and name.lower() in (str(index), self._stages[index].name)

    def _main(self) -> int:
        """The stage whose base the last one descends from."""
        index = len(self._stages) - 1
        for earlier in reversed(range(index)):
            if self._is_called(earlier, self._stages[index].base):
                index = earlier
        return index

    async def _apply(self, state: StageState, step: Step, index: int) -> None:
        config = state.config
        match step:
            case plan.Env(values):
                config.env = config.env | values
            case plan.Arg(values):
                state.args = state.args | values
            case plan.User(user):
                config.user = user
            case plan.Cmd(argv):
                config.cmd, state.has_cmd = argv, True
            case plan.Entrypoint(argv):
                config.entrypoint, config.cmd = argv, config.cmd if state.has_cmd else []
            case plan.Workdir(path):
                config.workdir = rooted(path, config.workdir)
                await self._step(state, ("workdir", config.workdir, config.user), partial(make_workdir, config=config))
            case plan.Note(text):
                self._session.log(text)
            case plan.MountPoints(paths):
                self._session.log("passed over but for making its folders, since the whole disk forks with a node")
                await self._step(state, ("folders", paths), lambda guest: _make_folders(guest, "/", paths, None))
            case plan.RunStep():
                await self._run(state, step)
            case plan.CopyStep():
                await self._copy(state, step, index)

    async def _run(self, state: StageState, step: RunStep) -> None:
        session, config = self._session, state.config
        workdir, user = config.workdir or "/", step.user or config.user
        where = {"env": state.args | config.env, "cwd": workdir, "user": user}
        network = None if step.offline else session.network
        if folders := ", ".join(step.folders):
            session.log(f"--mount is passed over, so what is written to {folders} stays in the template")

        async def work(guest: GuestClient) -> None:
            await make_workdir(guest, config)
            await _make_folders(guest, workdir, step.folders, user)
            hint = "" if network or step.offline else _OFFLINE
            await LoggedProcess(guest, session.log).run(step.command, session.options.timeout, hint, **where)

        await self._step(state, ("run", step.command, where, network, *step.folders), work, online=bool(network))

    async def _copy(self, state: StageState, step: CopyStep, index: int) -> None:
        session, workdir = self._session, state.config.workdir or "/"
        placing = workdir, step.destination, step.owner, step.mode, step.extract
        with session.scratch() as source_file, session.scratch() as nested_file:
            if isinstance(step.origin, str):
                if any(self._is_called(at, step.origin) for at in range(index, len(self._stages))):
                    raise InvalidRequest(f"{step.origin} is not an earlier stage")
                other = await self._base(step.origin, index)
                what: object = "from", other.node, step.sources, placing
                if not session.options.no_cache and (cached := session.cached(state.node, what)):
                    state.node = cached
                    return
                async with session.guest(other.node, other.machine, only_disk=True) as guest:
                    files, sources = await copy_out(guest, step.sources, source_file)
            else:
                files = await self._open(step.origin or self._context, source_file)
                sources = await in_thread(files.match, step.sources)
                what = "copy", await in_thread(files.fingerprint, sources), sources, placing
            await self._step(state, what, lambda guest: copy_in(guest, files, sources, step, workdir, nested_file))

    async def _open(self, origin: Path | dict[str, str] | None, scratch: IO[bytes]) -> TarFiles:
        if origin is None:
            raise InvalidRequest("the build has no context to copy from")
        if isinstance(origin, dict):
            return TarFiles.of(origin, scratch)
        if origin not in self._files:
            with reading("the context"):
                self._files[origin] = await in_thread(TarFiles.of, origin, self._session.scratch())
        return self._files[origin]

    async def _step(self, state: StageState, what: object, work: Work, online: bool = False) -> None:
        session = self._session
        state.node = await session.step(state.node, state.machine, what, work, session.options.no_cache, online)


def template_for(templates: TemplateTable, project: str, base: str | BaseImage, options: Options) -> TemplateRow | None:
    """The template that `base` means. One may stand in for an image, so that a server needs no registry.

    A pull takes one only if it is `cached`, and never the one that it is making.
    """
    if isinstance(base, BaseImage) and (base.archive or not options.cached):
        return None
    name = base if isinstance(base, str) else base.reference or ""
    if name.startswith((HIDDEN, "docker://")):
        return None
    if (isinstance(base, str) or name != options.name) and (template := templates.find(name, project)):
        return template
    for other in templates.names(project):
        qualified = ":" in other or "/" in other  # Whoever calls a template `python` does not mean `python:latest`.
        if qualified and other != options.name and canonical(other) == canonical(name):
            return templates.find(other, project)
    return None


async def make_workdir(guest: GuestClient, config: ImageSettings) -> None:
    """Make the working folder, for the user, if the image lacks it."""
    await _make_folders(guest, "/", [config.workdir] if config.workdir else [], config.user)


async def _make_folders(guest: GuestClient, workdir: str, paths: list[str], user: str | None) -> None:
    for path in (rooted(each, workdir) for each in paths):
        if not await guest.files.is_folder(path):
            owner = await owner_of(guest, user or "root")
            await guest.disk.unpack([["parents", path, *owner]])


def _title(step: Step | DeferredStep) -> str:
    if isinstance(step, DeferredStep):
        text = step.title
    elif isinstance(step, CopyStep):
        text = " ".join(["COPY", *step.sources, step.destination])
    else:
        subject = next(iter(vars(step).values()))
        instruction = type(step).__name__.removesuffix("Step").upper()
        text = f"{instruction} {subject if isinstance(subject, str) else ' '.join(subject)}"
    line = " ".join(text[:2000].split())
    return line if len(line) <= 200 else f"{line[:199]}…"
