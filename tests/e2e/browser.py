"""Headless Chromium, driven by the DevTools protocol over a pipe. It can reach only 127.0.0.1."""

import base64
import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile

from serving import DEADLINE_SECONDS, wait_until

CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")

_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # which root and containers cannot have
    "--no-zygote",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_KEY_CODES = {"Enter": 13, "Escape": 27, "Tab": 9}


class Browser:
    """One tab. `requests` has every URL that it asked for, and `complaints` its exceptions and violations."""

    def __init__(self):
        self._profile = tempfile.TemporaryDirectory(prefix="trireme-browser-", ignore_cleanup_errors=True)
        # Chromium reads commands from descriptor 3, and answers on 4.
        wrapper = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        self._process = subprocess.Popen(
            [*wrapper, CHROMIUM, *_FLAGS, f"--user-data-dir={self._profile.name}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {f"DBUS_{bus}_BUS_ADDRESS": "disabled:" for bus in ("SYSTEM", "SESSION")},
            bufsize=0,
            start_new_session=True,
        )
        self._numbers = itertools.count()
        self._unread = b""
        self._session = {}
        self.requests, self.complaints = [], []

    def __enter__(self):
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._profile.cleanup()

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], DEADLINE_SECONDS)[0], "Chromium is silent"
            part = self._process.stdout.read(1 << 20)
            assert part, "Chromium has ended"
            self._unread += part
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)

    def _note(self, method, params):
        if method == "Network.requestWillBeSent":
            self.requests.append(params["request"]["url"])
        elif method == "Runtime.exceptionThrown":
            self.complaints.append(params["exceptionDetails"])
        elif method == "Log.entryAdded" and params["entry"]["source"] in ("security", "javascript"):
            self.complaints.append(params["entry"]["text"])

    def call(self, method, **params):
        number = next(self._numbers)
        command = {"id": number, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        while (message := self._receive()).get("id") != number:
            self._note(message.get("method"), message.get("params"))
        assert "error" not in message, message
        return message["result"]

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def open(self, url):
        self.requests.clear()
        self.call("Page.navigate", url=url)

    def texts(self, selector):
        """Of the visible elements that match."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(node => node.checkVisibility()).map(node => node.innerText)")

    def wait_for(self, selector, text=""):
        """Returns `texts` once the last one holds `text`."""
        return wait_until(
            lambda: (found := self.texts(selector)) and text in found[-1] and found, f"{text!r} in {selector}"
        )

    def focus(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")

    def type(self, text):
        self.call("Input.insertText", text=text)

    def press(self, key):
        event = {"key": key, "code": key, "windowsVirtualKeyCode": _KEY_CODES[key]}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" if key == "Enter" else "", **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def set_window(self, width, height, scheme="light", scale=1):
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=scale,
            mobile=False,
        )
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def screenshot(self):
        """A PNG file's bytes."""
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
