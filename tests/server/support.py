"""A server in a process of its own, on a free port of loopback."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

FORMULA, MARKUP = '=1+1,"x"', "<img src=x onerror=alert(1)>&#/?"
LABELS = {
    "entity_labels": {"person_7": "Ada Lovelace", "city_7": "Zürich", "city_8": "Zürich Nord"},
    "relation_labels": {"lives_in": "lives in"},
}
MISSING = "person_7", "lives_in", "city_7"
TOKEN = "a secret of enough letters"


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    client: httpx.Client

    def says(self, pattern):
        return next(found for line in self.process.stderr if (found := re.search(pattern, line)))

    def get(self, path, **fields):
        return _answer(self.client.get(f"/api/{path}", params=fields))

    def post(self, path, **fields):
        return _answer(self.client.post(f"/api/{path}", json=fields))


def _answer(response):
    assert response.status_code == 200, response.text
    return response.json()


@contextmanager
def serving(model, *flags, token="", program=None):
    line = ["-c", program, model] if program else ["-m", "kgtrain", "serve", model, "--port", "0"]
    process = subprocess.Popen(
        [sys.executable, *line, *flags],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"KGTRAIN_TOKEN": token},
    )
    with process, httpx.Client(trust_env=False, timeout=120) as client:
        try:
            server = Server(process, "", client)
            client.base_url = server.url = server.says(r"http://127\.0\.0\.1:\d+")[0]
            yield server
        finally:
            process.terminate()
