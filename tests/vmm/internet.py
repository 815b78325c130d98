"""A small internet of namespaces with no way out, and the program that its hosts run."""

import http.server
import json
import os
import random
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dns.message
import dns.rcode
import dns.rrset

from vmm.confinement import netns
from vmm.process import tethered

HOST, WEB, OTHER, RESOLVER = "203.0.113.1", "203.0.113.10", "203.0.113.11", "203.0.113.53"
HOST_PRIVATE, PRIVATE = "10.9.0.1", "10.9.0.10"
METADATA = "169.254.169.254"
"""Here it is one more address of `world`."""
CHECKOUT = Path(__file__).parents[2]
PORT = 7000
MANY = [f"203.0.113.{number}" for number in range(100, 200)]
ZONE = {"web.test.": [WEB], "a.web.test.": [WEB], "other.test.": [OTHER], "inner.test.": [PRIVATE], "many.test.": MANY}


class Internet(ExitStack):
    """`host` is where servers run. Its one link leads to `world`, which has every other address."""

    def __enter__(self):
        self.host, self.world = self._machine(), self._machine()
        self.run(self.host, f"ip link set lo up; ip link add wan type veth peer name wan netns {self.world}")
        for machine, addresses in {
            self.host: (HOST, HOST_PRIVATE),
            self.world: (RESOLVER, WEB, OTHER, PRIVATE),
        }.items():
            self.run(machine, "".join(f"ip addr add {each}/24 dev wan; " for each in addresses) + "ip link set wan up")
        self.run(self.world, f"ip addr add {METADATA}/32 dev wan")
        self.run(self.host, f"ip route add {METADATA} dev wan")
        self.run(self.host, "echo 1 > /proc/sys/net/ipv4/ip_forward")
        return self

    def enter(self, machine):
        return ["nsenter", f"--net=/proc/{machine}/ns/net"]

    def run(self, machine, line):
        return subprocess.check_output([*self.enter(machine), "sh", "-ec", line], text=True)

    @contextmanager
    def on_host(self):
        """Put this thread, and so the servers that it starts, in the host's namespace."""
        with open(f"/proc/{self.host}/ns/net") as host, netns.inside(host.fileno()):
            yield

    def leftovers(self):
        """The host's links and tables, once the kernel has had time to remove those of ended namespaces."""
        for _ in range(300):
            links = {link["ifname"] for link in json.loads(self.run(self.host, "ip -json link"))} - {"lo", "wan"}
            if not links:
                break
            time.sleep(0.1)
        return links, self.run(self.host, "nft list tables")

    def _machine(self):
        command = tethered(["unshare", "--net", sys.executable, "-m", "tests.vmm.internet"])
        process = self.enter_context(subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE))
        self.callback(process.kill)
        assert process.stdout.readline()
        assert os.readlink(f"/proc/{process.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        return process.pid


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(self.client_address[0].encode() + b" " + line)


def download():
    return random.Random(0).randbytes(2 << 20)


class Web(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(download())

    def do_POST(self):
        self.reply(self.rfile.read(int(self.headers["Content-Length"])))

    def reply(self, body):
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def answer(wire):
    reply = dns.message.make_response(query := dns.message.from_wire(wire))
    if addresses := ZONE.get(name := str(query.question[0].name).lower()):
        reply.answer = [dns.rrset.from_text_list(name, 60, "IN", "A", addresses)]
    else:
        reply.set_rcode(dns.rcode.NXDOMAIN)
    return reply.to_wire(max_size=4096)


def reaches(address):
    """A shell line that prints the source that `address` sees, or "closed"."""
    talk = f"exec 3<>/dev/tcp/{address}/{PORT} && echo >&3 && read -r seen <&3 && echo $seen"
    return f"bash -c '{talk}' 2>/dev/null || echo closed"


if __name__ == "__main__":
    threading.Thread(target=socketserver.ThreadingTCPServer(("", PORT), Echo).serve_forever).start()
    threading.Thread(target=socketserver.ThreadingTCPServer(("", 80), Web).serve_forever).start()
    names = socket.socket(type=socket.SOCK_DGRAM)
    names.bind(("", 53))  # Its replies come from its first address.
    print("ready", flush=True)
    while True:
        wire, sender = names.recvfrom(4096)
        names.sendto(answer(wire), sender)
