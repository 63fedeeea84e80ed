"""Headless Chromium, and plain HTTP, for the web page."""

import http.client
import json
import shutil
import ssl
from urllib.parse import urlsplit

import pytest
from harness import need, wait_for

FLAGS = (
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
    *("--no-proxy-server", "--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--window-size=1400,1000",
)


def ask(page, path, method="GET", ca_file=None, **headers):
    """The status and the body, parsed if it is JSON. A header has _ for - in its name."""
    place = urlsplit(page).netloc
    if ca_file:
        trust = ssl.create_default_context(cafile=ca_file)
        connection = http.client.HTTPSConnection(place, timeout=60, context=trust)
    else:
        connection = http.client.HTTPConnection(place, timeout=60)
    try:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, headers=named)
        response = connection.getresponse()
        body = response.read()
        is_json = response.getheader("Content-Type") == "application/json"
        return response.status, json.loads(body) if is_json else body
    finally:
        connection.close()


class Browser:
    def __init__(self):
        need("chromium", "chromedriver")
        webdriver = pytest.importorskip("selenium.webdriver")
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        options.accept_insecure_certs = True  # The tests' certificates are their own CAs.
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        for flag in FLAGS:
            options.add_argument(flag)
        self.driver = webdriver.Chrome(
            options, webdriver.ChromeService(shutil.which("chromedriver"))
        )
        self.keys = webdriver.Keys
        self._actions = webdriver.ActionChains

    def open(self, url):
        self.driver.get("about:blank")
        self.driver.get(url)

    def script(self, body, *arguments):
        return self.driver.execute_script(body, *arguments)

    def text(self, selector="body"):
        return self.script("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def wait_for(self, text, selector="body"):
        wait_for(lambda: text in self.text(selector))

    def press(self, *keys):
        self._actions(self.driver).send_keys(*keys).perform()

    def tab_to(self, name):
        """Presses Tab until the focus is on what has that text, or a label that starts so."""
        focused = "const e = document.activeElement; return e.ariaLabel ?? e.innerText"
        for _ in range(60):
            self.press(self.keys.TAB)
            if (label := self.script(focused)) == name or label.startswith(name + "."):
                return
        raise AssertionError(f"Tab does not reach {name}")

    def activate(self, name):
        self.tab_to(name)
        self.press(self.keys.ENTER)

    def sign_in(self, token):
        self.wait_for("Sign in")
        self.press(token, self.keys.ENTER)

    def complaints(self):
        """What the console has said, which includes anything that the page's policy has blocked."""
        return [
            entry["message"]
            for entry in self.driver.get_log("browser")
            if entry["source"] != "rendering"
        ]

    def close(self):
        self.driver.quit()
