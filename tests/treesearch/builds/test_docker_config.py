"""Docker's login file, and which of its logins leave the caller's machine."""

import json
import os

import httpx
import pytest

from storage.oci.references import Reference, registry_name
from tests.treesearch.builds.registries import packed
from treesearch import docker_config
from treesearch.sdk import logins
from treesearch.sdk.operations import run_blocking
from treesearch.sdk.transport import Transport

ENTRY = {"auth": packed("ada", "pass:wörd")}


@pytest.fixture
def read(tmp_path):
    """Gives the logins for one registry, and leaves the warnings in `read.warnings`."""

    def read(config, registry="docker.io"):
        (file := tmp_path / "config.json").write_bytes(config if type(config) is bytes else json.dumps(config).encode())
        read.warnings = []
        return [(each.username, each.password) for each in docker_config.logins(file, [registry], read.warnings.append)]

    return read


@pytest.fixture
def helper(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def helper(name, script):
        (program := tmp_path / f"docker-credential-{name}").write_text(f'#!/bin/sh\n[ "$1" = get ] || exit 9\n{script}')
        program.chmod(0o755)

    return helper


@pytest.mark.parametrize("key", ["https://index.docker.io/v1/", "index.docker.io", "Docker.io", "registry-1.docker.io"])
def test_docker_hub_has_several_spellings(read, key):
    assert (
        read({"auths": {key: ENTRY}}) == read({"auths": {key: ENTRY}}, "registry-1.docker.io") == [("ada", "pass:wörd")]
    )
    assert read({"auths": {key: ENTRY}}, "docker.io.example") == []


def test_a_login_for_the_hubs_other_host_is_one_that_the_server_applies(read, tmp_path):
    read({"auths": {(host := "registry.hub.docker.com"): ENTRY}})
    [login] = docker_config.logins(tmp_path / "config.json", [host], print)
    assert registry_name(login.registry) == Reference.parse(f"{host}/team/app").registry


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_every_kind_of_entry(read, encoding):
    auths = {
        "https://a.example/v2/": {"Auth": packed("ada", "echoed\n").rstrip("=")},
        "a.example:5000": {"username": "bob", "password": "plain"},
        "b.example": {"auth": packed("0000", ""), "identityToken": "refresh"},
        "c.example": {},
    }
    config = json.dumps({"auths": auths}, indent=1).replace("\n", "\r\n").encode(encoding)
    found = [read(config, host) for host in ("a.example", "a.example:5000", "b.example", "c.example")]
    assert found == [[("ada", "echoed")], [("bob", "plain")], [("<token>", "refresh")], []]


def test_helpers_are_asked_by_dockers_key_and_a_registrys_own_comes_first(read, helper):
    helper("store", """printf '{"Username": "stored", "Secret": "%s"}' "$(cat)" """)
    helper("cloud", """echo '{"Username": "<token>", "Secret": "refresh"}'""")
    helper("empty", "echo credentials not found in native keychain; exit 1")
    helpers = {"a.example": "cloud", "b.example": "empty", "c.example": ""}
    config = {"credsStore": "store", "credHelpers": helpers, "auths": {"c.example": ENTRY, "docker.io": {}}}
    assert read(config) == [("stored", "https://index.docker.io/v1/")]
    assert read(config, "a.example") == [("<token>", "refresh")]
    assert read(config, "c.example") == [("ada", "pass:wörd")]
    assert read(config, "b.example") == read.warnings == []
    assert read({"credsStore": "absent", "auths": {"docker.io": ENTRY}}) == [("ada", "pass:wörd")]


@pytest.mark.parametrize(
    "config, cause",
    [
        ({"credsStore": "absent"}, "docker-credential-absent cannot be run"),
        ({"credsStore": "failing"}, "failed with status 3"),
        ({"credsStore": "garbled"}, "did not answer in JSON"),
        ({"credsStore": "../failing"}, "not the name of a credential helper"),
        ({"auths": {"docker.io": {"auth": "secret"}}}, "malformed"),
        ({"auths": {"docker.io": {"username": "ada", "password": ["secret"]}}}, "malformed"),
        (["secret"], "malformed"),
        (b'{\n"auths": secret}', "line 2 is not JSON"),
    ],
)
def test_a_fault_is_a_warning_that_quotes_no_secret(read, helper, config, cause):
    helper("failing", "echo secret; echo secret >&2; exit 3")
    helper("garbled", "echo secret")
    assert read(config) == []
    [warning] = read.warnings
    assert cause in warning and "secret" not in warning.rpartition("config.json")[2]


def test_a_dockerfile_names_its_images():
    dockerfile = """\ufeffARG HOST=a.example TAG
        # FROM commented.example/app
        from --platform=$BUILDPLATFORM ${HOST}/app:${TAG:-1} as Maker
        RUN echo b.example/unrelated
        FROM \\\r
          "$GIVEN"
        FROM maker
        FROM base
        COPY --from=0 a b
        COPY --chown=1 --from=c.example/tools a b
        """.replace("TAG\n", "TAG GIVEN=unused\n")
    assert list(logins.named_images(dockerfile, {"GIVEN": "python"})) == [
        "a.example/app:1",
        "python",
        "c.example/tools",
    ]


@pytest.mark.parametrize(
    "dockerfile",
    [
        "FROM base\nRUN echo `date`\n\nFROM a.example/app",
        "# escape=`\nFROM base\nWORKDIR C:\\\nFROM `\n a.example/app",
        "FROM base\nRUN python3 <<END\nfrom b\nEND\nENV A=${\nARG B=${\nFROM a.example/app",
        "ARG HOST=a.example\nFROM base\nARG HOST=0.0.0.0\nFROM $HOST/app",
        "ARG HOST=a.example\nFROM base\nARG HOST\nARG APP=app\nCOPY --from=$HOST/$APP a b",
    ],
)
def test_what_comes_before_an_image_does_not_hide_it(dockerfile):
    assert list(logins.named_images(dockerfile, {})) == ["a.example/app"]


def test_only_the_named_registries_logins_are_sent_and_never_in_the_clear(read, tmp_path, monkeypatch):
    read({"auths": {"a.example": ENTRY, "b.example": ENTRY, "docker.io": ENTRY}})
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))

    def sent(url, **body):
        transport = Transport(url, "key", httpx.Client)  # Nothing is contacted.
        with transport.http:
            found, warnings = run_blocking(logins.to_send(transport, body))
        return [each["registry"] for each in found] + warnings

    assert sent("https://server.example", image="a.example/app") == ["a.example"]
    assert sent("http://127.0.0.1:1", dockerfile="FROM team/app\nFROM b.example/app") == ["b.example", "docker.io"]
    assert sent("http://127.0.0.1:1", dockerfile="FROM base") == sent("http://[::1]", upload="id", image="app") == []
    [warning] = sent("http://server.example", image="a.example/app")
    assert "lacks HTTPS" in warning
