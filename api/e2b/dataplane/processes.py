"""envd's `process.Process` service: commands and terminals."""

import signal
from base64 import b64encode
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from api.e2b.common import Body, Json
from api.e2b.dataplane.connect_rpc import RpcCall, RpcService
from api.e2b.dataplane.exchange import parse
from api.e2b.dataplane.session import SandboxSession, is_running
from storage.concurrency import alongside
from treesearch.errors import Forbidden, GuestDied, InvalidRequest, NotFound
from treesearch.sandboxes import RecordedAction
from treesearch.sandboxes.recording import Recording, command

rpc = RpcService("process.Process")

HIDDEN = "treesearch:"
"""A process whose tag begins with this is the server's own."""

_INPUT_CHUNK = 1 << 18
_MAY_BLOCK = 1 << 14
"""After this many bytes, a client that is slow to read can hold a stream up."""
_MAX_BOOKMARKS = 4096

_bookmarks: dict[tuple[str, str, int], int] = {}
"""How far a stream had come when a pause cut it, by sandbox, node and pid. The guest may not have heard of the last."""

_Uint32 = Annotated[int, Field(ge=0, lt=1 << 32)]


class _PtySize(Body):
    cols: _Uint32 = 0
    rows: _Uint32 = 0


class _Pty(Body):
    size: _PtySize = _PtySize()


class _ProcessConfig(Body):
    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None


class _StartRequest(Body):
    process: _ProcessConfig
    pty: _Pty | None = None
    tag: str | None = None
    stdin: bool = True


class _ProcessSelector(Body):
    pid: _Uint32 | None = None
    tag: str | None = None


class _ProcessRequest(Body):
    process: _ProcessSelector


class _UpdateRequest(_ProcessRequest):
    pty: _Pty | None = None


class _SignalRequest(_ProcessRequest):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]


class _ProcessInput(Body):
    model_config = ConfigDict(val_json_bytes="base64")

    stdin: bytes = b""
    pty: bytes = b""


class _InputData(Body):
    input: _ProcessInput


class _InputRequest(_ProcessRequest, _InputData):
    pass


class _InputEvent(Body):
    start: _ProcessRequest | None = None
    data: _InputData | None = None


class Started(BaseModel):
    pid: _Uint32


class Running(Started):
    argv: list[str] = Field(min_length=1)
    cwd: str
    env: dict[str, str]
    tag: str | None


class Output(BaseModel):
    chunks: list[tuple[Literal["stdout", "stderr", "pty"], bytes]]
    offset: int = Field(ge=0)
    exit_code: int | None = Field(ge=0, le=255)
    signal: int | None = Field(ge=1, le=64)


@rpc.method("Start", streaming=True)
async def start(call: RpcCall, request: _StartRequest) -> None:
    session, config = call.session, request.process
    options: Json = {
        "user": (await call.user()).user,
        "cwd": config.cwd,
        "env": session.env | config.envs,
        "stdin": request.stdin,
        "pty": request.pty and [request.pty.size.cols, request.pty.size.rows],
        "tag": request.tag,
        "timeout": call.timeout and call.timeout + 0.5,  # The caller must hear of the timeout, not of a kill.
    }
    try:
        try:
            started = await session.ask(Started, "start", argv=[config.cmd, *config.args], **options)
        except NotFound as error:
            if not error.message.startswith("/bin/bash: "):
                raise
            # The SDKs ask for bash whatever the image holds.
            started = await session.ask(Started, "start", argv=["/bin/sh", *config.args], **options)
    except (NotFound, Forbidden) as error:
        raise InvalidRequest(f"the command could not start: {error}") from error
    action = command([config.cmd, *config.args], cwd=config.cwd, env=config.envs, user=options["user"])
    step = session.history.begin(RecordedAction(action), started.pid)
    with (recording := Recording(session.history, step, started.pid)).until(call.deadline):
        await _follow(call, started.pid, 0, recording)


@rpc.method("Connect", streaming=True)
async def connect(call: RpcCall, request: _ProcessRequest) -> None:
    session, pid = call.session, await _pid(call.session, request.process)
    process = await session.ask(Running, "process", pid=pid)
    step = session.history.follow(pid, command(process.argv, cwd=process.cwd))
    await _follow(call, pid, _bookmarks.pop(_place(session, pid), None), Recording(session.history, step, pid))


@rpc.method("List")
async def list_processes(call: RpcCall, request: Body) -> Json:
    def describe(process: Running) -> Json:
        config = {"cmd": process.argv[0], "args": process.argv[1:], "envs": process.env, "cwd": process.cwd}
        return {"pid": process.pid, "config": config} | ({"tag": process.tag} if process.tag else {})

    shown = [process for process in await running(call.session) if not (process.tag or "").startswith(HIDDEN)]
    return {"processes": list(map(describe, shown))}


@rpc.method("Update")
async def update(call: RpcCall, request: _UpdateRequest) -> None:
    if request.pty:
        await call.session.guest.call("resize", pid=await _pid(call.session, request.process), **dict(request.pty.size))


@rpc.method("SendSignal")
async def send_signal(call: RpcCall, request: _SignalRequest) -> None:
    number = 9 if request.signal in ("SIGNAL_SIGKILL", 9) else 15
    await call.session.guest.call("signal", pid=await _pid(call.session, request.process), number=number)


@rpc.method("SendInput")
async def send_input(call: RpcCall, request: _InputRequest) -> None:
    await _feed(call.session, await _pid(call.session, request.process), request.input)


@rpc.method("StreamInput", streaming=True)
async def stream_input(call: RpcCall, request: None) -> None:
    pid = None
    async for frame in call.frames():
        event = parse(_InputEvent, frame)
        if event.start:
            pid = await _pid(call.session, event.start.process)
            await _feed(call.session, pid, _ProcessInput())
        elif event.data:
            if pid is None:
                raise InvalidRequest("the stream must begin by naming a process")
            await _feed(call.session, pid, event.data.input)
    await call.emit({})


@rpc.method("CloseStdin")
async def close_stdin(call: RpcCall, request: _ProcessRequest) -> None:
    await call.session.guest.call("input", pid=await _pid(call.session, request.process), close=True)


async def running(session: SandboxSession) -> list[Running]:
    return await session.ask(list[Running], "processes")


async def _pid(session: SandboxSession, selector: _ProcessSelector) -> int:
    if selector.pid is not None:
        return selector.pid
    for process in await running(session):
        if selector.tag and process.tag == selector.tag:
            return process.pid
    raise NotFound(f"no running process has the tag {selector.tag!r}")


async def _feed(session: SandboxSession, pid: int, given: _ProcessInput) -> None:
    data = given.stdin or given.pty
    for offset in range(0, len(data) or 1, _INPUT_CHUNK):
        await session.guest.call("input", None, pid=pid, data=data[offset : offset + _INPUT_CHUNK])


async def _follow(call: RpcCall, pid: int, offset: int | None, recording: Recording) -> None:
    """With no offset, begin after what any client has been sent."""
    session, sent = call.session, 0
    await call.emit({"event": {"start": {"pid": pid}}})
    async with call.keeping_alive({"event": {"keepalive": {}}}), AsyncExitStack() as stack:
        while True:
            try:
                output = await session.ask(Output, "output", None, pid=pid, offset=offset)
            except GuestDied:
                _bookmark(session, pid, offset)
                raise
            recording.add(output.chunks, output.offset)
            if output.exit_code is not None:
                recording.end(output.exit_code)
            size = sum(len(data) for _, data in output.chunks)
            if sent < _MAY_BLOCK <= sent + size:
                await stack.enter_async_context(alongside(session.wait_on("keep_output", pid=pid)))
            offset, sent = output.offset, sent + size
            for stream, data in output.chunks:
                await call.emit({"event": {"data": {stream: b64encode(data).decode()}}})
            if output.exit_code is not None:
                return await call.emit({"event": {"end": _ending(output)}})


def _ending(output: Output) -> Json:
    if output.signal:
        status = f"signal: {(signal.strsignal(output.signal) or str(output.signal)).lower()}"
        return {"exitCode": -1, "exited": False, "status": status, "error": status}
    status = f"exit status {output.exit_code}"
    return {"exitCode": output.exit_code, "exited": True, "status": status} | (
        {"error": status} if output.exit_code else {}
    )


def _bookmark(session: SandboxSession, pid: int, offset: int | None) -> None:
    with suppress(NotFound):
        if offset and not is_running(session.service, session.id):
            _bookmarks[_place(session, pid)] = offset
            if len(_bookmarks) > _MAX_BOOKMARKS:
                del _bookmarks[next(iter(_bookmarks))]


def _place(session: SandboxSession, pid: int) -> tuple[str, str, int]:
    return session.id, session.service.sandboxes.get(session.id).node, pid
