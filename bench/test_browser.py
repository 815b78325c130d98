"""The lineage browser on large trees. Their rows are made up; the server, the page and Chromium are real."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.api.web.conftest import browser, page  # noqa: F401
from tests.servers import Server
from treesearch.lineage import Lineage
from treesearch.lineage.nodes import NewNode
from treesearch.models.actions import Observation
from treesearch.models.records import Size, Timings

# Nodes, how far back a parent may be, and the most seconds to the first picture.
SHAPES = {"10k": (10_000, None, 2), "10k-deep": (10_000, 4, 2), "100k": (100_000, None, 10)}

# Drags in a circle, one move a frame, and gives the frames a second.
PAN = """async (surface) => {
  const { left, top, width, height } = surface.getBoundingClientRect(), frames = 180;
  const mouse = (type, turn) => surface.dispatchEvent(new MouseEvent(type, {
    bubbles: true, view: window,
    clientX: left + width / 2 + 120 * Math.sin(turn), clientY: top + height / 2 + 120 * Math.cos(turn),
  }));
  mouse("mousedown", 0);
  const began = performance.now();
  for (let frame = 1; frame <= frames; frame++) {
    mouse("mousemove", frame / 20);
    await new Promise(requestAnimationFrame);
  }
  const took = performance.now() - began;
  mouse("mouseup", frames / 20);
  return (1000 * frames) / took;
}"""


async def fill(path, tree, root, count, reach):
    lineage, rng = Lineage(path), random.Random(0)
    with closing(lineage):
        manifest, nodes = lineage.nodes.manifest(root), [(root, 0.3)]
        async with lineage.writing():
            while len(nodes) < count:
                parent, reward = rng.choice(nodes[-reach:] if reach else nodes)
                new = NewNode(
                    manifest,
                    size=Size(stored=int(rng.lognormvariate(12.5, 0.6))),
                    timings=Timings(restore_ms=rng.lognormvariate(3.5, 0.4)),
                    action={"run": f"python3 step.py --number {len(nodes)}"},
                    observation=Observation(stdout="some output\n" * 20, exit_code=rng.random() < 0.1),
                )
                node, reward = lineage.nodes.add(tree, lineage.nodes.header(parent), new), rng.gauss(reward, 0.05)
                lineage.nodes.update(lineage.nodes.header(node), {"reward": reward})
                nodes.append((node, reward))


@pytest.mark.parametrize("shape", SHAPES)
def test_large_tree(benchmark, page, tmp_path, shape):  # noqa: F811
    count, reach, most_seconds = SHAPES[shape]
    with Server(tmp_path / "data") as server:
        tree = server.start().tree("large")
        server.stop()
        with ThreadPoolExecutor() as threads:  # Playwright's event loop has this one.
            filling = fill(server.data_dir / "lineage.db", tree.id, tree.root.id, count, reach)
            threads.submit(asyncio.run, filling).result()
        link = server.start().get_tree("large").browser_url()

        def draw():
            page.goto(link)
            page.wait_for_function("() => performance.getEntriesByName('painted').length")
            page.evaluate("() => new Promise((shown) => requestAnimationFrame(() => setTimeout(shown)))")

        benchmark.pedantic(draw, setup=lambda: page.goto("about:blank") and None, rounds=3)
        expect(page.locator(".summary")).to_contain_text(f"{count:,} nodes")
        surface, ring = page.get_by_role("application"), page.locator(".ring")
        before, whole = ring.bounding_box(), surface.evaluate(PAN)
        assert ring.bounding_box() != before
        for key in "0+++++":
            surface.press(key)
        zoomed = surface.evaluate(PAN)

        began = time.perf_counter()
        page.get_by_role("searchbox").fill(f"--number {count - 1}")
        expect(page.locator(".tally")).to_have_text(f"1 of {count:,}")
        searched = time.perf_counter() - began

    drawn = benchmark.stats.stats.median
    figures = {"drawn_s": drawn, "pan_whole_fps": whole, "pan_zoomed_fps": zoomed, "search_s": searched}
    benchmark.extra_info.update({name: round(value, 2) for name, value in figures.items()})
    assert drawn <= most_seconds and min(whole, zoomed) >= 30, figures
