"""URLs, against a server of our own on loopback."""

import http.server
import re
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from keras import layers as L
from models import chain, opened, stack

from keras_file_editor import KerasFileEditor, KerasFileError
from keras_file_editor.cli import run

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")
KERNEL = "layers/dense_3/0"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, Path(self.path.partition("?")[0][1:])
        if not path.is_file():
            return self.send_error(404)
        whole = data = path.read_bytes()
        asked = server.has_ranges and re.fullmatch(
            r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""
        )
        self.send_response(206 if asked else 200)
        if asked:
            start = int(asked[1])
            data = whole[start : int(asked[2]) + 1]
            self.send_header("Content-Range", f"bytes {start}-{start + len(data) - 1}/{len(whole)}")
        if server.has_tags:
            self.send_header("ETag", f'"{zlib.crc32(whole)}"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        server.sent += len(data)
        self.wfile.write(data[: len(data) // 2] if server.cuts else data)

    def log_message(self, *words):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.has_ranges, made.has_tags, made.cuts, made.sent = True, False, False, 0
        made.url = f"http://127.0.0.1:{made.server_port}"
        made.handle_error = lambda *arguments: None  # A client may hang up early.
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        yield made
        made.shutdown()


def wide(seed=0):
    return chain((512,), *(L.Dense(512, name=f"part{i}") for i in range(8)), seed=seed)


def test_only_what_is_needed_is_fetched(server):
    local, size = opened(wide()), 8 << 20
    url = f"{server.url}/m.keras"
    assert (
        run(["summary", url]) == run(["compare", url]) == run(["compare", url, "--model", url]) == 0
    )
    assert server.sent < size / 4
    server.sent = 0
    KerasFileEditor(url).plot(KERNEL)
    target = opened(stack("a"), "small.keras")
    target.copy_object("part3", "layers/copied", source=url)
    np.testing.assert_array_equal(target.weights["layers/copied/0"], local.weights[KERNEL])
    assert server.sent < size / 2


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", ["m.keras", "m.weights.json", "web/model.json", "m.safetensors"])
def test_a_remote_file_is_the_same_as_a_local_one(server, name, has_ranges):
    editor, server.has_ranges = opened(wide(), "source.keras"), has_ranges
    if name.endswith(".safetensors"):
        editor.export(name)
    else:
        editor.save(name, max_shard_size=0.003 if name.endswith(".json") else None)
    assert KerasFileEditor(f"{server.url}/{name}?token=1").diff(name).identical


def test_a_damaged_remote_archive_fails_its_checksum_on_saving(server):
    opened(wide()).close()
    data = bytearray(Path("m.keras").read_bytes())
    data[len(data) // 2] ^= 1
    Path("m.keras").write_bytes(data)
    with pytest.raises(KerasFileError, match="CRC"):
        KerasFileEditor(f"{server.url}/m.keras").save("out.keras")


def test_a_missing_file_is_named_without_its_secrets(server):
    url = server.url.replace("//", "//me:secret@")
    with pytest.raises(FileNotFoundError, match="gone") as failure:
        KerasFileEditor(f"{url}/gone.keras?signature=secret")
    assert "secret" not in str(failure.value)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_cut_connection_is_an_error_and_not_a_damaged_file(server, has_ranges):
    wide().save("m.keras")
    editor = KerasFileEditor(f"{server.url}/m.keras")
    server.cuts, server.has_ranges = True, has_ranges
    with pytest.raises(KerasFileError, match="could not be fetched"):
        KerasFileEditor(f"{server.url}/m.keras")
    with pytest.raises(KerasFileError, match=r"Try again|Download it"):
        np.asarray(editor.weights[KERNEL])


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_a_file_that_changes_midway_gives_no_tensor(server, name, has_tags):
    server.has_tags = has_tags
    opened(wide(), name).close()
    editor = KerasFileEditor(f"{server.url}/{name}")
    opened(wide(seed=1), name).close()
    with pytest.raises(KerasFileError, match="has changed on the server"):
        np.asarray(editor.weights[KERNEL])


def test_a_folder_opens_in_any_file_system():
    local = opened(stack("a"))
    local.save("folder", zipped=False)
    fsspec.filesystem("memory").put("folder", "/bucket/model", recursive=True)
    assert KerasFileEditor("memory://bucket/model").diff(local).identical
    with pytest.raises(KerasFileError, match="only for reading"):
        local.save("memory://bucket/m.keras")


def test_an_index_cannot_send_us_elsewhere(server):
    Path("m.weights.json").write_text('{"weight_map": {"/a": "http://127.0.0.1:1/x.h5"}}')
    with pytest.raises(KerasFileError, match="points outside"):
        KerasFileEditor(f"{server.url}/m.weights.json")
