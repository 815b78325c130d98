"""`command`, `env` and `workdir`, and templates that stand in for images."""

import json
from types import SimpleNamespace

import pytest

import treesearch
from tests.servers import cli
from tests.treesearch.builds.registries import Image, member, tar
from tests.treesearch.builds.test_builds import output
from treesearch.builds.plan import BaseImage as Wanted
from treesearch.builds.stages import template_for
from treesearch.models.templates import Options

FOREVER = ["sh", "-c", "sleep infinity"]


def scripted(build, script, **options):
    dockerfile = 'FROM base\nCOPY --chmod=755 entry /\nENTRYPOINT ["/entry"]\nCMD ["false"]'
    return build(dockerfile, {"entry": f"#!/bin/sh\n{script}\n"}, command=FOREVER, **options)


def test_an_entrypoint_has_done_its_set_up_before_the_snapshot(build):
    script = 'sleep 1; echo "$COLOUR $PWD" > /made; exec "$@"'
    root = scripted(build, script, env={"COLOUR": "red"}, workdir="/new/place", ready="true")
    assert "The command is running" in build.log
    assert root.read("/made") == b"red /new/place\n"
    assert output(root, "echo $COLOUR $PWD; pgrep -cxf 'sleep infinity'") == "red /new/place\n1\n"


@pytest.mark.slow
def test_the_commands_pass_them_on(client, registry, busybox):
    image = registry.push("plain", Image(busybox))
    flags = "--env", "A=b=c", "--workdir", "/w", "--command", "sh -c 'sleep 999'"
    made = json.loads(cli("pull", image, "--name", "flagged", *flags, client=client).stdout)
    assert (made["env"], made["workdir"], made["start"]) == ({"A": "b=c"}, "/w", "sh -c 'sleep 999'")


def test_an_entrypoint_that_fails_fails_the_build(build):
    with pytest.raises(treesearch.BuildFailed, match="entrypoint exited with status 3\n  oops"):
        build("FROM base\nENTRYPOINT echo oops; exit 3", command=FOREVER)
    with pytest.raises(treesearch.BuildFailed, match="cannot run: /absent"):
        build('FROM base\nENTRYPOINT ["/absent"]', command=FOREVER)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, outcome",
    [
        ('sleep 22; touch /made; "$@"\n#' + "x" * (1 << 20), "The command is running"),
        ("sleep 6; touch /made; exec python3 -m http.server --bind 127.0.0.1", "has gone idle"),
        ("while touch /made; do sleep 0.5; done", "keeps sleeping"),
        ("touch /made; sleep 999 &", "exited with status 0"),
    ],
    ids=["slow and long", "server", "loop", "daemon"],
)
@pytest.mark.waits
def test_entrypoints_of_other_habits(build, script, outcome):
    root = scripted(build, script)
    assert outcome in build.log[-2]
    assert root.read("/made") == b""
    assert output(root, "pgrep -f '^(sleep|python3|/bin/sh /entry)'")


@pytest.mark.slow
def test_the_wait_is_bounded_and_a_later_build_starts_its_own_entrypoint(build):
    build("FROM base\nENTRYPOINT while :; do :; done", name="busy", command=FOREVER, ready_timeout=1)
    assert "still busy after 1 s" in build.log[-2]
    root = build('FROM busy\nENTRYPOINT ["env", "MARK=child"]')
    assert "MARK=child" in output(root, "cat /proc/$(pgrep -xf 'sleep infinity')/environ")


@pytest.mark.slow
def test_a_template_stands_in_for_the_image_of_its_name(client, build, registry, busybox):
    reference = registry.push("stand-in", Image(busybox, tar(member("from-registry"))))
    build("FROM base\nENV WHO=template", name=f"{reference}:latest")
    assert output(build(f"FROM {reference}"), "echo $WHO") == "template\n"
    assert client.pull(f"{reference}:latest", "pulled-locally", cached=True).env == {"WHO": "template"}
    assert client.pull(f"{reference}:latest", "pulled-anyway").env == {}
    assert client.pull(f"{reference}:latest", f"{reference}:latest").env == {}


@pytest.mark.parametrize(
    "base, cached, meant",
    [
        ("ubuntu", False, "ubuntu:latest"),
        (Wanted("docker.io/library/ubuntu"), True, "ubuntu:latest"),
        (Wanted("ubuntu:latest"), False, None),
        ("ubuntu:24.04", False, None),
        ("docker://ubuntu:latest", False, None),
        ("python", False, "python"),
        ("python:latest", False, None),
        (Wanted("python"), False, None),
        (Wanted("python"), True, "python"),
        ("made:1", False, "made:1"),
        (Wanted("made:1"), True, None),
    ],
)
def test_which_names_stand_in(base, cached, meant):
    names = ["ubuntu:latest", "python", "made:1"]
    templates = SimpleNamespace(names=lambda _: names, find=lambda name, _: name if name in names else None)
    assert template_for(templates, "default", base, Options(name="made:1", cached=cached)) == meant
