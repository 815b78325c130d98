"""A real S3 server on loopback, a line to it that can be cut, and a proxy that gives it other stores' faults."""

import http.client
import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

from vmm.bootimage.cache import BuildError, cache_dir, cached
from vmm.process import tethered

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


def isolate(patch):
    """Keep boto3, here and in servers, away from a developer's own account."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    for name, value in ENVIRONMENT.items():
        patch.setenv(name, value)


def seaweedfs():
    def install(path):
        prefix = path.with_name("prefix")
        command = ["micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", "seaweedfs"]
        subprocess.run(command, check=True, capture_output=True, timeout=600)
        shutil.copy(prefix / "bin" / "weed", path)

    with suppress(BuildError, subprocess.SubprocessError):
        return shutil.which("weed") or cached(cache_dir(), "seaweedfs", 1, install, print)


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class S3Server:
    """SeaweedFS where conda-forge is at hand, and otherwise moto's server, which checks no credentials."""

    def __init__(self, folder):
        self._ports = _free_ports(8)
        self.port = self._ports[0]
        self.endpoint, weed = f"http://127.0.0.1:{self.port}", seaweedfs()
        self.checks_credentials = bool(weed)
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        if weed:
            keys = {"accessKey": ENVIRONMENT["AWS_ACCESS_KEY_ID"], "secretKey": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
            identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
            (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
            names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
            command = [
                *(str(weed), "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.config=s3.json"),
                *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.electionTimeout=300ms"),
                *("-master.volumeSizeLimitMB=4096", "-volume.max=64", "-volume.minFreeSpace=100MiB"),
                *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
                *(f"-{name}={port}" for name, port in zip(names, self._ports, strict=True)),
            ]
        self._folder = folder
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(tethered(command), cwd=folder, stdout=log, stderr=log)
        config = Config(s3={"addressing_style": "path"}, retries={"total_max_attempts": 1})
        self.client = boto3.Session().client("s3", endpoint_url=self.endpoint, config=config)

    def __enter__(self):
        deadline = time.monotonic() + 300
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(BotoCoreError, ClientError):
                with suppress(
                    self.client.exceptions.BucketAlreadyExists, self.client.exceptions.BucketAlreadyOwnedByYou
                ):
                    self.client.create_bucket(Bucket="trees")
                self.client.put_object(Bucket="trees", Key="ready", Body=bytes(4096))
                return self
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.1)
        log = (self._folder / "log").read_text()[-3000:]
        self.__exit__()
        raise RuntimeError(f"the S3 server did not start:\n{log}")

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)
        for path in Path("/tmp").glob("seaweedfs-*.sock"):  # It makes these there whatever it is told.
            if path.stem.rpartition("-")[2] in map(str, self._ports):
                path.unlink()

    def settings(self):
        """For a server with a new, empty repository."""
        return {"repository": f"s3://trees/{uuid.uuid4().hex}", "s3_endpoint": self.endpoint, "s3_path_style": True}


class Line(socketserver.ThreadingTCPServer):
    """Passes connections on to a port on loopback. Once `allowance` bytes have crossed, it drops them all."""

    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.endpoint, self.allowance = f"http://127.0.0.1:{self.server_address[1]}", float("inf")
        self.once, self.cut = False, threading.Event()
        self._port = port

    def finish_request(self, near, _):
        with socket.create_connection(("127.0.0.1", self._port)) as far:
            back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                self.allowance -= len(data)
                if self.allowance < 0:
                    self.allowance = float("inf") if self.once else -1
                    self.cut.set()
                    break
                sink.sendall(data)
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@contextmanager
def line_to(port):
    with Line(port) as line:
        threading.Thread(target=line.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield line
        finally:
            line.shutdown()


def refusal(status, code):
    return status, f"<Error><Code>{code}</Code><Message>As another store would say.</Message></Error>".encode()


@contextmanager
def altered(port):
    """`proxy.alter(request)` may change the request's headers, or return a status and a body in the server's place."""
    keys = Credentials(ENVIRONMENT["AWS_ACCESS_KEY_ID"], ENVIRONMENT["AWS_SECRET_ACCESS_KEY"])

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def relay(self):
            self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            proxy.asked.append((self.command, self.path, {name.lower() for name in self.headers}))
            status, body, headers = (*own, {}) if (own := proxy.alter(self)) else self.forward()
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command != "HEAD" else b"")

        def forward(self):
            kept = {name: value for name, value in self.headers.items() if name not in ("Host", "Expect")}
            request = AWSRequest(self.command, f"http://127.0.0.1:{port}{self.path}", kept, self.body)
            S3SigV4Auth(keys, "s3", ENVIRONMENT["AWS_DEFAULT_REGION"]).add_auth(request)
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as far:
                far.request(self.command, self.path, self.body, dict(request.headers))
                reply = far.getresponse()
                return reply.status, reply.read(), dict(reply.headers)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.endpoint, proxy.asked, proxy.alter = f"http://127.0.0.1:{proxy.server_port}", [], lambda request: None
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
