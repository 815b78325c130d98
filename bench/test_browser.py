"""The lineage browser on large trees and runs. Their rows are made up; the server, the page and Chromium are real."""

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
from treesearch.models.requests import TreeSettings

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


async def fill_run(path, template_of, trees, nodes):
    lineage, rng = Lineage(path), random.Random(0)
    with closing(lineage):
        template = lineage.templates.of_tree(template_of)
        async with lineage.writing():
            for at in range(trees):
                tree = lineage.trees.add("default", f"large/task-{at}", template)
                metadata = {"run": "large", "task": f"task-{at}", "step": at // 100, "instruction": "Do it. " * 200}
                lineage.trees.update(tree, TreeSettings(metadata=metadata), rng.randrange(1, 50_000))
                root = lineage.nodes.header(lineage.trees.get(tree).root)
                for _ in range(nodes):
                    node = lineage.nodes.add(tree, root, NewNode(template.manifest))
                    lineage.nodes.update(lineage.nodes.header(node), {"reward": int(rng.random() < at / trees / 2)})
        lineage.db.run("update trees set updated = updated - 60")  # Or all would count as just changed.


def test_large_run(benchmark, page, tmp_path):  # noqa: F811
    with Server(tmp_path / "data") as server:
        tree = server.start().tree()
        server.stop()
        with ThreadPoolExecutor() as threads:
            threads.submit(asyncio.run, fill_run(server.data_dir / "lineage.db", tree.id, 10_000, 8)).result()
        client = server.start()

        def draw():
            page.goto(f"{client.browser_url()}&run=large")
            page.wait_for_function("() => document.querySelector('.totals')?.textContent.includes('of 10,000 tasks')")

        benchmark.pedantic(draw, setup=lambda: page.goto("about:blank") and None, rounds=3)
        began = time.perf_counter()
        client.tree(metadata={"run": "large", "task": "late"})
        page.wait_for_function("() => document.querySelector('.totals').textContent.includes('of 10,001 tasks')")
        figures = {"drawn_s": benchmark.stats.stats.median, "live_s": time.perf_counter() - began}
    benchmark.extra_info.update({name: round(value, 2) for name, value in figures.items()})
    assert figures["drawn_s"] <= 3 and figures["live_s"] <= 5, figures
