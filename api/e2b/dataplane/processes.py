"""envd's `process.Process` service: commands and terminals."""

import asyncio
import math
import signal
import time
from base64 import b64encode
from functools import partial
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from api.e2b.common import Body, Json, parse_message
from api.e2b.dataplane.connect_rpc import RpcCall, RpcService
from storage.concurrency import race
from treesearch.errors import InvalidRequest, NotFound, Unreachable
from treesearch.guest.processes import GuestProcess, ProcessInfo, ProcessOutput
from treesearch.sandboxes.processes import RecordedProcess, run_action

rpc = RpcService("process.Process")

HIDDEN_TAG = "treesearch:"
"""A process whose tag begins with this is the server's own."""
_KILLED = 137
_EARLY = 0.5
"""Seconds by which a client's own timer may beat ours."""

_Uint32 = Annotated[int, Field(ge=0, lt=1 << 32)]


class _PtySize(Body):
    cols: _Uint32 = 0
    rows: _Uint32 = 0


class _Pty(Body):
    size: _PtySize = _PtySize()


class _ProcessSpec(Body):
    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None


class _StartRequest(Body):
    process: _ProcessSpec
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


@rpc.method("Start", streaming=True)
async def start(call: RpcCall, request: _StartRequest) -> None:
    session, config, user = call.session, request.process, (await call.user()).user
    spawn = partial(
        call.guest.processes.start,
        user=user,
        cwd=config.cwd,
        env=session.env | config.envs,
        stdin=request.stdin,
        pty=(request.pty.size.cols, request.pty.size.rows) if request.pty else None,
        tag=request.tag,
        timeout=call.timeout and call.timeout + 0.5,  # The caller must hear of the timeout, not of a kill.
    )

    async def spawn_or_fall_back() -> GuestProcess:
        try:
            return await spawn([config.cmd, *config.args])
        except NotFound as error:
            if not error.message.startswith("/bin/bash: "):
                raise
            return await spawn(["/bin/sh", *config.args])  # The SDKs ask for bash whatever the image holds.

    action = run_action([config.cmd, *config.args], cwd=config.cwd, env=config.envs, user=user)
    recorded: RecordedProcess | None = None
    stalled = False

    async def run() -> None:
        nonlocal recorded
        recorded = await session.service.processes.start(session.id, session.guest, spawn_or_fall_back(), action)
        await _stream_events(call, recorded)

    async def fail_if_stalled() -> None:
        """It looks just before the deadline, since at the deadline a client reports a timeout by itself."""
        nonlocal stalled
        if call.deadline and call.timeout:
            await asyncio.sleep(call.deadline - min(_EARLY, call.timeout / 4) - time.monotonic())
            try:
                await call.guest.check_stalls(call.timeout)
            except Unreachable:
                stalled = True
                raise
        await asyncio.sleep(math.inf)

    try:
        await race(run(), fail_if_stalled())
    finally:
        if recorded and not stalled and call.deadline and time.monotonic() > call.deadline - _EARLY:
            recorded.record_end(_KILLED, timed_out=True)  # It is killed as its stream ends.


@rpc.method("Connect", streaming=True)
async def connect(call: RpcCall, request: _ProcessRequest) -> None:
    session, process = call.session, await _select(call, request)
    await _stream_events(call, await session.service.processes.attach(session.id, session.guest, process))


@rpc.method("List")
async def list_processes(call: RpcCall, request: Body) -> Json:
    def describe(process: ProcessInfo) -> Json:
        config = {"cmd": process.argv[0], "args": process.argv[1:], "envs": process.env, "cwd": process.cwd}
        return {"pid": process.pid, "config": config} | ({"tag": process.tag} if process.tag else {})

    running = await call.guest.processes.running()
    return {"processes": [describe(process) for process in running if not (process.tag or "").startswith(HIDDEN_TAG)]}


@rpc.method("Update")
async def update(call: RpcCall, request: _UpdateRequest) -> None:
    if request.pty:
        await (await _select(call, request)).resize(request.pty.size.cols, request.pty.size.rows)


@rpc.method("SendSignal")
async def send_signal(call: RpcCall, request: _SignalRequest) -> None:
    await (await _select(call, request)).signal(9 if request.signal in ("SIGNAL_SIGKILL", 9) else 15)


@rpc.method("SendInput")
async def send_input(call: RpcCall, request: _InputRequest) -> None:
    await (await _select(call, request)).send(request.input.stdin or request.input.pty)


@rpc.method("StreamInput", streaming=True)
async def stream_input(call: RpcCall, request: None) -> None:
    process = None
    async for frame in call.frames():
        event = await parse_message(_InputEvent, frame)
        if event.start:
            process = await _select(call, event.start)
            await process.send(b"")  # This fails at once if it takes no input.
        elif event.data:
            if process is None:
                raise InvalidRequest("the stream must begin by naming a process")
            await process.send(event.data.input.stdin or event.data.input.pty)
    await call.emit({})


@rpc.method("CloseStdin")
async def close_stdin(call: RpcCall, request: _ProcessRequest) -> None:
    await (await _select(call, request)).close_stdin()


async def _select(call: RpcCall, request: _ProcessRequest) -> GuestProcess:
    processes, selector = call.guest.processes, request.process
    if selector.pid is not None:
        return processes.get(selector.pid)
    for process in await processes.running():
        if selector.tag and process.tag == selector.tag:
            return processes.get(process.pid)
    raise NotFound(f"no running process has the tag {selector.tag!r}")


async def _stream_events(call: RpcCall, recorded: RecordedProcess) -> None:
    async def send(stream: str, data: bytes) -> None:
        await call.emit({"event": {"data": {stream: b64encode(data).decode()}}})

    await call.emit({"event": {"start": {"pid": recorded.process.pid}}})
    async with call.keeping_alive({"event": {"keepalive": {}}}):
        last = await call.session.service.processes.relay(recorded, send)
    await call.emit({"event": {"end": _end_event(last)}})


def _end_event(output: ProcessOutput) -> Json:
    if output.signal:
        status = f"signal: {(signal.strsignal(output.signal) or str(output.signal)).lower()}"
        return {"exitCode": -1, "exited": False, "status": status, "error": status}
    status = f"exit status {output.exit_code}"
    error = {"error": status} if output.exit_code else {}
    return {"exitCode": output.exit_code, "exited": True, "status": status, **error}
