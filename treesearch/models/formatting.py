"""Actions and observations as text."""

import json
import shlex
from typing import Any

from treesearch.models.actions import Observation
from treesearch.models.agent_calls import content_and_calls, message_in, messages_since_reply
from treesearch.models.records import TreeRecord

LABEL_LENGTH = 160


def instruction(tree: TreeRecord) -> str:
    found = tree.metadata.get("instruction")
    return found if isinstance(found, str) else tree.name


def action_text(action: dict[str, Any] | None) -> str:
    """A bare shell line as it is, and any other action as JSON, so that nothing of it is lost."""
    if action and action.keys() <= {"run", "timeout"} and isinstance(action.get("run"), str):
        return str(action["run"])
    return json.dumps(action, ensure_ascii=False) if action else ""


def label(action: dict[str, Any] | None) -> str:
    """An action in one short line."""
    match action:
        case {"run": str(line)} | {"run": ["/bin/bash", "-l", "-c", str(line)]}:  # The second is E2B's.
            text = line
        case {"run": list(arguments)}:
            text = shlex.join(arguments)
        case {"write": dict(files)}:
            text = f"write {' '.join(files)}"
        case {"patch": str(patch)}:
            paths = [line[4:].removeprefix("b/") for line in patch.splitlines() if line.startswith("+++ ")]
            text = f"patch {' '.join(paths)}"
        case {"session": str(session), "input": str(typed)}:
            text = f"{session}> {typed}"
        case {"sequence": list(steps)}:
            text = "; ".join(map(label, steps))
        case {"agent": str() | list() as command}:
            text = f"agent {label({'run': command})}"
        case {"reply": body} if message := message_in(body):
            text = "; ".join(calls_text(message)) or message["content"] or "(an empty reply)"
        case {"noop": True}:
            text = "(nothing was run)"
        case _:
            text = action_text(action)
    return " ".join(text[: 10 * LABEL_LENGTH].split())[:LABEL_LENGTH]


def calls_text(message: dict[str, Any]) -> list[str]:
    """Each tool call of a model's reply, as a command if that is all it holds."""
    texts = []
    for name, arguments in content_and_calls(message)[1]:
        try:
            [(field, value)] = json.loads(arguments).items()
        except (ValueError, AttributeError, RecursionError):
            field = value = None
        texts.append(value if field in ("command", "cmd") and isinstance(value, str) else f"{name} {arguments}")
    return texts


def text_since_reply(request: dict[str, Any]) -> str:
    """What an agent tells its model of a step. That says more than what it prints for people."""
    return "\n".join(message["content"] for message in messages_since_reply(request))


def observation_text(seen: Observation | None) -> str:
    if seen is None:
        return ""
    ending = "[timed out]" if seen.timed_out else f"[exit code {seen.exit_code}]" if seen.exit_code else ""
    dropped = f"[{seen.dropped} earlier actions are not kept]" if seen.dropped else ""
    unfinished = "[a command had not been seen to end]" if seen.unfinished else ""
    parts = [part for part in (dropped, seen.stdout, seen.stderr, unfinished, ending) if part]
    return "".join(part if part.endswith("\n") else f"{part}\n" for part in parts[:-1]) + "".join(parts[-1:])
