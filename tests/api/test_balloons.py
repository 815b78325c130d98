from tests.repository.small import BLANK
from treesearch.doctor import host
from treesearch.lineage.nodes import NewNode
from treesearch.service import Service
from treesearch.settings import Settings
from vmm.compatibility import Compatibility


def made_by(version, balloon, monitor="firecracker"):
    return BLANK.model_copy(
        update={"compatibility": Compatibility(monitor, version, "kvm", "", "", 1), "balloon": balloon}
    )


def found(settings, named=True):
    [finding] = host.stored_balloons(settings, named)
    return finding


async def test_doctor_names_what_has_an_unsafe_balloon_and_writes_nothing(tmp_path):
    settings, released = Settings(data_dir=tmp_path), made_by("1.12.1", None)
    assert not list(host.stored_balloons(settings, True))
    async with Service.open(settings, with_vms=False) as service:
        lineage = service.lineage

        async def plant(name, manifest, derived=True):
            async with lineage.writing():
                lineage.templates.add(name, "1", manifest, [], derived)
                return lineage.trees.get(lineage.trees.add("default", f"{name}-tree", lineage.templates.get(name)))

        await plant("qemu", made_by("1.12.1", None, "qemu"))
        await plant("without", made_by("1.12.1", False))
        cured = await plant("cured", made_by("1.17.0", True))
        await plant(".build/1-512-8192", released)
        assert found(settings).status == "ok"

        await plant("app", released)
        await plant("base", released, derived=False)
        await plant("rebuilt", released)
        async with lineage.writing():
            lineage.templates.add("rebuilt", "2", made_by("1.17.0", True), [])
            lineage.nodes.add(cured.id, lineage.nodes.header(cured.root), NewNode(made_by("1.16.1", True)))
        while_running = found(settings)

    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert found(settings) == while_running
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == before
    assert while_running.status == "warning"
    assert "1 template (app) and 4 trees (app-tree, base-tree, cured-tree, rebuilt-tree) have" in while_running.detail
    assert "`treesearch build`" in while_running.fix and "REFUSE_UNSAFE_BALLOON" in while_running.fix
    assert "1 template and 4 trees have" in found(settings, named=False).detail
    assert "They are refused" in found(Settings(data_dir=tmp_path, refuse_unsafe_balloon=True)).detail

    (tmp_path / "lineage.db").write_text("not a database")
    assert "could not be looked for" in found(settings).detail
