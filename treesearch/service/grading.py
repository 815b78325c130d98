"""grade: run a grader in a VM that is thrown away, so that no node ever holds it."""

import json
import os
import posixpath
import statistics
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress

from pydantic import TypeAdapter

from treesearch.actions import Observation, Write
from treesearch.errors import Conflict, InvalidRequest, NotFound
from treesearch.fields import Name, Score
from treesearch.grading import LEFT_OUT, Grade, Grader, NoReward
from treesearch.requests import UpdateNode
from treesearch.service.context import Context, Guest, tried_twice
from treesearch.service.files import read_small_file
from treesearch.service.scanning import frozen_fork, resolve
from treesearch.service.scoring import Scoring
from treesearch.service.transplanting import transplant

_MAX_REWARD_FILE = 64 << 10
_MAX_SCORES = 1000
_SCORES: TypeAdapter[dict[str, float]] = TypeAdapter(dict[Name, Score])
_COMBINE: dict[str, Callable[[Iterable[float]], float]] = {"mean": statistics.mean, "min": min}


@tried_twice
async def grade(context: Context, node: str, grader: Grader) -> Grade:
    context.lineage.nodes.place(node).require_ready()
    async with _venue(context, node, grader) as guest:
        if grader.mode == "clean":
            reserved = [_located(grader, path) for path in (*grader.files, *grader.reward_files)]
            paths = [_located(grader, path) for path in grader.paths]
            async with frozen_fork(context, node, beside=guest) as source:
                await transplant(source, guest, paths, [*LEFT_OUT, *grader.exclude], reserved)
        await _prepare(guest, grader)
        seen = await guest.run(grader.action)
        scores = (
            await _read_scores(guest, grader, seen)
            if grader.reward_files
            else {grader.name: float(seen.exit_code == 0)}
        )
    result = Grade(reward=scores[grader.name], scores=scores, observation=seen)
    if grader.record:
        reward = {"reward": result.reward} if grader.name == "reward" else {}
        await Scoring(context.lineage).update(node, UpdateNode.model_validate({"scores": result.scores, **reward}))
    return result


def _venue(context: Context, node: str, grader: Grader) -> AbstractAsyncContextManager[Guest]:
    """The default base is the template, which is the origin's state and outlasts a re-root."""
    if grader.mode == "fork" or grader.base is None:
        return context.fork(node, template=grader.mode == "clean")
    if grader.base not in context.lineage.graph.path(node):
        raise InvalidRequest(f"`base` must be an ancestor of node {node}, and {grader.base!r} is not")
    return context.fork(grader.base)


def _located(grader: Grader, path: str) -> str:
    return path if path.startswith("~/") else posixpath.join(grader.cwd or "", path)


async def _prepare(guest: Guest, grader: Grader) -> None:
    for path in (_located(grader, path) for path in grader.reward_files):
        with suppress(NotFound):
            await guest.call("remove", path=path, user="root")
        with suppress(Conflict):
            [(folder, _)] = await resolve(guest, [posixpath.dirname(path).encode()])
            await guest.call("mkdir", path=os.fsdecode(folder), user="root")
            await guest.call("place", path=folder, mode=0o1777, owner=0, group=0)  # The grader may not be root.
    if grader.files:
        written = await guest.run(Write(write=grader.files, cwd=grader.cwd, user="root"))
        if written.exit_code:
            raise NoReward(f"the grader's files could not be written: {written.stderr.strip()}")


async def _read_scores(guest: Guest, grader: Grader, seen: Observation) -> dict[str, float]:
    ending = "timed out" if seen.timed_out else f"exited with {seen.exit_code}"
    story = f"It {ending}, and its output ends: {(seen.stdout[-500:] + seen.stderr[-500:])!r}"
    for path in grader.reward_files:
        try:
            return _parse(
                await read_small_file(guest, _located(grader, path), _MAX_REWARD_FILE, "root"),
                grader.name,
                grader.combine,
            )
        except NotFound:
            continue
        except (ValueError, InvalidRequest) as error:
            raise NoReward(f"the grader's {path} is unusable: {error}. {story}") from error
    raise NoReward(f"the grader did not write {' or '.join(grader.reward_files)}. {story}")


def _parse(data: bytes | None, name: str, combine: str | None = None) -> dict[str, float]:
    if data is None:
        raise ValueError(f"it is over {_MAX_REWARD_FILE >> 10} KiB")
    try:
        text = data.decode(json.detect_encoding(data)).strip()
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
    raise ValueError(
        f"it has no score {name!r}; write one, give `combine`, or set `name` to one of {sorted(scores)[:20]}"
    )
