"""An OpenAI-compatible endpoint on loopback, whose replies a test writes."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, finish_reason="stop", **message):
    choice = {"message": {"content": text, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"total_tokens": 10}}


def block(command):
    return completion(f"Next:\n```bash\n{command}\n```")


def call(id, arguments, name="bash"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        status, reply = self.server.answer(body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted_model():
    """Set its `answer(body)`, or `say` some replies to give in turn. It keeps its `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        replies = []
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.answer, server.say = lambda body: replies.pop(0), lambda *more: replies.extend(more)
        server.handle_error = lambda *_: None
        server.flags = ["--base-url", server.url, "--model", "m", "--model-key", "k", "--parallel", "1", "--width", "1"]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
