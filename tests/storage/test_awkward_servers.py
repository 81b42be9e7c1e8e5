"""Servers of our own on loopback that are busy, sign their URLs, compress, or send less."""

import gzip
import http.server
import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from keras import layers as L
from models import chain

from keras_file_editor import KerasFileEditor, KerasFileError
from keras_file_editor.storage import remote

pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")


class Handler(http.server.BaseHTTPRequestHandler):
    """The server's `answer` may give (status, headers, body) in place of the file's bytes."""

    def do_GET(self):
        server = self.server
        server.asked.append(self.path)
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, headers, body = server.answer(self.path) or self.part_of_the_file()
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def part_of_the_file(self):
        data, headers = self.server.data, {"ETag": '"a"', **self.server.more_headers}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            return 200, headers, data
        start = int(span[1])
        body = data[start : int(span[2]) + 1][: self.server.most_bytes]
        headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(data)}"
        return 206, headers, body

    def log_message(self, *words):
        pass


@pytest.fixture
def server():
    chain((128,), *(L.Dense(128) for _ in range(8))).save("m.keras")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.data, made.asked, made.answer = Path("m.keras").read_bytes(), [], lambda path: None
        made.more_headers, made.most_bytes = {}, None
        made.url = f"http://127.0.0.1:{made.server_port}"
        made.handle_error = lambda *arguments: None  # A client may hang up early.
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


def assert_copies(url):
    KerasFileEditor(url).save("copy.keras")
    assert KerasFileEditor("copy.keras").diff("m.keras").identical


def test_a_busy_server_is_asked_again_but_not_for_ever(server):
    busy = {2: 503, 3: 429}
    server.answer = lambda _: (s := busy.get(len(server.asked))) and (s, {"Retry-After": 0}, b"")
    assert_copies(f"{server.url}/m.keras")
    server.answer = lambda path: (429, {"Retry-After": 0}, b"")
    with pytest.raises(KerasFileError, match="429"):
        KerasFileEditor(f"{server.url}/m.keras")


def test_retry_after_is_obeyed_up_to_a_cap():
    soon = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + 20))
    assert 10 < remote._pause_before_next_try(soon, 1) <= 20
    pauses = [remote._pause_before_next_try(said, 1) for said in ("7", "9999", "soon", None)]
    assert pauses == [7, 30, 1, 1]


@pytest.mark.parametrize("start", ["", "moved"])
def test_a_signed_url_is_sent_as_it_is(server, start):
    signed = "/my%20m.keras?name=UTF-8%27%27m.keras&scope=a%2Fb"
    answers = {signed: None, "/moved": (302, {"Location": signed}, b"")}
    server.answer = lambda path: answers.get(path, (403, {}, b""))
    assert_copies(f"{server.url}/moved" if start else server.url + signed.replace("%20", " "))


def test_a_redirect_loop_shows_no_signature(server):
    server.answer = lambda path: (302, {"Location": "/m.keras?signature=secret"}, b"")
    with pytest.raises(KerasFileError, match="circle") as raised:
        KerasFileEditor(f"{server.url}/m.keras?signature=secret")
    assert "secret" not in str(raised.value)


def test_a_file_that_is_served_compressed(server):
    server.data, server.more_headers = gzip.compress(server.data), {"Content-Encoding": "gzip"}
    assert_copies(f"{server.url}/m.keras")


def test_a_server_that_sends_less_than_the_range(server):
    server.most_bytes = 20_000
    assert_copies(f"{server.url}/m.keras")


def test_the_proxy_is_used(server, monkeypatch):
    for name in "http_proxy", "HTTP_PROXY":
        monkeypatch.setenv(name, server.url)
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    assert_copies(f"{server.url}/m.keras")
    # Only a proxy is told the whole address.
    assert all(path.startswith("http://") for path in server.asked)


def test_the_hub_api_is_not_asked_for_each_piece(server, monkeypatch):
    pytest.importorskip("huggingface_hub")
    entry = {"type": "file", "path": "m.keras", "size": len(server.data), "oid": "0"}

    def api(path):
        if path.startswith("/api/"):
            is_listing = "/tree/" in path or "/paths-info/" in path
            return 200, {}, json.dumps([entry] if is_listing else {"id": "us/model"}).encode()

    server.answer = api
    monkeypatch.setenv("HF_ENDPOINT", server.url)  # It is read on import, so in a new process.
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    code = (
        "import keras_file_editor as k; k.KerasFileEditor('hf://us/model/m.keras').save('c.keras')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert KerasFileEditor("c.keras").diff("m.keras").identical
    calls = [path for path in server.asked if path.startswith("/api/")]
    assert len(calls) <= 4 < len(server.asked) - len(calls)
