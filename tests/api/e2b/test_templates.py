"""Every template method of E2B's SDK, sync and async."""

import uuid

import e2b
import httpx
import pytest
from e2b import BuildException, TemplateBuildStatus, TemplateException, TemplateNotFoundException

from tests.api.e2b.either import done, pages


@pytest.fixture(params=[e2b.Template, e2b.AsyncTemplate], ids=["sync", "async"])
def kind(request):
    return request.param


@pytest.fixture
def name():
    return f"team/{uuid.uuid4().hex}"


def output(client, template, line):
    with e2b.Sandbox.create(template, timeout=3600) as sandbox:
        return client.sandbox(sandbox.sandbox_id).run(line).stdout


@pytest.mark.slow
async def test_building(kind, name, client, tmp_path):
    (tmp_path / "src" / "deep").mkdir(parents=True)
    for path in ("one.txt", "src/a.py", "src/deep/b.py", "src/skipped.md"):
        (tmp_path / path).write_text(f"{path}\n")
    template = (
        kind(file_context_path=tmp_path)
        .from_template("base")
        .copy("one.txt", "renamed", mode=0o600)
        .copy("src/**/*.py", "/app/", user="root")
        .set_envs({"PATH": "/app:$PATH"})
        .run_cmd(f"[[ -f renamed ]] && whoami | tee who  # {name}, so that no cache answers")
        .run_cmd("whoami >> who", user="root")
        .set_workdir("/app")
        .set_start_cmd("touch /dev/shm/up; sleep infinity", e2b.wait_for_file("/dev/shm/up"))
    )
    logs = []
    built = await done(kind.build(template, name, tags=["default", "v1"], on_build_logs=logs.append))
    assert [entry.message for entry in logs].count("user") == 1
    assert (await done(kind.get_build_status(built))).status == TemplateBuildStatus.READY
    probe = "cat ~/renamed ~/who; stat -c '%U %a' ~/renamed; find . -type f | sort; echo ${PATH%%:*}; pgrep -c sleep"
    expected = "one.txt\nuser\nroot\nuser 600\n./a.py\n./deep/b.py\n/app\n1\n"
    assert output(client, f"{name}:v1", probe) == output(client, f"{name}:{built.build_id}", probe) == expected

    failing = kind().from_template(name).run_cmd("echo broken >&2; exit 3")
    with pytest.raises(BuildException, match="broken"):
        await done(kind.build(failing, name))
    [[failed]] = await pages(kind.list_builds(name, statuses=[TemplateBuildStatus.ERROR]))
    assert failed.build_id != built.build_id == (await done(kind.get_info(name))).default_build.build_id

    pending = await done(kind.build_in_background(kind().from_template(name).run_cmd("exit 1"), name))
    assert (await done(kind.get_build_status(pending))).build_id == pending.build_id
    assert await done(kind.delete(name))


async def test_names_and_tags(kind, name, client, tree):
    assert not await done(kind.exists(name))
    client._transport.http.post("/v1/templates", json={"name": name, "node": tree.root.id}).raise_for_status()
    assert await done(kind.exists(name))
    assert await done(kind.alias_exists(name))

    build = (await done(kind.assign_tags(name, ["v1", "v2"]))).build_id
    await done(kind.remove_tags(name, "v2"))
    assert {(tag.tag, tag.build_id) for tag in await done(kind.get_tags(name))} == {("default", build), ("v1", build)}
    assert not await done(kind.exists(f"{name}:v2"))
    assert output(client, f"{name}:v1", "echo a") == "a\n"

    listed = [info.template_id for page in await pages(kind.list(limit=1)) for info in page]
    assert (listed[0], listed[-1]) == (name, "base")
    assert (await done(kind.get_info(name))).default_build.memory_mb == 512
    [[only]] = await pages(kind.list_builds(name, tags=["v1"]))
    assert (only.build_id, sorted(only.tags)) == (build, ["default", "v1"])

    assert await done(kind.delete(name))
    assert not await done(kind.exists(f"{name}:v1"))
    assert not await done(kind.delete(name))


async def test_documented_errors(kind, name):
    with pytest.raises(TemplateNotFoundException):
        await done(kind.get_info(name))
    with pytest.raises(TemplateNotFoundException):
        await pages(kind.list_builds(name))
    for refused in (lambda: kind.assign_tags(name, "v1"), lambda: kind.get_tags(name), lambda: kind.delete("base")):
        with pytest.raises(TemplateException):
            await done(refused())
    for template, called, message in (
        (kind().from_template("missing"), name, "no template 'missing'"),
        (kind().from_template("base"), "base", "built in"),
        (kind().from_template("base"), "two words", "name"),
        (kind().from_aws_registry("localhost:1/a", "id", "secret", "region"), name, "does not support AWS"),
    ):
        with pytest.raises(BuildException, match=message):
            await done(kind.build(template, called))


def test_an_upload_address_serves_once(client):
    url = httpx.get(f"{client.url}/templates/a/files/b", headers={"X-API-Key": client.api_key}).json()["url"]
    assert [httpx.put(url, content=b"tar").status_code for _ in range(2)] == [200, 401]
