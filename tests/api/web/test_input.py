"""What is typed in the page is run as typed, once, and only while signed in."""

import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.api.web.page import expect_live, expect_selected, labelled, press, visit
from tests.api.web.test_access import session_token, terminal

pytestmark = pytest.mark.slow


@contextmanager
def every_vm_taken(client, tree):
    token = session_token(client, client.api_key)
    with terminal(client, tree.root, token) as one, terminal(client, tree.root, token) as other:
        assert ["forking" in socket.recv() for socket in (one, other)] == [True, True]
        yield


def test_expand_runs_what_was_typed_once(page, tree):
    def lose_the_reply(route):
        route.fetch()
        route.abort()

    visit(page, tree)
    command = page.get_by_label("Command")
    page.route("**/expand", lose_the_reply, times=1)
    command.focus()
    page.keyboard.insert_text("a=1\r\necho $a\n# a comment\necho two")
    command.press("Enter")
    expect(page.locator(".runs")).to_contain_text("does not answer")
    command.press("Enter")
    expect(page.locator(".step pre").last).to_have_text("1\ntwo")
    [child] = tree.root.children()
    assert child.action["run"] == "a=1\necho $a\n# a comment\necho two"

    held = []
    page.route("**/expand", lambda route: held.append(route), times=1)
    page.get_by_label("Timeout in seconds").fill("1")
    command.fill("sleep 100")
    with page.expect_request("**/expand"):
        command.press("Enter")
    command.press_sequentially("echo next")
    held[0].continue_()
    expect(page.locator(".runs")).to_contain_text("Made node 2")
    expect_selected(page, child)
    expect(command).to_be_focused()
    press(page, "node 2")
    expect(page.locator(".step")).to_contain_text("timed out")
    expect(command).to_have_value("echo next")


def test_signing_out_ends_every_tab_and_a_weaker_link_takes_nothing_away(page, client, tree):
    visit(page, tree)
    other = page.context.new_page()
    visit(other, tree, read_only=True, limited=True)
    expect(other.locator("#notice")).to_contain_text("your own sign-in, which stays")
    page.reload()
    expect(page.get_by_role("button", name="Pin")).to_be_visible()

    client.create_project("elsewhere")
    with type(client)(client.url, client.create_key("elsewhere").key) as member:
        visit(other, member.tree(), read_only=True)
    expect(other.locator("#account")).to_contain_text("elsewhereread-only")
    press(page, "Pin")
    expect(page.locator(".badges")).to_contain_text("pinned")
    third = page.context.new_page()
    third.goto(page.url)
    press(third, "Sign out")
    for each in (page, other, third):
        expect(each.get_by_label("API key")).to_be_visible()
    client.delete_project("elsewhere", force=True)


def test_tabs_do_not_starve_each_other_and_what_is_left_behind_is_cancelled(page, server):
    client = server.start(max_vms=2)
    tree = client.tree()
    first, second = (tree.root.expand([labelled(name)])[0] for name in ("first", "second"))
    with every_vm_taken(client, tree):
        visit(page, tree, first)
        with page.expect_request("**/diff*") as asked:
            press(page, "Files")
        with page.expect_event("requestfailed") as cancelled:
            page.get_by_role("application").press("ArrowDown")
        assert cancelled.value == asked.value
        tabs = [page.context.new_page() for _ in range(6)]
        for tab in tabs:
            tab.goto(page.url)
            expect(tab.locator(".tab")).to_contain_text("Comparing the two machines")
        second.update(reward=0.5)
        for tab in tabs:
            expect(tab.locator(".summary")).to_contain_text("best reward 0.5")
            tab.close()

        press(page, "Output")
        press(page, "Terminal")
        page.keyboard.type("echo $((6 * 7)) early\n")
        screen = page.frame_locator("iframe").locator(".xterm-rows")
        expect(screen).to_contain_text("Queued: every VM is in use")
    expect(screen).to_contain_text(re.compile("Forking….*42 early"))
    expect_selected(page, second)
    expect_live(page)
