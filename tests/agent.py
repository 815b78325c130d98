"""A small agent for guests, and the replies of a model. Its first argument says how it behaves."""

import uuid

from tests.scripted import call

PROGRAM = r'''
import json, os, socket, subprocess, sys, time, urllib.error, urllib.request
from concurrent.futures import ThreadPoolExecutor

URL = os.environ["OPENAI_BASE_URL"]
TOOLS = [{"type": "function", "function": {"name": "bash", "description": "Run it.", "parameters": {"type": "object"}}}]


def post(body, timeout=600, path="/chat/completions"):
    with urllib.request.urlopen(URL + path, json.dumps(body).encode(), timeout) as response:
        return json.load(response)


def ask(text, **options):
    return post({"messages": [{"role": "user", "content": text}]}, **options)["choices"][0]["message"]["content"]


def solve(timeout=600):
    """Runs the model's commands until it calls no tool."""
    task = os.environ.get("TREESEARCH_INSTRUCTION", "Go.")
    messages = [{"role": "system", "content": "Use bash."}, {"role": "user", "content": task}]
    while True:
        message = post({"model": "its own", "messages": messages, "tools": TOOLS}, timeout)["choices"][0]["message"]
        messages.append({"role": "assistant", **message})
        for call in message.get("tool_calls") or sys.exit(print(os.getpid(), len(messages), message["content"])):
            output = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})


exec(sys.argv[1])
'''


def agent(code="solve()", **options):
    return {"agent": ["python3", "-c", PROGRAM, code], **options}


def says(text):
    return {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]}


def runs(*commands):
    calls = [call(f"call_{uuid.uuid4().hex}", {"command": command}) for command in commands]
    message = {"role": "assistant", "content": None, "tool_calls": calls}
    return {"choices": [{"message": message, "finish_reason": "tool_calls"}]}


def last_text(node):
    """What the agent last told the model."""
    return node.observation.request["messages"][-1]["content"]
