import gzip
import json
import os
import struct
import tarfile

import pytest

import treesearch
from tests.servers import cli
from tests.treesearch.builds import registries
from tests.treesearch.builds.registries import LOGIN, Image, digest, index, member, symlink, tar

OVERLAYBD = "containerd.io/snapshot/overlaybd/"
TURBO = {f"{OVERLAYBD}version": "0.1.0-turbo.ociv1"}


def said(root, *commands):
    [child] = root.expand(["; echo '|'; ".join(commands)], user="root")
    assert child.observation.stderr == ""
    return [" ".join(part.split()) for part in child.observation.stdout.split("|")]


def pulled(client, image, name, **options):
    client.pull(image, name, **options)
    return client.tree(template=name).root


def names(client):
    return {template.name for template in client.templates()}


def test_layers_stack_as_a_container_runtime_stacks_them(client, registry, busybox, tmp_path):
    capability = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode()
    xattrs = {"SCHILY.xattr.security.capability": capability, "SCHILY.xattr.com.apple.provenance": "x"}
    big, outside = os.urandom(1 << 20) + bytes(2 << 20) + b"end", tmp_path / "escaped"
    lower = tar(
        *(member(name, b"old") for name in ("d/gone", "d/stays", "d/deep/gone", "opaque/old", "real/kept", "was-file")),
        member("was-folder/inside"),
        symlink("via", "real"),
        symlink("was-link", "/real"),
        symlink("out", str(tmp_path)),
        member("first", b"shared"),
    )
    upper = tar(
        member("d/.wh.gone"),
        member("d/.wh.deep"),
        member("opaque/new"),
        member("opaque/.wh..wh..opq"),
        member("was-file/"),
        member("was-folder", b"now a file"),
        member("was-link/"),
        member("was-link/.wh..wh..opq"),
        member("via/through"),
        member("second", type=tarfile.LNKTYPE, linkname="./first"),
        member("owned/", uid=1234, gid=99, mode=0o2750, mtime=1_000_000_000),
        member("owned/setuid", b"x", uid=1234, gid=99, mode=0o4711, mtime=1_100_000_000),
        member(
            "able/busybox", registries.debian_file("busybox-static", "bin/busybox").read_bytes(), pax_headers=xattrs
        ),
        member("pipe", type=tarfile.FIFOTYPE),
        member("zero", type=tarfile.CHRTYPE, devmajor=1, devminor=5),
        member("big", big),
        member(os.fsdecode(b"odd/\xff \n" + b"n" * 200)),
        member("../../climbed"),
        member(f"../../../../../..{outside}"),
        member("out/linked"),
        member("proc/sys/kernel/hostname", b"taken"),
    )
    image = Image(busybox, lower, upper, compression="+zstd", Env=["COLOUR=a=b"], WorkingDir="/srv/app", User="app")
    root = pulled(client, registry.push("stacked", Image(busybox, architecture="arm64"), image), "stacked")
    checks = {
        "ls -A /d /opaque /real /was-link": "/d: stays /opaque: new /real: kept through /was-link:",
        "stat -c %F /was-file /was-folder /was-link /pipe": "directory regular file directory fifo",
        "stat -c '%h %s' /second; stat -c %t,%T /zero": "2 6 1,5",
        "stat -c '%u:%g %a %Y' /owned /owned/setuid": "1234:99 2750 1000000000 1234:99 4711 1100000000",
        "grep -c localhost /etc/hosts; grep -c nameserver /etc/resolv.conf": "2 1",
        "sha256sum < /big": f"{digest(big)[7:]} -",
        "ls /odd/* >/dev/null && ls /climbed; hostname": "/climbed sandbox",
        f"ls {tmp_path}": "escaped linked",
    }
    assert dict(zip(checks, said(root, *checks), strict=True)) == checks
    assert not list(tmp_path.iterdir())
    [child] = root.expand(['echo "$(id -un) $PWD $COLOUR"; /able/busybox grep CapPrm /proc/self/status'])
    assert child.observation.stdout.split() == ["app", "/srv/app", "a=b", "CapPrm:", "0000000000002000"]


def test_images_on_one_base_store_it_once(server, registry, busybox):
    client, shared = server.start(), tar(member("data", os.urandom(12 << 20)))
    client.pull(registry.push("one", Image(busybox, shared, tar(member("one")))), "one")
    before, log = server.stored_bytes(), []
    root = pulled(client, registry.push("two", Image(busybox, shared, tar(member("two")))), "two", on_log=log.append)
    assert log.count("cached") == 2 and server.stored_bytes() - before < 6 << 20
    client.delete_template("one")
    client.prune_build_cache()
    assert said(root, "wc -c < /data", "ls /tw* /on* 2>/dev/null") == [str(12 << 20), "/two"]
    assert client.check().problems == []


def test_an_image_with_no_shell_runs_programs(client, tmp_path):
    program = registries.debian_file("busybox-static", "bin/busybox").read_bytes()
    image, other = Image(tar(member("echo", program))), Image(tar(member("other")))
    tagged = [
        each.descriptor | {"annotations": {"org.opencontainers.image.ref.name": tag}}
        for tag, each in (("other", other), ("v1", image))
    ]
    (tmp_path / "blobs/sha256").mkdir(parents=True)
    (tmp_path / "index.json").write_bytes(index(*tagged))
    for key, blob in (image.blobs | other.blobs).items():
        (tmp_path / "blobs/sha256" / key[7:]).write_bytes(blob)
    with pytest.raises(treesearch.InvalidRequest, match="choose one with `tag`: other, v1"):
        client.pull(tmp_path, "bare")
    program, line = pulled(client, tmp_path, "bare", tag="v1").expand([["/echo", "hi"], "echo hi"])
    assert (program.observation.stdout, line.observation.exit_code) == ("hi\n", 127)


def test_the_command_pulls_what_docker_saves(client, busybox, tmp_path):
    image = Image(busybox, busybox, Cmd=["sh"])
    listing = [{"Config": "c.json", "RepoTags": ["app:latest"], "Layers": ["a/layer.tar", "b/layer.tar"]}]
    files = member("manifest.json", json.dumps(listing).encode()), member("c.json", image.config)
    saved = tar(*files, member("a/layer.tar", busybox), symlink("b/layer.tar", "../a/layer.tar"))
    (tmp_path / "app.tgz").write_bytes(gzip.compress(saved, 1))
    done = cli("pull", "app.tgz", "--name", "saved", "--tag", "docker.io/library/app", client=client, cwd=tmp_path)
    assert "Layer 2 of 2" in done.stderr and json.loads(done.stdout)["cmd"] == ["sh"]
    assert said(client.tree(template="saved").root, "readlink /bin/sh") == ["busybox"]
    for content, cause in (
        (saved[:900_000], "not a whole tar"),
        (b"text", "not a whole tar"),
        (busybox, "docker save"),
    ):
        (tmp_path / "bad.tar").write_bytes(content)
        with pytest.raises(treesearch.InvalidRequest, match=cause):
            client.pull(tmp_path / "bad.tar", "bad")


def test_each_failure_names_its_cause_and_leaves_no_template(client, registry):
    def refused(kind, cause, reference, **options):
        with pytest.raises(kind, match=cause):
            client.pull(reference, "refused", **options)

    refused(treesearch.NotFound, "has no latest; check the image's name", f"{registry.address}/absent")
    foreign = [Image(tar(), architecture=each) for each in ("arm64", "s390x")]
    refused(treesearch.Incompatible, "for linux/arm64, linux/s390x", registry.push("foreign", *foreign))
    reference = registry.push("rotten", Image(layer := tar(member("f", b"fresh")), compression=""))
    registry.file(digest(layer)).write_bytes(layer.replace(b"fresh", b"stale"))
    refused(treesearch.Damaged, f"{digest(layer)} does not match", reference)
    refused(treesearch.InvalidRequest, "whiteout of nothing", registry.push("up", Image(tar(member("a/.wh...")))))
    turbo = Image(tar(), annotate=lambda _: TURBO)
    refused(treesearch.InvalidRequest, "turbo-OCI", registry.push("turbo", turbo))
    with registries.with_passwords(registry.folder) as locked:
        refused(treesearch.Forbidden, "password", f"{locked.address}/foreign", login=LOGIN | {"password": "x"})
        refused(treesearch.Incompatible, "arm64", f"{locked.address}/foreign", login=LOGIN)
        elsewhere = LOGIN | {"registry": registry.address}
        refused(treesearch.Forbidden, "give a username", f"{locked.address}/foreign", login=elsewhere)
    assert "refused" not in names(client)


@pytest.mark.slow
def test_a_full_guest_disk_is_named(client, registry, busybox, build):
    large = registry.push("large", Image(tar(member("f", b"x" * (20 << 20)))))
    with pytest.raises(treesearch.NoSpace, match=r"/f: No space left.*raise `disk_mib`"):
        client.pull(large, "full", disk_mib=16)
    small = registry.push("small", Image(busybox))
    with pytest.raises(treesearch.BuildFailed, match=r"(?s)line 2.*raise `disk_mib`"):
        build(f"FROM {small}\nRUN cat /dev/zero > /f", name="full", disk_mib=16)
    assert "full" not in names(client)


@pytest.mark.slow
def test_a_build_starts_from_images_and_from_scratch(registry, busybox, build):
    image = registry.push("tools", Image(busybox, Env=["PATH=/bin", "KEPT=yes"]))
    root = build(
        f"""ARG IMAGE
        FROM $IMAGE AS maker
        RUN echo "$KEPT $PWD" > /note
        FROM scratch
        COPY --from={image} /bin/busybox /cat
        COPY --from=maker note .
        """,
        build_args={"IMAGE": image},
    )
    assert root.expand([["/cat", "note"]])[0].observation.stdout == "yes /\n"


def test_a_private_image_is_asked_for_once_with_dockers_login(client, registry, locked, busybox, tmp_path, monkeypatch):
    unpadded = tar(member("last", b"unpadded"))[:520]
    registry.push("team/app", Image(busybox, unpadded, User="12345"))
    with registries.in_front_of(locked) as proxy:
        (tmp_path / "Dockerfile").write_text("ARG HOST\nFROM $HOST/team/app\nCOPY --chown=1234 Dockerfile /copied")
        auths = {proxy.address: {"auth": registries.packed(**LOGIN)}}
        (tmp_path / "config.json").write_text(json.dumps({"auths": auths}))

        def build(**options):
            return client.build(tmp_path, "team", build_args={"HOST": proxy.address}, **options)

        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        first = build()
        proxy.asked.clear()
        assert build() == first and proxy.asked == []
        with pytest.raises(treesearch.Forbidden, match="docker login"):
            build(saved_logins=[])
        (tmp_path / "config.json").write_text(json.dumps({"credsStore": "absent"}))
        with pytest.raises(treesearch.Forbidden, match="docker-credential-absent cannot be run"):
            build()
        registry.push("team/app", Image(busybox, annotate=lambda _: TURBO))
        with pytest.raises(treesearch.InvalidRequest, match="turbo"):  # Which shows that it saw the tag move.
            client.pull(f"{proxy.address}/team/app", "moved", login=LOGIN)
    [child] = client.tree(template="team").root.expand(["id -u; id -G; stat -c %u:%g /copied; cat /last"])
    assert child.observation.stdout.split() == ["12345", "0", "1234:1234", "unpadded"]


@pytest.mark.slow
def test_an_image_for_a_cpu_level_is_taken_only_if_guests_have_it(client, registry, busybox):
    root = pulled(client, registry.push("v2", Image(busybox, architecture="amd64/v2")), "v2")
    highest = registry.push("v4", Image(busybox, architecture="amd64/v4"))
    if b"avx512vl" in root.read("/proc/cpuinfo"):
        client.pull(highest, "v4")
    else:
        with pytest.raises(
            treesearch.Incompatible, match=r"for linux/amd64/v4, and this server's guests lack .*avx512"
        ):
            client.pull(highest, "v4")
