"""Runs in the guest, as a daemon that starts before the search does. Needs Python 3.12.

The cases, the program as edited so far and its earlier versions are in this process's memory and nowhere else. A step
sends only edits, so it works only because its fork has the parent's judge. The judge tries each, and keeps the best.
"""

import gc
import json
import math
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

REQUESTS, REPLIES = "/run/judge.in", "/run/judge.out"
_SECONDS = 15
"""For a version that is stuck where no loop is counted, as in `9 ** 9 ** 9`."""
_MAX_LOOPS = 3_000_000

Verdict = dict[str, Any]
monitoring: Any = vars(sys).get("monitoring")
loops_left = 0


class Endless(BaseException):
    pass


def count_loop(*_: object) -> None:
    """Counting, unlike a clock, gives the same verdict on a busy host."""
    global loops_left
    loops_left -= 1
    if loops_left < 0:
        raise Endless


def counted(code: CodeType) -> CodeType:
    monitoring.set_local_events(0, code, monitoring.events.JUMP | monitoring.events.PY_START)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            counted(constant)
    return code


def as_json(value: Any, expected: Any) -> Any:
    """JSON has no tuples, generators, sets or keys other than text."""
    if value is None or isinstance(value, str | int | float):
        return value
    if not hasattr(value, "__iter__"):
        return float(value)
    shape: Any = dict if isinstance(value, dict) else list
    if not isinstance(expected, shape):
        return type(value)  # It is wrong already, and may contain itself.
    if isinstance(value, dict):
        keyed = {key if isinstance(key, str) else json.dumps(key): item for key, item in value.items()}
        return {key: as_json(item, expected.get(key)) for key, item in keyed.items()}
    if isinstance(value, set | frozenset):
        items = [list(item) if isinstance(item, tuple) else item for item in value]
        value = sorted(items, key=lambda item: expected.index(item) if item in expected else len(expected))
    # One more than is expected, since a generator may never end.
    return [as_json(item, other) for item, other in zip(value, [*expected, *(expected[-1:] or [None])], strict=False)]


def likeness(got: Any, expected: Any) -> float:
    """1 for a pass. Less for a near miss, which guides the search where no single edit passes another case."""
    kinds = {type(got), type(expected)}
    if kinds <= {int, float}:
        if kinds == {int}:
            return 1 if got == expected else 0.2
        return 1 if math.isclose(got, expected, rel_tol=1e-6, abs_tol=1e-12) or repr(got) == repr(expected) else 0.2
    if kinds == {dict}:
        return likeness(*([[key, each[key]] for key in sorted(each)] for each in (got, expected)))
    if kinds == {list} or (kinds == {str} and got != expected and len(expected) > 1):
        parts = [float(a == b) if type(a) is str else likeness(a, b) for a, b in zip(got, expected, strict=False)]
        if len(got) == len(expected) and all(part == 1 for part in parts):
            return 1
        return 0.2 + 0.6 * sum(parts) / max(len(got), len(expected))
    return 1 if got == expected else 0.2 if len(kinds) == 1 else 0.1


class Judge:
    def __init__(self, function: str, source: str, cases: dict[str, Any], loops: int) -> None:
        self.function, self.loops = function, loops
        texts = [(int(line), json.dumps(arguments), expected) for line, (arguments, expected) in cases.items()]
        self.cases = sorted(texts, key=lambda case: (len(case[1]), case[1]))  # The quick ones, most likely, first.
        self.history = [source]
        [self.verdict] = self.isolated([source], 30 * loops)

    def improve(self, edits: list[tuple[int, int, str]]) -> Verdict:
        data = self.history[-1].encode()
        edited = ((data[:begin] + text.encode() + data[end:]).decode() for begin, end, text in edits)
        sources = sorted((source for source in edited if source not in self.history), key=len)  # Plainest first.
        verdicts = list(self.isolated(sources, max(self.loops, 3 * self.verdict["loops"])))
        novel = [each for each in verdicts if each["behaviour"] != self.verdict["behaviour"]]
        if novel:
            self.verdict = max(novel, key=lambda each: (not each["failures"], each["credit"]))
            self.history.append(self.verdict["source"])
        return self.report(len(verdicts), bool(novel))

    def report(self, tried: int, changed: bool) -> Verdict:
        failures = self.verdict["failures"]
        passed = len(self.cases) - len(failures)
        return self.verdict | {"passed": passed, "failures": sorted(failures)[:5], "tried": tried, "changed": changed}

    def isolated(self, sources: list[str], loops: int) -> Iterator[Verdict]:
        """In a child process, which is replaced if a version ends it. Stops at a version that passes."""
        waiting = list(sources)
        while waiting:
            reader, writer = os.pipe()
            if not (child := os.fork()):
                try:
                    resource.setrlimit(resource.RLIMIT_AS, (300 << 20, 300 << 20))
                    with open(writer, "w") as pipe:
                        for source in waiting:
                            print(json.dumps(verdict := self.judge(source, loops)), file=pipe, flush=True)
                            if not verdict["failures"]:
                                break
                finally:
                    os._exit(0)
            os.close(writer)
            with open(reader) as pipe:
                verdicts = [json.loads(line) for line in pipe if line.endswith("\n")]
            os.waitpid(child, 0)
            yield from verdicts
            if verdicts and not verdicts[-1]["failures"]:
                return
            if waiting := waiting[len(verdicts) :]:
                yield self.broken(waiting.pop(0), "hangs or crashes Python")

    def judge(self, source: str, loops: int) -> Verdict:
        global loops_left
        loops_left, namespace = 30 * self.loops, {"__name__": self.function}
        signal.alarm(_SECONDS + loops_left // 20_000)
        try:
            exec(counted(compile(source, self.function, "exec")), namespace)
            function: Callable[..., object] = namespace[self.function]  # type: ignore[assignment]
        except BaseException as error:
            return self.broken(source, f"does not load: {error!r:.200}") | {"loads": False}
        failures, outputs, credit, most, endless = [], [], 0.0, 0, 0
        for line, arguments, expected in self.cases:
            # Passing a case earns time for the larger ones.
            loops_left = allowed = min(max(loops, 50 * most), max(loops, _MAX_LOOPS))
            signal.alarm(_SECONDS + allowed // 20_000)
            like, output = 0.0, "is not tried, after two that ran too long"
            try:
                if endless < 2:
                    got = as_json(function(*json.loads(arguments)), expected)
                    like, output = likeness(got, expected), f"returns {got!r:.200}"
            except (Endless, RecursionError, MemoryError):
                endless, output = endless + 1, "runs too long"
            except BaseException as error:
                output = f"raises {type(error).__name__}"
            if like == 1:
                most = max(most, allowed - loops_left)
            else:
                failures.append((line, output))
            outputs.append(output)
            credit += like
        credit /= len(self.cases)
        behaviour = hash(tuple(outputs))
        return {"source": source, "failures": failures, "behaviour": behaviour, "credit": credit, "loops": most}

    def broken(self, source: str, why: str) -> Verdict:
        failures = [(line, why) for line, *_ in self.cases]
        return {"source": source, "failures": failures, "behaviour": 0, "credit": 0, "loops": 0}


def main() -> None:
    monitoring.use_tool_id(0, "judge")
    for event in (monitoring.events.JUMP, monitoring.events.PY_START):
        monitoring.register_callback(0, event, count_loop)
    sys.setrecursionlimit(200_000)
    problem, announcement, silence = json.load(sys.stdin), os.dup(1), os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):  # The program may print.
        os.dup2(silence, stream)
    for line in problem["source"].splitlines():  # Once here, not once in every step.
        if line.startswith(("import ", "from ")):
            with suppress(Exception):
                exec(line, {})
    judge = Judge(**problem)
    os.mkfifo(REQUESTS)
    os.mkfifo(REPLIES)
    with open(announcement, "w") as file:
        json.dump(judge.report(1, False), file)
    if os.fork():
        os._exit(0)
    gc.freeze()
    while True:
        with open(REQUESTS) as file:
            reply = judge.improve(json.load(file))
        with open(REPLIES, "w") as file:
            json.dump(reply, file)


if __name__ == "__main__":
    main()
