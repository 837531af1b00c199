"""Downloads, from a stand-in for a Hugging Face mirror that the test serves itself."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import tiny

from tscompile import BuildError
from tscompile.checkpoint.source import locate

COMMIT = "a" * 40
LOCATE = """
import os, sys, huggingface_hub
from tscompile.checkpoint.source import locate
from tscompile import BuildError
def attempt(revision):
    try:
        print(len(locate("me/tiny", revision).tensors().names))
    except BuildError as error:
        print(error)
attempt("v2"), attempt("v3")
del os.environ["HF_TOKEN"]
attempt("main")
huggingface_hub.constants.HF_HUB_OFFLINE = True
attempt("v2")
"""


@pytest.fixture
def published(tmp_path):
    folder = tiny.save(tmp_path / "published", "qwen3", shard_size="100KB")
    for name in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx", "README.md"):
        (folder / name).write_bytes(b"not needed")
    return folder


def needed(folder):
    return {path.name for path in folder.iterdir() if path.read_bytes() != b"not needed"}


def test_a_mirror_with_a_token_a_revision_and_then_no_network(published, tmp_path):
    files, sent = {path.name: path.read_bytes() for path in published.iterdir()}, set()
    tree = [{"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for n, d in files.items()]
    about = {"id": "me/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    pages = {f"/me/tiny/resolve/{COMMIT}/{name}": data for name, data in files.items()}
    pages |= {f"/api/models/me/tiny/revision/{name}": json.dumps(about).encode() for name in ("v2", "main")}
    pages["/api/models/me/tiny"] = json.dumps(about).encode()
    pages[f"/api/models/me/tiny/tree/{COMMIT}"] = json.dumps(tree).encode()

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            status = 401 if self.headers["Authorization"] != "Bearer made-up" else 200 if path in pages else 404
            body = pages[path] if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)
                sent.update([path.rpartition("/")[2]] * ("/resolve/" in path))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "made-up"}
        environment["HF_HUB_ETAG_TIMEOUT"] = "1500000000"
        environment |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "cache")}
        result = subprocess.run([sys.executable, "-c", LOCATE], env=os.environ | environment, capture_output=True)
        server.shutdown()
    online, no_revision, no_token, offline = result.stdout.decode().splitlines()
    assert online == offline == "25"
    assert "404" in no_revision
    assert "401" in no_token and "HF_TOKEN" in no_token
    assert sent == needed(published)


def test_modelscope_is_asked_for_the_same_files(published, tmp_path, monkeypatch):
    def snapshot_download(model_id, revision, allow_patterns):
        assert (model_id, revision) == ("me/tiny", "v2")
        for path in published.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return str(cache)

    (cache := tmp_path / "cache").mkdir()
    module = "modelscope.hub.snapshot_download"
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(snapshot_download=snapshot_download))
    assert locate("modelscope:me/tiny", "v2").name == "me/tiny"
    assert {path.name for path in cache.iterdir()} == needed(published)
    assert locate("modelscope:me/tiny/pytorch_model.bin", "v2").weights == cache / "pytorch_model.bin"
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(BuildError, match=r"tscompile\[modelscope\]"):
        locate("modelscope:me/tiny")


def test_local_paths_never_reach_a_hub(published):
    with pytest.raises(BuildError, match="--revision"):
        locate(published, "v2")
    for absent in ("./absent", "absent.bin", "some/deep/folder"):
        with pytest.raises(BuildError, match="does not exist"):
            locate(absent)
