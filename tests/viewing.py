"""Runs `memgauge view`, and a real browser."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import urllib.parse

from support import MEMGAUGE, environment

HOSTILE = "<img src=x onerror=alert(1)>"


class Server:
    def __init__(self, process):
        self.process, self.url = process, process.stdout.readline().strip()
        self.address = urllib.parse.urlsplit(self.url)

    def request(self, target, method="GET", headers=None, body=None):
        """`target` is below the token, unless it starts with a slash."""
        connection = http.client.HTTPConnection(self.address.netloc, timeout=60)
        with contextlib.closing(connection):
            path = target if target.startswith("/") else self.address.path + target
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    def ask(self, name, **arguments):
        status, text, _ = self.request(f"_/{name}?{urllib.parse.urlencode(arguments)}")
        assert status == 200, text
        return json.loads(text)


@contextlib.contextmanager
def serving(*paths, options=("--port=0", "--no-open"), env=None):
    command = [MEMGAUGE, "view", *options, *paths]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(**env or {}), **pipes) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


@contextlib.contextmanager
def chromium():
    """The one that `CHROMIUM` names, or the system's, or else Playwright's own."""
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def size(count):
    """As the command writes it."""
    power = next((it for it in (3, 2, 1) if count >= 1024**it), 0)
    value, unit = count / 1024**power, ["B", "KiB", "MiB", "GiB"][power]
    return f"{value:.{bool(power) * ((value < 9.995) + (value < 99.95))}f} {unit}"
