"""A web server for the proxy's tests to run in a guest."""

import base64
import hashlib
import json
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

released = threading.Semaphore(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        getattr(self, f"get_{self.path.strip('/')}", self.get_echo)()

    def do_POST(self):
        if "Content-Length" in self.headers:
            body = self.rfile.read(int(self.headers["Content-Length"]))
        else:
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        self.reply(201, {"Content-Length": len(body)}, body)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def get_echo(self):
        body = json.dumps({"path": self.path, **{name.lower(): value for name, value in self.headers.items()}}).encode()
        headers = {"Set-Cookie": "a=b; Domain=localhost; Path=/", "Cache-Control": "max-age=99"}
        self.reply(200, {"Content-Length": len(body), **headers}, body)

    def get_events(self):
        self.reply(200, {"Content-Type": "text/event-stream", "Connection": "close"}, b"data: 1\n\n")
        released.acquire()
        self.wfile.write(b"data: 2\n\n")

    def get_release(self):
        released.release()
        self.reply(204, {})

    def get_unchanged(self):
        self.reply(304, {"Content-Length": 5, "X-Odd": "\x01"})

    def get_garbage(self):
        self.wfile.write(b"not HTTP\r\n\r\n")

    def get_short(self):
        self.reply(200, {"Content-Length": 100, "Connection": "close"}, b"abc")

    def get_socket(self):
        """Sends each frame back. A text that says "bye" makes it close."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        headers = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": accept}
        self.reply(101, headers | {"Sec-WebSocket-Protocol": self.headers["Sec-WebSocket-Protocol"].split()[-1]})
        self.close_connection = True
        while head := self.rfile.read(2):
            extended = self.rfile.read({126: 2, 127: 8}.get(head[1] & 127, 0))
            size, mask = int.from_bytes(extended) or head[1] & 127, self.rfile.read(4)
            data = (int.from_bytes(self.rfile.read(size)) ^ int.from_bytes((mask * size)[:size])).to_bytes(size)
            if data == b"bye":
                return self.wfile.write(struct.pack(">BBH", 0x88, 6, 4001) + b"done")
            self.wfile.write(bytes([head[0], head[1] & 127]) + extended + data)


class OnlyIPv6(ThreadingHTTPServer):
    address_family = socket.AF_INET6


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 64
    servers = ThreadingHTTPServer(("127.0.0.1", 8000), Handler), OnlyIPv6(("::1", 8006), Handler)
    threading.Thread(target=servers[1].serve_forever).start()
    print("listening", flush=True)
    servers[0].serve_forever()
