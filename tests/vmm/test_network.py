"""Real servers with networking on, each inside a namespace with no way out. Nothing is sent to any other address."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from ipaddress import IPv4Address, ip_network
from pathlib import Path

import httpx
import pytest
from pydantic import ValidationError

import treesearch
from tests.servers import Server, cli, keeps_hot_vms, wait_for_exit
from tests.vmm.internet import HOST, HOST_PRIVATE, MANY, METADATA, OTHER, PRIVATE, RESOLVER, WEB, Internet, reaches
from tests.vmm.machines import monitor_under_test
from tests.vmm.networked import ASK, HOLDER
from tests.vmm.unprivileged import as_nobody, give_away, may_make_namespaces
from treesearch.models.network import Network
from treesearch.worker import base_template
from vmm.bootimage import base_disk, boot_files, cache_dir
from vmm.bootimage.debian import unpacked_packages
from vmm.bootimage.envd_files import packed_envd
from vmm.gvisor import runsc
from vmm.network import rules
from vmm.network.policy import Policy

ON = {"network": True, "dns": RESOLVER}


@pytest.fixture(scope="module")
def internet():
    if os.geteuid():
        pytest.skip("making the tests' own internet needs root")
    boot_files(cache_dir(), print)  # while there is still a way to Debian
    base_disk(cache_dir(), print)
    with Internet() as internet:
        yield internet


@pytest.fixture(scope="module")
def gvisor_files():
    return runsc.find(cache_dir(), None, print), packed_envd(cache_dir(), print)


@pytest.fixture
def host(internet):
    with internet.on_host():
        yield internet


@pytest.fixture(scope="module")
def home(internet, tmp_path_factory):
    """An ordinary user's, with a copy of what has been built and booted."""
    if not (shutil.which("pasta") and may_make_namespaces()):
        pytest.skip("it needs the package passt, and user namespaces for ordinary users")
    copy_cache(home := tmp_path_factory.mktemp("home"))
    yield home
    shutil.rmtree(home)


def copy_cache(home, *more):
    cache = cache_dir()
    files, disk = boot_files(cache, print), base_disk(cache, print)
    booted = cache / "snapshots" / base_template.version(files, disk, monitor_under_test().compatibility)
    built = *vars(files).values(), disk, unpacked_packages(cache, print), cache / "firecracker-for-tests"
    for each in filter(os.path.exists, (*built, booted, *more)):
        (shelf := home / "cache" / each.parent.relative_to(cache)).mkdir(parents=True, exist_ok=True)
        subprocess.run(["cp", "-a", "--sparse=always", each, shelf], check=True)
    give_away(home)


def start_as_nobody(server, home, settings=ON):
    server.data_dir.mkdir(exist_ok=True)
    # A copy, since some of its files may be links to root's cache.
    subprocess.run(["cp", "-a", server.data_dir, copy := server.data_dir.with_name("copy")], check=True)
    shutil.rmtree(server.data_dir)
    give_away(copy.rename(server.data_dir))
    firecracker = filter(None, [os.path.dirname(os.environ.get("TREESEARCH_FIRECRACKER", ""))])
    accelerator = "kvm" if monitor_under_test().compatibility.accelerator == "kvm" else "emulated"
    return server.start(as_nobody(home, [server.data_dir, *firecracker]), **settings, accelerator=accelerator)


@pytest.fixture(params=["root", pytest.param("user", marks=pytest.mark.slow)])
def who(request):
    return request.param


@pytest.fixture
def start(who, host, request):
    """Starts a server with networking on."""
    if who == "root":
        return lambda server: server.start(**ON)
    return lambda server: start_as_nobody(server, request.getfixturevalue("home"))


def child(server, word):
    started = descendants(server.process.pid)
    [pid] = (pid for pid, command in started.items() if word in command and not command.startswith("sh "))
    return pid


def descendants(pid):
    """Their commands, by process id."""
    found = {}
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):
            for each in map(int, children.read_text().split()):
                found |= {each: Path(f"/proc/{each}/cmdline").read_text().replace("\0", " ")} | descendants(each)
    return found


def seen(node, *addresses):
    [child] = node.expand(["; ".join(map(reaches, addresses))])
    return child.observation.stdout.split()


def test_policies_hold_for_cold_hot_and_sibling_guests(host, server, start, who):
    client = start(server)
    tree = client.tree(network=True)
    assert seen(tree.root, "web.test", OTHER, "missing.test") == [HOST, HOST, "closed"]
    assert seen(tree.root, HOST, HOST_PRIVATE, PRIVATE, "inner.test", METADATA) == ["closed"] * 5
    assert seen(client.tree().root, WEB, "web.test") == ["closed"] * 2
    clones = tree.root.expand([reaches(WEB)] * 3)
    assert [clone.observation.stdout.strip() for clone in clones] == [HOST] * 3
    [looked_up] = tree.root.expand(["getent ahostsv4 many.test; cat /proc/net/if_inet6"])
    assert set(re.findall(r"203[\d.]+", looked_up.observation.stdout)) == set(MANY)  # too long for one datagram
    assert "eth0" not in looked_up.observation.stdout

    tree.update(network={"deny": [WEB, "other.test"], "allow": ["10.9.0.8/29", HOST]})
    [hot] = looked_up.expand(["; ".join(map(reaches, (WEB, "other.test", PRIVATE, HOST_PRIVATE, HOST)))])
    assert hot.timings.start == "hot" or not keeps_hot_vms(client)
    *outside, on_host = hot.observation.stdout.split()
    assert outside == ["closed", "closed", HOST_PRIVATE, "closed"]
    assert IPv4Address(on_host) in rules.LINKS if who == "root" else on_host == HOST

    tree.update(network={"deny": ["0.0.0.0/0", "::/0"], "allow": ["*.Web.Test", "inner.test"]})
    assert seen(tree.root, WEB, "web.test", "a.web.test", OTHER, "inner.test") == [
        "closed",
        "closed",
        HOST,
        *["closed"] * 2,
    ]
    assert seen(tree.root, WEB) == [HOST]  # A fork may hold an address that another guest looked up.
    [secret] = tree.root.expand(["getent hosts other.test"])
    assert secret.observation.exit_code == 2

    tree.update(network={"allow": ["0.0.0.0/0"]})
    port = client.url.rpartition(":")[2]
    assert seen(tree.root, WEB, HOST, PRIVATE) == [HOST, "closed", "closed"]
    [api] = tree.root.expand([["bash", "-c", f": </dev/tcp/169.254.0.22/{port}"]])
    assert "refused" in api.observation.stderr
    tree.update(network={"allow": [METADATA, str(rules.ROUTER.network)]})  # pasta can lead these two to the host.
    assert seen(tree.root, METADATA, rules.ROUTER.ip, rules.PASTA) == [HOST, "closed", "closed"]
    tree.update(network=False)
    assert seen(hot, WEB) == ["closed"]
    server.stop()
    assert host.leftovers() == (set(), "")


def test_a_sandbox_cannot_be_reached_even_by_one_that_is_allowed_to(host, server, start, who):
    tree = start(server).tree(network={"allow": [str(rules.LINKS)]})
    listener, caller = tree.root.branch(2)
    listen = "import os, socket; s = socket.create_server(('', 80)); os.fork() or s.accept() + s.accept()"
    assert listener.run(["python3", "-IS", "-c", listen]).exit_code == 0
    assert listener.run(["bash", "-c", ": </dev/tcp/169.254.0.21/80"]).exit_code == 0
    listed = host.run(host.host if who == "root" else child(server, "helper"), "ip -br link")
    links = [rules.VethPair(int(number)) for number in re.findall(r"tsnet(\d+)", listed)]
    assert len(links) >= 2
    knocks = (f"timeout 2 bash -c ': </dev/tcp/{link.plain}/80' && echo open &" for link in links)
    assert caller.run(f"{' '.join(knocks)} wait; echo done").stdout == "done\n"


@pytest.mark.slow
def test_without_root_gvisor_has_a_network_whose_connections_a_capture_resets(gvisor_files, host, server, home):
    copy_cache(home, *gvisor_files)
    client = start_as_nobody(server, home)
    tree = client.tree(network={"allow": [HOST]}, runtime="gvisor")
    assert seen(tree.root, "web.test", PRIVATE, METADATA) == [HOST, "closed", "closed"]
    [sandbox] = tree.root.branch()
    sandbox.run(f"mkfifo /tmp/ask /tmp/told; python3 -IS -c '{HOLDER}' >/dev/null 2>&1 &")
    assert sandbox.run(ASK).stdout == "True True True\n"
    [fork] = sandbox.checkpoint().expand([ASK])
    assert fork.observation.stdout == sandbox.run(ASK).stdout == "False False False\n"
    assert sandbox.run(reaches(WEB)).stdout.split() == seen(fork, WEB) == [HOST]
    tree.update(network=False)
    assert seen(fork, WEB) == ["closed"]

    server.stop()
    assert host.leftovers() == (set(), "")
    assert seen(start_as_nobody(server, home, {}).node(fork.id), WEB) == ["closed"]


@pytest.mark.slow
@pytest.mark.vm_only("Open connections")
def test_open_connections_end_with_a_change_of_policy_and_in_a_fork(host, server, start):
    client = start(server)
    sandbox = client.start(client.tree(network={"allow": [HOST]}).root.id)
    sandbox.run(f"mkfifo /tmp/ask /tmp/told; python3 -IS -c '{HOLDER}' >/dev/null 2>&1 &")
    assert sandbox.run(ASK).stdout == "True True True\n"
    # After so large a change, a checkpoint moves a sandbox on QEMU to a new monitor.
    sandbox.run("head -c 128M /dev/zero > /dev/shm/big; rm /dev/shm/big")
    [fork] = sandbox.checkpoint().expand([ASK])
    assert (fork.observation.stdout, sandbox.run(ASK).stdout) == ("False False False\n", "True True True\n")

    # The longest lists that there can be, which an ordinary user must fit in a netlink message of the usual size.
    allow = [f"10.{n // 250}.{n % 250}.0/25" for n in range(1000)]
    deny = [OTHER, *(f"198.51.{n // 10}.{n % 10 * 8}/30" for n in range(999))]
    url, key = f"{client.url}/sandboxes/{sandbox.id}/network", {"X-API-Key": client.api_key}
    httpx.put(url, json={"allowOut": allow, "denyOut": deny}, headers=key, timeout=None).raise_for_status()
    assert sandbox.run(ASK).stdout == "True False False\n"


@pytest.mark.slow
def test_servers_share_a_host_and_snapshots_and_a_crash_leaves_nothing(host, server, start, tmp_path):
    [unplugged] = server.start().tree("kept").root.expand([reaches(WEB)])
    assert unplugged.observation.stdout == "closed\n"
    server.stop()

    with Server(tmp_path / "second") as second:
        neighbour = second.start(**ON).tree(network=True)
        client = start(server)
        client.tree("kept", network=True)
        [online] = client.node(unplugged.id).expand([reaches("web.test")])
        assert online.observation.stdout.split() == seen(neighbour.root, WEB) == [HOST]
        online.branch()
        started = descendants(server.process.pid)
        server.kill()
        wait_for_exit(started)
        assert seen(neighbour.root, "web.test", HOST) == [HOST, "closed"]
        second.kill()
    assert host.leftovers() == (set(), "")

    client = server.start()
    with pytest.raises(treesearch.InvalidRequest, match="TREESEARCH_NETWORK"):
        seen(client.node(online.id), WEB)
    client.tree("kept", network=False)
    assert seen(client.node(online.id), WEB) == ["closed"]
    server.stop()
    client = server.start(**ON)
    client.tree("kept", network=True)
    assert seen(client.node(online.id), WEB) == [HOST]


@pytest.mark.slow
@pytest.mark.parametrize(("forwards", "dns", "fix"), [(0, RESOLVER, "sysctl -w"), (1, "dns.test", "TREESEARCH_DNS")])
def test_a_host_that_cannot_give_a_network_says_why(internet, tmp_path, forwards, dns, fix):
    with Internet() as own, own.on_host():
        own.run(own.host, f"echo {forwards} > /proc/sys/net/ipv4/ip_forward")
        done = cli("serve", "--data-dir", tmp_path, "--port", 0, env={"TREESEARCH_NETWORK": "1", "TREESEARCH_DNS": dns})
    assert done.returncode
    assert fix in " ".join(done.stderr.split())


def test_a_server_with_networking_off_refuses_at_once(client, tree):
    for ask in (lambda: client.tree(network=True), lambda: tree.update(network={"deny": [WEB]})):
        with pytest.raises(treesearch.InvalidRequest, match="TREESEARCH_NETWORK"):
            ask()


@pytest.mark.parametrize("allow", [(), ("0.0.0.0/0",), ("128.0.0.0/1", "0.0.0.0/1", "*")])
def test_the_rules_as_written_close_metadata_services_and_private_ranges(allow):
    learned = ["169.254.169.254"]
    script = rules.for_guest(rules.VethPair(0), Policy(allow, ()), learned)
    verdicts = re.findall(r"ct original ip daddr \{ (.*) \} (.*)", script)
    for address in (*learned, "100.100.100.200", "168.63.129.16", "10.0.0.1", "172.31.0.2", "192.168.1.1", "127.0.0.1"):
        matching = (
            v for listed, v in verdicts if any(IPv4Address(address) in ip_network(n) for n in listed.split(", "))
        )
        assert next(matching) == "goto refuse"


def test_entries_are_made_canonical_or_refused_by_name():
    given = ["\ufeff Example.COM.\r\n", "*.bücher.example", "10.1.2.3/8", "192.0.2.1/32"]
    assert Network(allow=given).allow == ["example.com", "*.xn--bcher-kva.example", "10.0.0.0/8", "192.0.2.1"]
    for bad in (
        "",
        "https://example.com",
        "example.com:443",
        "192.0.2.256",
        "10.0.0.0/33",
        "a.*.b",
        "a } accept",
        "a\nb",
    ):
        with pytest.raises(ValidationError, match="is not an address"):
            Network(deny=[bad])
    with pytest.raises(ValidationError, match="no IPv6"):
        Network(allow=["2001:db8::1"])
