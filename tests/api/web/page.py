"""Working the page, and reading its canvas."""

from playwright.sync_api import expect


def visit(page, tree, node=None, **options):
    page.goto(tree.browser_url(**options) + (f"&node={node.id}" if node else ""))
    expect(page.locator(".ring")).to_be_visible()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def expect_selected(page, node):
    expect(page.locator(".badges code")).to_have_text(node.id)


def expect_only_row(page, node):
    expect(page.locator(f"tbody tr:only-child[data-id='{node.id}']")).to_be_visible()


def settle(page):
    page.evaluate("async () => { for (const _ of [1, 2]) await new Promise(requestAnimationFrame); }")


def where(page):
    """The middle of the selected node, on the page."""
    settle(page)
    box = page.locator(".ring").bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def colour_at(page, x, y):
    settle(page)
    read = """(canvas, [x, y]) => {
      const { left, top } = canvas.getBoundingClientRect();
      return [...canvas.getContext("2d").getImageData(x - left, y - top, 1, 1).data].slice(0, 3);
    }"""
    return bytes(page.locator(".surface canvas").evaluate(read, [x, y])).hex()


def expect_live(page, state="live"):
    expect(page.locator(".live")).to_have_text(state)


def labelled(label, **options):
    """An action that needs no VM."""
    return {"noop": True, "metadata": {"label": label, **options.pop("metadata", {})}, **options}
