import json
import os
import tarfile

import pytest

import treesearch
from tests.servers import cli


def output(node, command):
    [child] = node.expand([command])
    assert child.observation.exit_code == 0, child.observation
    return child.observation.stdout


def names(client):
    return [template.name for template in client.templates()]


def test_a_node_becomes_a_template_that_outlives_its_tree(client, tree):
    [node] = tree.root.expand(["head -c 300000 /dev/urandom > /f; sync; md5sum /f; sleep 999 >/dev/null 2>&1 &"])
    saved = cli("template", "save", node.id, "--name", "team/saved:v1", client=client)
    assert json.loads(saved.stdout)["source"] == f"node {node.id}"
    tree.delete()
    client.gc()
    root = client.tree(template="team/saved:v1").root
    listed = json.loads(cli("template", "ls", client=client).stdout)["templates"]
    assert "team/saved:v1" in [each["name"] for each in listed]
    client.delete_template("team/saved:v1")
    assert "team/saved:v1" not in names(client)
    seen = output(root, "echo 3 > /proc/sys/vm/drop_caches; md5sum /f; pgrep -c sleep")
    assert seen == f"{node.observation.stdout}1\n"
    with pytest.raises(treesearch.NotFound, match=r"there are: .*base"):
        client.delete_template("team/saved:v1")
    with pytest.raises(treesearch.Conflict, match="built in"):
        client.delete_template("base")


def test_the_commands_pass_on_programs(client, tree, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\n")
    for command in (["template", "save", tree.root.id], ["build", tmp_path]):
        made = cli(*command, "--name", "few", "--program", "echo", "--program", "git", client=client)
        assert json.loads(made.stdout)["programs"] == ["echo", "git"]
    assert tree.root.as_template("few").programs is None


def test_the_command_shows_a_failed_steps_output_once(client, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nRUN echo $((6 * 7)); exit 3\n")
    failed = cli("build", tmp_path, "--name", "failed", client=client)
    assert failed.returncode == 1 and failed.stderr.split().count("42") == 1 and "status 3" in failed.stderr


def test_steps_apply_and_are_cached_until_their_input_changes(client, build, tmp_path):
    dockerfile = """FROM base
        ARG WHO=nobody
        ENV GREETING="hello $WHO" PATH=/app/bin:$PATH
        USER user
        WORKDIR /app
        RUN echo "$GREETING" > made; cat /proc/sys/kernel/random/uuid > once; echo live line; sleep 999 &
        COPY --chown=user:sudo --chmod=750 src/ bin/
        """
    files = {"src/hi": "#!/bin/sh\necho one", "src/skip.log": "", ".dockerignore": "**/*.log"}
    root = build(dockerfile, files, build_args={"WHO": "world"})
    assert "live line" in build.log and "cached" not in build.log
    seen = output(root, "hi; pwd; id -un; cat made; echo $WHO.; stat -c '%n %U:%G %a' bin/*; pgrep -c sleep || true")
    assert seen.split("\n") == ["one", "/app", "user", "hello world", ".", "bin/hi user:sudo 750", "0", ""]
    first, once = build.template, root.read("/app/once")

    build(dockerfile, files, build_args={"WHO": "world"})
    assert build.log.count("cached") == 3 and build.template == first

    changed = build(dockerfile, {"src/hi": "#!/bin/sh\necho two"}, build_args={"WHO": "world"})
    assert build.log.count("cached") == 2 and output(changed, "hi; cat once") == f"two\n{once.decode()}"
    assert output(root, "hi") == "one\n"
    assert not [tree for tree in client.trees() if tree.name.startswith(".")]


@pytest.mark.slow
def test_no_cache_runs_steps_again_and_a_prune_spares_templates(client, build):
    dockerfile = "FROM base\nRUN head -c 2000000 /dev/urandom > /f; md5sum /f > /sum"
    first = build(dockerfile)
    second = build(dockerfile, no_cache=True)
    assert first.read("/sum") != second.read("/sum")
    client.get_tree(first.tree).delete()
    assert client.prune_build_cache() > 2_000_000
    assert output(second, "md5sum -c /sum") == "/f: OK\n"
    assert client.check().problems == []
    build(dockerfile)
    assert "cached" not in build.log


def test_a_failed_step_names_its_line_and_leaves_no_template(client, build):
    with pytest.raises(treesearch.BuildFailed, match=r"(?s)line 3: RUN echo.*status 7\n  why\n.*no network"):
        build("FROM base\n\nRUN echo why >&2; exit 7", name="failed")
    with pytest.raises(treesearch.BuildFailed, match=r"line 2: COPY.*absent is not in the build's context"):
        build("FROM base\nCOPY absent /", name="failed")
    with pytest.raises(treesearch.BuildFailed, match=r"still running after 0\.2 s"):
        build("FROM base\nRUN sleep 999", name="failed", timeout=0.2)
    with pytest.raises(treesearch.InvalidRequest, match=r"line 3: ADD takes only local.*\n.*line 4: RNU is not"):
        build("FROM base\nRUN true\nADD https://example.com/f /\nRNU true", name="failed")
    assert build.log == []
    with pytest.raises(treesearch.BuildFailed, match="later is not an earlier stage"):
        build("FROM base\nCOPY --from=later a b\nFROM base AS later\nCOPY --from=0 a b", name="failed")
    with pytest.raises(treesearch.InvalidRequest, match="cannot shrink"):
        build("FROM base", name="failed", disk_mib=4096)
    assert "failed" not in names(client)


def test_declarations_are_noted_and_a_shell_and_cache_mounts_serve(build):
    root = build(
        """FROM base
        LABEL a=b
        EXPOSE 80
        VOLUME ["/data"]
        SHELL ["bash", "-c"]
        RUN --mount=type=cache,target=/var/c --network=none [[ -d /var/c ]] && echo {1..3} > /data/f
        """
    )
    assert root.read("/data/f") == b"1 2 3\n"
    assert build.log[1:3] == ["line 2: LABEL a=b", "passed over, since a template keeps no labels"]
    assert sum("passed over" in line for line in build.log) == 4


def test_a_start_command_is_running_in_every_fork(client, build):
    root = build('FROM base\nCMD ["sh", "-c", "echo $$ > /pid; exec sleep 999"]', ready="test -s /pid")
    assert output(root, "cat /proc/$(cat /pid)/comm") == "sleep\n"
    with pytest.raises(treesearch.BuildFailed, match="start command exited with status 3\n  oops"):
        build("FROM base", name="cold", start="echo oops; exit 3", ready="false")
    with pytest.raises(treesearch.BuildFailed, match=r"probe still failed after 0\.1 s"):
        build("FROM base", name="cold", start="sleep 999", ready="false", ready_timeout=0.1)
    assert "cold" not in names(client)


@pytest.mark.slow
def test_stages_archives_links_and_here_documents(build, tmp_path):
    (tmp_path / "inner").write_text("from a tar")
    with tarfile.open(tmp_path / "pack.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "inner", "deep/inner")
    os.symlink("inner", tmp_path / "alias")
    root = build(
        """FROM base AS unused
RUN false
FROM base AS maker
RUN <<END
#!/bin/bash
mkdir -p /out/sub; cd /out; head -c 2500000 /dev/urandom > big; ln big twin; ln -s big soft
md5sum big > sub/a.sum; chown user sub; chmod 4711 big; echo x > sub/b.txt
END
FROM base
COPY --from=maker /out /got
COPY --from=1 /out/*/*.sum /out/soft /picked/
ADD pack.tar.xz /added
COPY pack.tar.xz alias /tmp
COPY root/ /
ENV NAME=there
COPY <<EOF /etc/note
"hi" $NAME \\$NAME
EOF
""",
        {"root/bin/mine": "merged"},
    )
    checks = {
        "cd /got; md5sum -c sub/a.sum; stat -c '%h %a' twin; readlink soft; stat -c %U sub": "big: OK 2 4711 big user",
        "ls /picked; stat -c %s /picked/soft": "a.sum soft 2500000",
        "cat /added/deep/inner; echo; ls /tmp; cat /tmp/alias": "from a tar alias pack.tar.xz from a tar",
        "readlink /bin; cat /usr/bin/mine": "usr/bin merged",
        "cat /etc/note": '"hi" there $NAME',
    }
    assert {command: " ".join(output(root, command).split()) for command in checks} == checks


@pytest.mark.slow
def test_the_shape_is_a_setting(build):
    root = build("FROM base\nRUN fallocate -l 9G /big && rm /big", vcpus=2, memory_mib=768, disk_mib=12288)
    cpus, memory, disk = output(
        root, "nproc; free -m | awk '/Mem/ {print $2}'; df -m --output=size / | tail -1"
    ).split()
    assert cpus == "2" and 650 < int(memory) <= 768 and 11500 < int(disk) <= 12288


def test_hanging_up_cancels_a_build(client, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nRUN test -e /flag || { echo waiting; sleep 999; }")

    def give_up(line):
        if line == "waiting":
            raise KeyboardInterrupt

    for _ in range(2):  # The second would wait for the first, which is at the same step, if that still ran.
        with pytest.raises(KeyboardInterrupt):
            client.build(tmp_path, "abandoned", on_log=give_up)
    assert "abandoned" not in names(client)
