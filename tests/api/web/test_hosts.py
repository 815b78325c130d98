"""The hosts view in Chromium."""

import socket

import pytest
from playwright.sync_api import expect

import treesearch
from tests.api.hosts import host

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="window.owned=1">'


def visit(page, tree):
    page.goto(tree.browser_url(read_only=True))
    expect(page.locator(".ring")).to_be_visible()
    page.locator(".brand").click()
    page.get_by_role("link", name="Hosts", exact=True).press("Enter")
    expect(page.get_by_role("link", name="Hosts", exact=True)).to_have_attribute("aria-current", "page")


def test_a_single_server_is_shown_live(page, client, tree):
    visit(page, tree)
    name, state, _, _, sandboxes, *_ = (page.locator("tbody td").nth(at) for at in range(10))
    expect(name).to_contain_text(socket.gethostname())
    expect(state).to_have_text("ready")
    before = client.hosts()[0].sandboxes
    expect(sandboxes).to_have_text(str(before))
    with client.start():
        expect(sandboxes).to_have_text(str(before + 1))


def test_a_large_cluster_with_a_host_down(page, tree):
    hosts = [host(f"host-{at}", load=at / 4, running_vms=2, cached_bytes=1 << 30) for at in range(248)]
    hosts += [host("old", "draining"), host(MARKUP, "down", problem=f"{MARKUP}\u202e")]
    page.route("**/v1/hosts", lambda route: route.fulfill(json={"hosts": hosts}) if hosts else route.abort())
    visit(page, tree)
    names, totals = page.locator("tbody b"), page.locator(".totals dd")
    expect(totals.first).to_have_text("248 of 2501 down, 1 draining")
    expect(totals.nth(2)).to_contain_text("496")
    expect(totals.last).to_have_text("248 GiB")
    assert names.all_inner_texts() == [MARKUP, "old", *(f"host-{at}" for at in range(98))]
    expect(page.locator("tbody .error")).to_have_text(f"{MARKUP}\\u202e")

    page.get_by_role("button", name="Load", exact=True).press("Enter")
    expect(names.first).to_have_text("host-247")
    for _ in range(2):
        page.get_by_role("button", name="Next").press("Enter")
    expect(names.last).to_have_text(MARKUP)

    search = page.get_by_role("searchbox", name="Filter hosts")
    search.fill("DOWN")
    expect(names).to_have_text([MARKUP])
    hosts[7] = host("host-7", "down")
    expect(names).to_have_text([MARKUP, "host-7"])
    expect(search).to_be_focused()

    hosts.clear()
    expect(page.locator(".live")).to_have_text("reconnecting…")
    expect(names).to_have_count(2)
    hosts.append(host("back", "down"))
    expect(names).to_have_text(["back"])
    expect(page.locator(".live")).to_have_text("live")


def test_a_projects_limited_link_shows_one_tree_and_no_hosts(page, client):
    client.create_project("browsed")
    with treesearch.Client(client.url, client.create_key("browsed").key) as member:
        member.tree("hidden")
        page.goto(member.tree("shown").browser_url(read_only=True, limited=True))
    expect(page.locator(".ring")).to_be_visible()
    expect(page.locator("#account")).to_contain_text("browsed")
    page.locator(".brand").click()
    expect(page.locator("tbody a")).to_have_text(["shown"])
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Trees", "Runs"])
    client.delete_project("browsed", force=True)
