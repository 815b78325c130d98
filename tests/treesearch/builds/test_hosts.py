"""Builds that depend on the server's host: its network and its disk."""

import os

import pytest

import treesearch
from tests.treesearch.builds.registries import Image, member, tar
from tests.vmm.internet import HOST, RESOLVER, Internet, reaches
from vmm.bootimage import base_disk, boot_files, cache_dir

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="namespaces and mounts need root")]


def test_run_has_the_servers_network_unless_told_otherwise(server, tmp_path):
    boot_files(cache_dir(), print)  # while there is still a way to Debian
    base_disk(cache_dir(), print)
    (context := tmp_path / "context").mkdir()
    (context / "Dockerfile").write_text(f"FROM base\nRUN ({reaches('web.test')}) > /seen")
    with Internet() as internet, internet.on_host():
        client = server.start(network=True, dns=RESOLVER)
        client.build(context, "online")
        client.build(context, "offline", network=False)
        seen = [client.tree(template=name).root.read("/seen").decode().strip() for name in ("online", "offline")]
    assert seen == [HOST, "closed"]


def test_a_full_disk_on_the_server_is_named_and_leaves_nothing(server, registry, busybox):
    # A small file system for scratch files alone, which only the server sees and which goes with it.
    (folder := server.data_dir / "run").mkdir(parents=True)
    mount = f'mount -t tmpfs -o size=400m tmpfs {folder} && exec "$@"'
    client = server.start(["unshare", "--mount", "sh", "-c", mount, "sh"])
    huge = registry.push("huge", Image(tar(member("f", bytes(410 << 20))), compression="+zstd"))
    with pytest.raises(treesearch.NoSpace, match="the server's disk is full"):
        client.pull(huge, "app")
    assert [template.name for template in client.templates()] == ["base"]
    client.pull(registry.push("modest", Image(busybox)), "app", memory_mib=128)
    assert client.tree(template="app").root.expand(["echo ok"])[0].observation.stdout == "ok\n"
