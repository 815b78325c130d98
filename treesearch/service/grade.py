"""grade: run a grader in a VM that is thrown away, so that no node ever holds it."""

import json
import re
import statistics
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from pydantic import TypeAdapter

from treesearch.context import Context
from treesearch.decoding import decode_json
from treesearch.errors import Incompatible, InvalidRequest, NotFound, TreesearchError
from treesearch.guest.clean_copy import copy_paths
from treesearch.guest.client import GuestClient
from treesearch.guest.files import within
from treesearch.guest.grader_setup import REFUSALS, Blocked, environment, prepare
from treesearch.guest.port_forward import forwarding
from treesearch.models.actions import NOT_STARTED, Noop, Observation
from treesearch.models.fields import Name, Score
from treesearch.models.grading import LEFT_OUT, Grade, Grader, NoReward
from treesearch.models.requests import UpdateNode
from treesearch.service.scores import Scores
from treesearch.worker.error_mapping import ServerFull
from vmm.manifest import Manifest

_MAX_REWARD_FILE = 64 << 10
_NOT_STARTED = re.compile(f"^{re.escape(NOT_STARTED)}(.*)", re.MULTILINE)
_DAMAGE = re.compile(r"^\[.*; (started .*|stdin is an empty line) instead\]$|No space left on device", re.MULTILINE)
_MAX_SCORES = 1000
_SCORES: TypeAdapter[dict[str, float]] = TypeAdapter(dict[Name, Score])
_COMBINE: dict[str, Callable[[Iterable[float]], float]] = {"mean": statistics.mean, "min": min}


@dataclass(frozen=True)
class _NodeState:
    """A node or, with `template`, the state that its tree began with, which outlasts a re-root."""

    context: Context
    node: str
    template: bool = False

    @property
    def manifest(self) -> Manifest:
        nodes, templates = self.context.lineage.nodes, self.context.lineage.templates
        return templates.of_tree(nodes.header(self.node).tree).manifest if self.template else nodes.manifest(self.node)

    def fork(self, beside: GuestClient | None = None, frozen: bool = False) -> AbstractAsyncContextManager[GuestClient]:
        return self.context.fork(self.node, self.template, beside, frozen, has_slot=True)


class _NoScore(Exception):
    """The grader came to no score. Unless it is `certain` that the node is to blame, the grader may be."""

    def __init__(self, error: TreesearchError, seen: Observation | None = None, certain: bool = False) -> None:
        self.error, self.seen, self.certain = error, seen or Observation(exit_code=126), certain


async def grade(context: Context, node: str, grader: Grader) -> Grade:
    context.lineage.nodes.header(node).require_ready()
    if grader.base is not None and grader.base not in context.lineage.graph.path(node):
        raise InvalidRequest(f"`base` must be an ancestor of node {node}, and {grader.base!r} is not")
    graded, base = _NodeState(context, node), _NodeState(context, grader.base or node, template=grader.base is None)
    try:
        result = await _attempt(graded, base, grader)
    except _NoScore as failure:
        if not (failure.certain or await _worked_before(graded, base, grader)):
            raise failure.error from None
        remark = f"[scored 0, because the node's state kept the grader from working: {failure.error}]\n"
        stdout, stderr = failure.seen.stdout_bytes, failure.seen.stderr_bytes + remark.encode(errors="replace")
        seen = Observation.of(**dict(failure.seen) | {"stdout": stdout, "stderr": stderr})
        result = Grade(reward=0, scores={grader.name: 0}, observation=seen)
    if grader.record:
        reward = {"reward": result.reward} if grader.name == "reward" else {}
        await Scores(context.lineage).update(node, UpdateNode.model_validate({"scores": result.scores, **reward}))
    return result


async def _worked_before(graded: _NodeState, base: _NodeState, grader: Grader) -> bool:
    """Whether the grader gives a score for `base` or, in fork mode, for the first step, which often sets a task up."""
    lineage, earlier = graded.context.lineage, [base]
    if grader.mode == "fork":
        first = lineage.graph.path(graded.node)[1:2]
        earlier += [_NodeState(graded.context, node) for node in first if lineage.nodes.header(node).state == "ready"]
    for state in earlier:
        if state.manifest != graded.manifest:
            with suppress(_NoScore, NoReward):
                await _attempt(state, base, grader)
                return True
    return False


async def _attempt(graded: _NodeState, base: _NodeState, grader: Grader) -> Grade:
    """Only `paths` and `ports` need a second VM beside the grader's, and they need it one after the other."""
    context, own = graded.context, base if grader.mode == "clean" else graded
    slots = context.slots(graded.node, own.node, count=2 if grader.paths or grader.ports else 1)
    guest: GuestClient

    @asynccontextmanager
    async def base_instead() -> AsyncIterator[GuestClient]:
        nonlocal guest
        await stack.aclose()
        async with base.fork() as untouched:
            yield untouched
        guest = await stack.enter_async_context(own.fork())

    async with slots as ticket, AsyncExitStack() as stack:
        guest = await stack.enter_async_context(own.fork())
        env = await environment(guest, grader, base.manifest, base_instead)
        has_lost = False
        if grader.paths:
            async with graded.fork(guest, frozen=True) as source, _refusal_is_no_score(guest, source):
                reserved = [within(grader.cwd, path) for path in (*grader.files, *grader.reward_files)]
                paths = [within(grader.cwd, path) for path in grader.paths]
                has_lost = await copy_paths(source, guest, paths, [*LEFT_OUT, *grader.exclude], reserved)
        if grader.ports:
            server = await stack.enter_async_context(graded.fork(guest))
            listening = await stack.enter_async_context(forwarding(guest, server, grader.ports))
            has_lost |= set(listening) != set(grader.ports)
        else:
            context.queue.release(ticket, keep=1)
        async with _refusal_is_no_score(guest):
            made = await prepare(guest, grader)
            seen = await guest.run(grader.model_copy(update={"env": env}).action)
        if grader.ports:
            await server.run(Noop(noop=True))  # Raises if the host has failed its disk, which may spoil its answers.
            if seen.timed_out:
                await server.check_stalls(grader.timeout)
        if seen.exit_code in (126, 127) and (reason := _NOT_STARTED.search(seen.stderr)):
            lacks_folder = _is_declared(grader, grader.cwd) and reason[1].startswith("/")
            # In a state that no agent has touched, what the grader names and cannot find is a mistake in the request.
            kind = InvalidRequest if grader.mode == "clean" or graded.manifest == base.manifest else NoReward
            raise _NoScore(kind(f"the grader could not start: {reason[1]}"), seen, certain=lacks_folder)
        try:
            scores = await _read_scores(guest, grader, seen, made)
        except NoReward as error:
            # With no sign of damage, the grader may have a bug that only a good answer reaches.
            if seen.exit_code and not seen.timed_out and (has_lost or _shows_damage(grader, seen)):
                raise _NoScore(error, seen) from error
            raise
    return Grade(reward=scores[grader.name], scores=scores, observation=seen)


def _shows_damage(grader: Grader, seen: Observation) -> bool:
    lacks_program = grader.mode == "fork" and seen.exit_code in (126, 127)
    return lacks_program or any(map(_DAMAGE.search, (seen.stdout, seen.stderr)))


def _is_declared(grader: Grader, folder: str | None) -> bool:
    """Whether it is for the node to supply."""
    return any(PurePosixPath(folder or "").is_relative_to(within(grader.cwd, path)) for path in grader.paths if folder)


@asynccontextmanager
async def _refusal_is_no_score(*guests: GuestClient) -> AsyncIterator[None]:
    try:
        yield
    except (Blocked, *REFUSALS) as error:
        # A full disk may be the server's, which is no doing of the node's.
        if isinstance(error.__cause__, ServerFull):
            raise error.__cause__ from None
        if isinstance(error, Incompatible | ServerFull) or not all([await each.is_sound() for each in guests]):
            raise
        raise _NoScore(error) from error


async def _read_scores(guest: GuestClient, grader: Grader, seen: Observation, made: list[str]) -> dict[str, float]:
    """The reward files that were `made` for the grader count as missing while they are empty."""
    if not grader.reward_files:
        return {grader.name: float(seen.exit_code == 0)}
    ending = "timed out" if seen.timed_out else f"exited with {seen.exit_code}"
    details = f"It {ending}, and its output ends: {(seen.stdout[-500:] + seen.stderr[-500:])!r}"
    for path in grader.reward_files:
        try:
            data = await guest.files.read_all(within(grader.cwd, path), _MAX_REWARD_FILE, "root")
            if data != b"" or within(grader.cwd, path) not in made:
                return _parse(data, grader.name, grader.combine)
        except NotFound:
            continue
        except (ValueError, InvalidRequest) as error:
            raise NoReward(f"the grader's {path} is unusable: {error}. {details}") from error
    raise NoReward(f"the grader did not write {' or '.join(grader.reward_files)}. {details}")


def _parse(data: bytes | None, name: str, combine: str | None = None) -> dict[str, float]:
    if data is None:
        raise ValueError(f"it is over {_MAX_REWARD_FILE >> 10} KiB")
    try:
        text = decode_json(data).strip()
        # `bc` prints .5, which is no JSON.
        found = json.loads(text) if text.startswith("{") else {"reward": float(text)}
        scores = _SCORES.validate_python(found, strict=True)
    except (ValueError, RecursionError):
        raise ValueError(f"it must hold a finite number, or a JSON object of them, not {data[:100]!r}") from None
    if len(scores) >= _MAX_SCORES:
        raise ValueError(f"it must hold fewer than {_MAX_SCORES} scores")
    if name in scores:
        return scores
    if "reward" in scores:
        return {name if key == "reward" else key: score for key, score in scores.items()}
    if len(scores) == 1:
        return scores | {name: next(iter(scores.values()))}
    if scores and combine:
        return scores | {name: _COMBINE[combine](scores.values())}
    known = sorted(scores)[:20]
    raise ValueError(f"it has no score {name!r}; write one, give `combine`, or set `name` to one of {known}")
