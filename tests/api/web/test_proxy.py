"""The page behind nginx, with TLS and under a path, in Chromium and in Firefox."""

import re
import shutil
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

import treesearch
from tests.api.web.conftest import PATIENCE_MS
from tests.api.web.page import labelled, press, visit
from tests.treesearch.builds.registries import debian_file
from vmm.bootimage.cache import cache_dir, cached
from vmm.process import tethered

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[3] / "docs" / "browser.md"


@pytest.fixture(scope="module")
def proxied(client, tmp_path_factory):
    """A client whose address is the proxy's. The proxy has the manual's own configuration."""
    folder = tmp_path_factory.mktemp("proxy")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", "key", "-out", "cert"], cwd=folder, check=True, capture_output=True
    )
    location = re.search(r"```nginx\n(.*?)```", MANUAL.read_text(), re.S)[1].replace(
        "http://127.0.0.1:8642", client.url
    )
    temporary = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    server = f"server {{ listen {address} ssl; ssl_certificate cert; ssl_certificate_key key; {location} }}"
    settings = "daemon off; master_process off; pid pid; error_log stderr notice; events {}"
    (folder / "nginx.conf").write_text(
        f"{settings} http {{ access_log off; error_log /dev/null; {temporary} {server} }}"
    )
    command = tethered([debian_file("nginx", "sbin/nginx"), "-p", folder, "-e", "stderr", "-c", "nginx.conf"])
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as nginx, pytest.MonkeyPatch.context() as patch:
        assert "event method" in nginx.stderr.readline()  # It says so once it listens.
        patch.setenv("SSL_CERT_FILE", str(folder / "cert"))
        with treesearch.Client(f"https://{address}/lab/treesearch", client.api_key) as through:
            yield through
        nginx.kill()


@pytest.fixture(scope="module")
def search(proxied):
    tree = proxied.tree(metadata={"run": "proxied", "task": "greet"})
    won, lost = (tree.root.expand([action])[0] for action in ("echo hello > /greeting", labelled("give up")))
    return SimpleNamespace(tree=tree, won=won.update(reward=1), lost=lost.update(reward=0))


def test_chromium(browser, search):
    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(PATIENCE_MS)
        visit(page := context.new_page(), search.tree)
        press(page, "Terminal")
        page.keyboard.type("cat /greeting\n")
        expect(page.frame_locator("iframe").locator(".xterm-rows")).to_contain_text("hello")
        assert "/lab/treesearch/#tree=" in page.url


def geckodriver():
    def install(path):
        command = ["micromamba", "create", "-qyp", path.with_name("prefix"), "--override-channels", "-c", "conda-forge"]
        subprocess.run([*command, "geckodriver"], check=True)
        shutil.copy(path.with_name("prefix") / "bin" / "geckodriver", path)

    return cached(cache_dir(), "test-geckodriver", 1, install, print)


@pytest.fixture
def firefox(monkeypatch):
    monkeypatch.setenv("SE_OFFLINE", "true")
    monkeypatch.setenv("SE_AVOID_STATS", "true")
    options = webdriver.FirefoxOptions()
    options.binary_location, options.accept_insecure_certs = shutil.which("firefox-esr") or "", True
    assert options.binary_location, "this test needs Debian's firefox-esr; `make test-slow` installs it"
    options.add_argument("--headless")
    # Whatever it would send to its makers goes to a closed port. Loopback is never proxied.
    closed = {
        f"network.proxy.{name}": value
        for kind in ("http", "ssl")
        for name, value in ((kind, "127.0.0.1"), (f"{kind}_port", 1))
    }
    quiet = {"network.proxy.type": 1, "network.proxy.failover_direct": False, "network.proxy.allow_bypass": False}
    for name, value in (closed | quiet | {"network.trr.mode": 5, "network.dns.disabled": True}).items():
        options.set_preference(name, value)
    with webdriver.Firefox(options, webdriver.FirefoxService(str(geckodriver()))) as driver:
        driver.set_window_size(1440, 1000)
        yield driver


def test_firefox(firefox, search, tmp_path):
    wait = WebDriverWait(firefox, PATIENCE_MS / 1000, 0.05, [StaleElementReferenceException]).until

    def shown(selector, text=""):
        found = lambda _: (it for it in firefox.find_elements(By.CSS_SELECTOR, selector) if it.is_displayed())  # noqa: E731
        return wait(lambda _: next((it for it in found(_) if text in it.text), None), f"no {selector} has {text!r}")

    def click(text):
        wait(lambda _: shown("button, a", text).click() or True)

    firefox.get(search.tree.browser_url())
    shown(".badges", search.won.id)
    firefox.execute_script("window.errors = []; addEventListener('error', (event) => errors.push(event.message))")
    firefox.execute_script("addEventListener('unhandledrejection', (event) => errors.push(String(event.reason)))")
    shown(".surface").send_keys(Keys.ARROW_DOWN)
    shown(".head h2", "give up")
    ActionChains(firefox).move_to_element(shown("figure g.best circle")).click().perform()
    shown("figure .tip", "1 at node 1")
    shown(".badges", search.won.id)
    click("Compare…")
    click("sibling")
    shown(".comparison .files", "only in A")
    click("Close")

    ActionChains(firefox).click(shown("textarea")).send_keys("echo one").key_down(Keys.SHIFT).send_keys(
        Keys.ENTER
    ).key_up(Keys.SHIFT).send_keys("echo two", Keys.ENTER).perform()
    shown(".step", "one\ntwo")
    click("Terminal")
    ActionChains(firefox).send_keys("cat /greeting", Keys.ENTER).perform()
    firefox.switch_to.frame(shown("iframe"))
    shown(".xterm-rows", "hello")
    firefox.switch_to.default_content()
    click("Close")
    click("Prune…")
    shown("dialog", "Prune 1 node?")
    click("Cancel")
    shown("input[type=search]").send_keys("GIVE", Keys.ENTER)
    shown(".badges", search.lost.id)
    shown("input[type=range]").send_keys(Keys.HOME)
    shown(".summary", "1 node")
    click("proxied")
    shown(".totals", "1 of 1 task")
    assert firefox.execute_script("return errors") == []

    search.tree.export("html", tmp_path / "tree.html")
    firefox.get((tmp_path / "tree.html").as_uri())
    shown(".step", "echo hello > /greeting")
