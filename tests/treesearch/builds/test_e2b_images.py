"""E2B's SDK builds from an image and from a Dockerfile, with its file helpers."""

import e2b
import pytest

from tests.treesearch.builds.registries import Image
from tests.treesearch.test_lifetimes import pointed_at


@pytest.mark.slow
def test_from_an_image_and_from_a_dockerfile(client, registry, busybox, tmp_path):
    options, image = pointed_at(client), registry.push("for-e2b", Image(busybox))
    (tmp_path / "one").write_text("1\n")
    from_image = (
        e2b.Template(file_context_path=tmp_path)
        .from_image(image)
        .set_user("root")
        .skip_cache()
        .make_dir("/app/gone")
        .copy_items([{"src": "one", "dest": "/app/one"}])
        .rename("/app/one", "/app/two")
        .make_symlink("/app/two", "/app/link")
        .remove("/app/gone", recursive=True)
        .set_ready_cmd("test -e /app/link")
    )
    from_dockerfile = e2b.Template().from_dockerfile(f"FROM {image}\nUSER root\nWORKDIR /app\nRUN echo 2 > link\n")
    for name, template, expected in [
        ("e2b-image", from_image, "link\ntwo\n1\n"),
        ("e2b-file", from_dockerfile, "link\n2\n"),
    ]:
        e2b.Template.build(template, name, cpu_count=1, memory_mb=512, **options)
        [child] = client.tree(template=name).root.expand(["ls /app; cat /app/link"])
        assert child.observation.stdout == expected
