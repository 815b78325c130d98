"""An agent's step: from its start, or from a reply, to its next call of the model or its exit."""

from typing import Any

from pydantic import ValidationError

from envd.client import EnvdClient
from envd.protocol import Disconnected
from treesearch.errors import InvalidRequest
from treesearch.guest import streams
from treesearch.guest.commands import run_command
from treesearch.guest.processes import GRACE, CommandResult, GuestProcesses
from treesearch.guest.relay import AgentRelay, HeldCall, Response
from treesearch.guest.rpc import Rpc, TimeLimit, malformed, with_deadline
from treesearch.models.actions import MAX_OUTPUT, Agent, Observation, Reply, Run

_DUMMY_KEY = "treesearch"
_UNREAD = b"[the agent had given up on its call and has not repeated it, so it has not got the reply]\n"
_MAX_UNREAD, _MAX_UNREAD_LENGTH = 4, 1 << 20


class _StepEnd(CommandResult):
    holding: bool


async def run_agent(envd: EnvdClient, action: Agent | Reply) -> Observation:
    seconds = action.timeout + GRACE  # envd ends the step sooner, unless the guest has subverted it.
    step = _AgentStep(Rpc(TimeLimit(with_deadline(envd.call, seconds), envd.clock, seconds).call))
    try:
        if isinstance(action, Agent):
            seen = await run_command(GuestProcesses(Rpc(envd.call)), await step.as_command(action), step.start)
        else:
            seen = Observation.of(**dict(await step.reply(action)))
    except TimeoutError:
        raise Disconnected(f"envd did not end the agent's step within {seconds:g} s") from None
    return seen.model_copy(update=step.request)


class _AgentStep:
    def __init__(self, rpc: Rpc) -> None:
        self._rpc, self._relay = rpc, AgentRelay(rpc)
        self.request: dict[str, Any] = {}
        """The observation's fields for the call that it ended in."""

    async def as_command(self, action: Agent) -> Run:
        address = f"http://127.0.0.1:{await self._rpc.ask(int, 'open_relay')}"
        env = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{address}/v1")
        env |= dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), address)
        env |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), _DUMMY_KEY)
        fields: dict[str, Any] = dict(action) | {"run": action.agent, "env": env | (action.env or {})}
        return Run.model_construct(**fields)

    async def start(self, argv: list[str], timeout: float, **options: Any) -> CommandResult:
        shape: Any = CommandResult | None
        failure = await self._rpc.ask(shape, "start_agent", argv=argv, timeout=timeout, limit=MAX_OUTPUT, **options)
        return failure or await self._end(await self._relay.next_call())

    async def reply(self, action: Reply) -> CommandResult:
        if action.reply is None:
            await self._rpc.tell("begin_step", note=None, timeout=action.timeout)
            return await self._end(await self._relay.next_call())
        note, held = await self._held_call()
        response, unread = _response(held, action.status, action.reply), held.unread
        await self._rpc.tell("begin_step", note=note, timeout=action.timeout)
        sent = await self._relay.answer(held.tunnel, response)
        call = await self._relay.next_call()
        # An agent that has read its reply may well ask the same again, and must then get a new one.
        if not sent or await self._relay.state(held.tunnel) == "reset":
            unread[held.digest] = response
        while call and call[0].digest in unread:
            await self._relay.answer(call[0].tunnel, unread.pop(call[0].digest))
            call = await self._relay.next_call()
        if call:
            small = [item for item in unread.items() if len(item[1].body) <= _MAX_UNREAD_LENGTH]
            call[0].unread = dict(small[-_MAX_UNREAD:])
        result = await self._end(call)
        result.stderr = _UNREAD + result.stderr if not sent and held.digest in unread else result.stderr
        return result

    async def _held_call(self) -> tuple[bytes, HeldCall]:
        shape: Any = bytes | None
        if (note := await self._rpc.ask(shape, "held_call")) is None:
            raise InvalidRequest(
                "no agent waits for a reply here; reply where the observation has a `request` or, "
                "if a step was cut short, run on with a reply of null"
            )
        try:
            return note, HeldCall.model_validate_json(note)
        except ValidationError as error:
            raise malformed() from error

    async def _end(self, call: tuple[HeldCall, dict[str, Any]] | None) -> CommandResult:
        end = await self._rpc.ask(_StepEnd, "end_step", note=call and call[0].model_dump_json().encode())
        self.request = {"request_path": call[0].path, "request": call[1]} if call and end.holding else {}
        return end


def _response(held: HeldCall, status: int, body: dict[str, Any]) -> Response:
    if not held.stream or status != 200:
        return Response.of(status, body)
    try:
        return Response(200, streams.as_stream(held.path, body, held.stream_usage), "text/event-stream")
    except (LookupError, TypeError, AttributeError):
        wanted = f"the whole reply that {held.path} gives without `stream`"
        raise InvalidRequest(f"the agent asked for a stream, and none can be made of this; give {wanted}") from None
