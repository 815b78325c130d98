"""What is particular to an ordinary user's networking. test_network.py holds it to the same policies as root's."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import treesearch
from tests.servers import COMMAND, wait_for_exit
from tests.vmm.internet import HOST, OTHER, PORT, RESOLVER, WEB, download, reaches
from tests.vmm.networked import ASK, HOLDER
from tests.vmm.test_network import child, descendants, home, host, internet, seen, start_as_nobody  # noqa: F401
from tests.vmm.unprivileged import NOBODY, as_nobody

# ruff: noqa: F811

# It fetches the file, sends it back, and keeps what is returned.
FETCH = "from urllib.request import urlopen as u; open('/got', 'wb').write(u('http://web.test', u('http://web.test').read()).read())"
OVER_UDP = rf"""
import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("", 123))
udp.sendto(b"id\1\0\0\1\0\0\0\0\0\0\3web\4test\0\0\1\0\1", ("{RESOLVER}", 53))
print(socket.inet_ntoa(udp.recv(999)[-4:]))
"""
# Runs each of its arguments where Firecracker would run, and prints how it ended.
AS_FIRECRACKER = f"""
import asyncio, contextlib, subprocess, sys
from vmm.confinement import netns
from vmm.network import gateway
async def main():
    async with gateway.open_gateway("{RESOLVER}") as opened:
        await (network := opened.new_network()).build()
        with contextlib.ExitStack() as held:
            for line in sys.argv[1:]:
                print(subprocess.run([*netns.join(network.namespace, held), "sh", "-c", line]).returncode)
        await network.close()
asyncio.run(main())
"""
# Runs out of descriptors in the middle of the helper's reply, and then meets an error that nobody foresaw.
MISHAPS = f"""
import asyncio, contextlib, os, resource
from vmm.machine import MachineError
from vmm.network import gateway, router
async def main():
    async with gateway.open_gateway("{RESOLVER}") as opened:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        before, taken = len(os.listdir("/proc/self/fd")), []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(1))
        for _ in range(3):
            os.close(taken.pop())
        try:
            opened.links.add(None, (), veth=False)
        except MachineError as error:
            print(error)
        for each in taken:
            os.close(each)
        made = opened.links.add(None, (), veth=False)[1]
        assert len(os.listdir("/proc/self/fd")) == before + len(made)
    router._host_addresses = lambda: int("unforeseen")
    async with gateway.open_gateway("{RESOLVER}"):
        pass
asyncio.run(main())
"""
STOPPED = f"""
import asyncio, os, pathlib, signal
from vmm.network import gateway, helper
async def main():
    async with gateway.open_gateway("{RESOLVER}") as opened:
        stopped, helper.TIMEOUT = opened.links._process, 10
        children = " ".join(each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/children"))
        [pasta] = {{*map(int, children.split())}} - {{stopped.pid}}
        for pid in (stopped.pid, pasta):
            os.kill(pid, signal.SIGSTOP)
        await (network := opened.new_network()).build()
        print(stopped.returncode, len(network.stalls(0)))
        os.kill(pasta, signal.SIGCONT)
        await network.close()
asyncio.run(main())
"""


def status(pid):
    return dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())


def test_an_ordinary_user_downloads_by_name_and_a_crash_leaves_nothing(host, server, home):
    tree = start_as_nobody(server, home).tree(network={"deny": ["0.0.0.0/0"], "allow": ["web.test", RESOLVER]})
    sandbox = tree.root.branch()[0]
    fetched = sandbox.run(f'python3 -IS -c "{FETCH}"; sha256sum /got', timeout=300)
    assert fetched.stdout.split()[0] == hashlib.sha256(download()).hexdigest(), fetched.stderr
    assert sandbox.run(["python3", "-IS", "-c", OVER_UDP]).stdout == f"{WEB}\n"
    assert sandbox.run(f"{reaches(OTHER)}; {reaches(HOST)}").stdout == "closed\nclosed\n"
    assert host.leftovers() == (set(), "")

    started = descendants(server.process.pid)
    helper, pasta = child(server, "helper"), child(server, "--netns")
    assert status(pasta)["Uid"].split() == [str(NOBODY)] * 4
    assert f"pid={pasta}," not in host.run(host.host, "ss -Hltnp")
    # No monitor is in the user namespace that owns the rules.
    owners = {pid for pid in descendants(server.process.pid) if same_user_namespace(pid, helper)}
    assert owners == {helper, pasta}
    server.kill()
    wait_for_exit(started)


def same_user_namespace(one, other):
    try:
        return os.path.samefile(f"/proc/{one}/ns/user", f"/proc/{other}/ns/user")
    except FileNotFoundError:
        return False


@pytest.mark.slow
def test_a_monitor_can_open_its_tap_but_can_neither_change_rules_nor_send(host, home):
    python = f"{sys.executable} -c"
    attach = f"{python} 'from vmm.confinement.netns import *; attach(os.open(TUN, os.O_RDWR))'"
    send = f"""{python} 'import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("{WEB}", {PORT}))'"""
    command = [*as_nobody(home), sys.executable, "-c", AS_FIRECRACKER, attach, "nft flush ruleset", send]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr.count("Operation not permitted")) == (["0", "1", "1"], 2), done.stderr


@pytest.mark.slow
def test_a_lack_of_descriptors_or_an_unforeseen_error_is_named_and_hangs_nothing(host, home):
    done = subprocess.run(
        [*as_nobody(home), sys.executable, "-c", MISHAPS], capture_output=True, text=True, timeout=300
    )
    assert "ulimit -Hn" in done.stdout, done.stderr
    assert re.search("networking cannot start: .*unforeseen", done.stderr), done.stderr


@pytest.mark.slow
def test_a_stopped_helper_is_replaced_and_a_stopped_pasta_is_a_stall(host, home):
    command = [*as_nobody(home), sys.executable, "-c", STOPPED]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout == "-9 1\n", done.stderr


@pytest.mark.slow
def test_the_loss_of_pasta_is_a_fault_and_is_repaired(host, server, home):
    client = start_as_nobody(server, home)
    tree, late, own = client.tree(network=True), "203.0.113.12", "203.0.113.2"
    [sandbox], [unplugged] = client.tree(network={"allow": [HOST]}).root.branch(), client.tree().root.branch()
    sandbox.run(f"mkfifo /tmp/ask /tmp/told; python3 -IS -c '{HOLDER}' >/dev/null 2>&1 &")
    assert sandbox.run(ASK).stdout == "True True True\n"
    key = {"X-API-Key": client.api_key}
    made = httpx.post(
        f"{client.url}/sandboxes", json={"templateID": "base", "timeout": 3600}, headers=key, timeout=None
    )
    interpreter = {"E2b-Sandbox-Id": made.json()["sandboxID"], "E2b-Sandbox-Port": "49999"}
    interpreter["X-Access-Token"] = made.json().get("envdAccessToken") or ""
    waits = f"exec 3<>/dev/tcp/{WEB}/80; until : </dev/tcp/{late}/{PORT}; do sleep 0.1; done"
    code = {"language": "bash", "code": f"({waits}) 2>/dev/null"}
    with ThreadPoolExecutor(2) as background:
        cell = background.submit(httpx.post, f"{client.url}/execute", json=code, headers=interpreter, timeout=None)
        step = background.submit(tree.root.expand, [{"run": ["bash", "-c", waits], "timeout": 300}])
        while not (step.done() or cell.done() or host.run(host.world, "ss -Htn sport 80").count("ESTAB") == 2):
            time.sleep(0.1)
        for pid in (child(server, "helper"), child(server, "--netns")):
            os.kill(pid, signal.SIGKILL)
        host.run(host.world, f"ip addr add {late}/24 dev wan")
        with pytest.raises(treesearch.TreesearchError, match="lost its network, by a fault of the server: pasta ended"):
            step.result()
        with pytest.raises(httpx.RemoteProtocolError):  # An unfinished reply is how a cell fails.
            cell.result()
    assert len(list(tree.nodes())) == 1

    host.run(host.host, f"ip addr add {own}/24 dev wan")
    assert unplugged.run("true").exit_code == 0
    url = f"{client.url}/sandboxes/{sandbox.id}/network"
    httpx.put(url, json={"allowOut": [HOST]}, headers=key, timeout=None).raise_for_status()
    with pytest.raises(treesearch.TreesearchError, match="lost its network"):  # It may have been downloading.
        sandbox.run("true")
    assert sandbox.run(f"{ASK}; {reaches('web.test')}").stdout == f"False False False\n{HOST}\n"
    assert seen(tree.root, WEB, HOST, own) == [HOST, "closed", "closed"]


@pytest.mark.slow
def test_an_ordinary_users_build_downloads(host, server, home, tmp_path):
    (context := tmp_path / "context").mkdir()
    (context / "Dockerfile").write_text(f'FROM base\nRUN python3 -IS -c "{FETCH}"\n')
    client = start_as_nobody(server, home)
    client.build(context, "fetched")
    assert client.tree(template="fetched").root.read("/got") == download()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lacking", "fix"),
    [("pasta", "package passt"), ("tun", "chmod 666"), ("namespaces", "user namespaces"), ("start", "no can do")],
)
def test_a_host_that_cannot_give_an_ordinary_user_a_network_says_why(host, home, tmp_path, lacking, fix):
    """Each lack is simulated."""
    (programs := tmp_path / "bin").mkdir()
    for program in Path(shutil.which("pasta")).parent.iterdir():
        if lacking not in ("pasta", "start") or program.name != "pasta":
            (programs / program.name).symlink_to(program)
    if lacking == "start":
        (programs / "pasta").write_text("#!/bin/sh\necho no can do; exit 1")
        (programs / "pasta").chmod(0o755)
    prefix = as_nobody(home, [programs], [] if lacking == "tun" else ["/dev/net/tun"])
    if lacking == "namespaces":  # A user who has no id in a namespace can make none inside it.
        prefix += ["unshare", "--user"]
    prefix += ["env", f"PATH={programs}", f"TREESEARCH_DNS={RESOLVER}"]

    def run(*arguments):
        return subprocess.run([*prefix, COMMAND, *arguments, "--network"], capture_output=True, text=True)

    served = run("serve", "--port", "0")
    assert served.returncode and fix in " ".join(served.stderr.split()), served.stderr
    [finding] = (each for each in json.loads(run("doctor").stdout) if each["check"] == "networking")
    assert finding["status"] == "failed" and fix in f"{finding['detail']} {finding['fix']}"
