"""The code interpreter's routes. A context is a process in the guest, so a fork or a restart of the server keeps it."""

import functools
import hashlib
import io
import json
import re
import signal
import uuid
import zipfile
from contextlib import AsyncExitStack, suppress
from importlib import resources
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from api.e2b.common import Body, parse_message
from api.e2b.dataplane.processes import HIDDEN_TAG
from api.e2b.dataplane.session import PortFailed, SandboxSession
from api.exchange import Exchange, raise_on_disconnect
from api.middleware.body import read_body
from storage.concurrency import race
from treesearch.errors import Forbidden, InvalidRequest, NotFound
from treesearch.guest.processes import GuestProcess
from treesearch.models.actions import MAX_OUTPUT
from treesearch.sandboxes import History, RecordedAction

_LANGUAGES = {"python": "python", "python3": "python", "py": "python", "bash": "bash", "sh": "bash"}
_TAG = f"{HIDDEN_TAG}context:"
_MAX_CONTEXTS = 64
_START_TIMEOUT = 300
_LAST_LINE = b'{"type": "end_of_execution"}\n'


class _ContextRequest(Body):
    language: str | None = None
    cwd: str | None = None


class _ExecuteRequest(Body):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str] | None = None


class _CodeContext(BaseModel):
    """The default context of a language has that language as its id."""

    id: str
    language: str
    cwd: str


class _CellRecording:
    """A cell's events, as the result that the sandbox's next node holds."""

    def __init__(self, history: History, action: dict[str, str]) -> None:
        self._history, self._step = history, history.begin(RecordedAction(action))
        self._line = bytearray()
        self._exit_code = 0

    def add_events(self, data: bytes) -> None:
        """The code interpreter's, one JSON object to a line."""
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._add_event(bytes(self._line + end))
            self._line.clear()
        self._line += rest[: max(MAX_OUTPUT - len(self._line), 0)]

    def _add_event(self, line: bytes) -> None:
        if line.startswith(b'{"type": "error"'):
            self._exit_code = 1
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            self._step.truncated = True
            return
        stream, output = "stdout", ""
        match event:
            case {"type": "stdout" | "stderr" as stream, "text": str(output)}:
                pass
            case {"type": "result", "text": str(text)}:
                output = f"{text}\n"
            case {"type": "error", "name": "ExitStatus", "value": str(code)} if code in map(str, range(1, 256)):
                self._exit_code = int(code)
            case {"type": "error", "name": name, "value": value, "traceback": trace}:
                stream, output = "stderr", str(trace or f"{name}: {value}\n")
            case {"type": "end_of_execution"}:
                self._history.end(self._step, self._step.so_far(exit_code=self._exit_code))
        self._step.add(stream, output.encode(errors="replace"))


async def serve(exchange: Exchange, session: SandboxSession) -> None:
    match exchange.method, exchange.scope["path"].split("/")[1:]:
        case "POST", ["execute"]:
            cell = await parse_message(_ExecuteRequest, await read_body(exchange))
            await race(_execute(exchange, session, cell), raise_on_disconnect(exchange))
        case "POST", ["contexts"]:
            request = await parse_message(_ContextRequest, await read_body(exchange))
            if len(await _contexts(session)) >= _MAX_CONTEXTS:
                raise InvalidRequest(f"a sandbox has at most {_MAX_CONTEXTS} contexts; remove some")
            context = await _start(session, uuid.uuid4().hex, _language(request.language), request.cwd)
            await exchange.send_json(context.model_dump())
        case "GET", ["contexts"]:
            contexts = {context.id: context for context in (await _contexts(session)).values()}
            default = _CodeContext(id="python", language="python", cwd=(await session.user()).resolve(""))
            contexts.setdefault("python", default)
            await exchange.send_json([context.model_dump() for context in contexts.values()])
        case "POST", ["contexts", name, "restart"]:
            await _signal(session, name, signal.SIGHUP)
            await exchange.send_json(None)
        case "DELETE", ["contexts", name]:
            for process in await _signal(session, name, signal.SIGTERM):
                async with process.follow(None, deadline=60) as outputs:
                    async for _ in outputs:  # They end when it has exited.
                        pass
            await exchange.send_json(None)
        case "GET", ["health"]:
            await exchange.send_json("OK")
        case _:
            raise NotFound("the code interpreter has no such route")


async def _execute(exchange: Exchange, session: SandboxSession, cell: _ExecuteRequest) -> None:
    if cell.context_id and cell.language:
        raise InvalidRequest("give a context or a language, not both")
    name = cell.context_id or _language(cell.language)
    async with AsyncExitStack() as stack:
        try:
            kernel = await stack.enter_async_context(session.connect(_socket_name(name)))
        except PortFailed:
            if name not in _LANGUAGES.values():
                raise _missing(name) from None
            await _start(session, name, name, None)
            kernel = await stack.enter_async_context(session.connect(_socket_name(name)))
        recording = _CellRecording(session.history, await _as_action(session, name, cell.code))
        await kernel.send(json.dumps({"code": cell.code, "env": cell.env_vars or {}}).encode() + b"\n")
        await exchange.start("application/x-ndjson")
        tail = b""
        while tail != _LAST_LINE:
            if not (data := await kernel.receive()):
                raise PortFailed("the context ended while it ran the code")
            recording.add_events(data)
            tail = (tail + data)[-len(_LAST_LINE) :]
            await exchange.write(data, last=tail == _LAST_LINE)


async def _as_action(session: SandboxSession, name: str, code: str) -> dict[str, str]:
    contexts = {} if name in _LANGUAGES else await _contexts(session)
    language = next((context.language for context in contexts.values() if context.id == name), name)
    return {"session": "shell" if language == "bash" else "python", "input": code, "name": name}


async def _start(session: SandboxSession, name: str, language: str, cwd: str | None) -> _CodeContext:
    user = await session.user()
    context = _CodeContext(id=name, language=language, cwd=user.resolve(cwd or ""))
    # A running kernel imports from its archive as it goes, so one of another release must not take that file's place.
    archive = f"/dev/shm/.treesearch-kernel-{hashlib.sha256(_kernel_zip()).hexdigest()[:16]}.zip"
    await session.guest.files.write(archive, _kernel_zip(), user="root")
    argv, tag = ["python3", archive, _socket_name(name), language], _TAG + context.model_dump_json()
    try:
        process = await session.guest.processes.start(argv, user=user.user, cwd=context.cwd, env=session.env, tag=tag)
    except (NotFound, Forbidden) as error:
        raise InvalidRequest(f"a context needs python3 and a folder that it can enter: {error}") from error
    printed = b""
    async with process.follow(deadline=_START_TIMEOUT) as outputs:
        async for output in outputs:
            if b"ready\n" in (printed := (printed + output.data)[-2000:]):
                return context
    raise InvalidRequest(f"the context needs Python 3.8 or later, and failed: {printed.decode(errors='replace')}")


async def _contexts(session: SandboxSession) -> dict[int, _CodeContext]:
    """By pid."""
    found = {}
    for process in await session.guest.processes.running():
        if process.tag and process.tag.startswith(_TAG):
            with suppress(ValidationError):
                found[process.pid] = _CodeContext.model_validate_json(process.tag.removeprefix(_TAG))
    return found


async def _signal(session: SandboxSession, name: str, number: int) -> list[GuestProcess]:
    pids = [pid for pid, context in (await _contexts(session)).items() if context.id == name]
    if not pids and name != "python":  # That one is always listed, though it starts only when it is needed.
        raise _missing(name)
    processes = list(map(session.guest.processes.get, pids))
    for process in processes:
        await process.signal(number)
    return processes


def _language(given: str | None) -> str:
    if language := _LANGUAGES.get((given or "python").lower()):
        return language
    raise InvalidRequest(f"this server runs python and bash, not {(given or '')[:40]!r}; use a command for that")


def _socket_name(name: str) -> str:
    if not re.fullmatch("[a-z0-9]{1,32}", name):
        raise _missing(name)
    return f"treesearch-context-{name}"


def _missing(name: str) -> NotFound:
    return NotFound(f"there is no context {name[:64]!r}")


@functools.cache
def _kernel_zip() -> bytes:
    """A `ZipInfo` has a fixed date, so the bytes change only with the source."""
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
        files.writestr(zipfile.ZipInfo("__main__.py"), "from treesearch_kernel.supervisor import main\nmain()")
        for source in resources.files("envd.payloads.code_interpreter").iterdir():
            if source.name.endswith(".py"):
                files.writestr(zipfile.ZipInfo(f"treesearch_kernel/{source.name}"), source.read_bytes())
    return archive.getvalue()
