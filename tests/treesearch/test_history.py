"""The bounds on what a sandbox's node records."""

import asyncio

import pytest

from treesearch import InvalidRequest, Unreachable
from treesearch.models.actions import MAX_OUTPUT, Observation
from treesearch.models.formatting import observation_text
from treesearch.sandboxes import History, RecordedAction
from treesearch.sandboxes.history import MAX_TEXT


def recorded(history):
    history.seal()
    sealed = history.sealed()
    history.forget_sealed()
    return sealed


def test_the_earliest_actions_are_dropped_and_counted_but_their_failure_stays():
    history = History()
    for number in range(1005):
        history.begin(
            RecordedAction({"run": str(number)}, Observation(stdout=f"<{'.' * 5000}>", exit_code=7 * (number == 1)))
        )
    action, seen = recorded(history)
    assert action == {"sequence": [{"run": str(number)} for number in range(5, 1005)]}
    assert (seen.dropped, seen.exit_code, seen.exit_codes) == (5, 7, [0] * 1000)
    assert {(step.stdout, step.truncated) for step in seen.steps[:-1]} == {(f"<{'.' * 1022}>", True)}
    assert len(seen.steps[-1].stdout) == 5002 and len(seen.stdout) <= MAX_OUTPUT
    assert observation_text(seen).startswith("[5 earlier actions") and observation_text(seen).endswith("[exit code 7]")
    assert recorded(history) == (None, None)


def test_large_actions_are_dropped_too():
    history, large = History(), {"write": {"f": "x" * (MAX_TEXT // 2)}}
    for _ in range(2):
        history.begin(RecordedAction(large, Observation()))
    action, seen = recorded(history)
    assert (len(action["sequence"]), seen.dropped) == (1, 1)


def test_nothing_is_lost_to_a_failed_commit_or_during_a_capture():
    history = History()
    for name in "ab":
        history.begin(RecordedAction({"run": name}, Observation()))
        history.seal()
    history.begin(RecordedAction({"run": "during"}, Observation()))
    assert history.sealed()[0] == {"sequence": [{"run": "a"}, {"run": "b"}]}
    history.forget_sealed()
    assert recorded(history)[0] == {"run": "during"}


@pytest.mark.parametrize(
    ("error", "listed"), [(InvalidRequest, False), (Unreachable, True), (asyncio.CancelledError, True)]
)
def test_an_action_is_listed_if_it_meets_a_fault_or_its_caller_hangs_up_but_not_if_it_is_refused(error, listed):
    async def work():
        raise error("no result")

    history = History()
    with pytest.raises(error):
        asyncio.run(history.record({"run": "a"}, work()))
    _, seen = recorded(history)
    assert seen.unfinished if listed else seen is None
