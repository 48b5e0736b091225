"""Pushes through the real huggingface_hub client, to a loopback mock of the Hub's API."""

import base64
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from helpers import close
from transformers import AutoModel

from hf_timestamp import fit_forecaster, fit_trust
from hf_timestamp.series.synthetic import trust_table


@pytest.fixture
def hub(tmp_path):
    """The mock's address. It writes each commit's files under tmp_path/hub/<repository>."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body):
            self.send_response(status)
            self.send_header("X-Error-Code", "EntryNotFound" if status == 404 else "")
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.reply(404, {})

        do_HEAD = do_GET

        def do_POST(self):
            body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
            if self.path == "/api/repos/create":
                answer = {"url": f"{address}/someone/{json.loads(body)['name']}"}
            elif "/preupload/" in self.path:
                files = json.loads(body)["files"]
                answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            elif "/commit/" in self.path:
                folder = tmp_path / "hub" / self.path.split("/")[4]
                folder.mkdir(parents=True, exist_ok=True)
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "file":
                        (folder / line["value"]["path"]).write_bytes(base64.b64decode(line["value"]["content"]))
                answer = {"commitUrl": f"{address}/someone/{folder.name}/commit/{'0' * 40}", "commitOid": "0" * 40}
            self.reply(200, answer)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, daemon=True).start()
        yield address
        server.shutdown()


def test_series_models_push_their_weights_and_code(hub, tmp_path):
    table = trust_table(2, 100, 0, rows=200)
    models = {
        "trust": fit_trust(table, "time", "truth", ["source_0", "source_1"], steps=2),
        "forecast": fit_forecaster(table, "time", "truth", steps=2),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    code = """
import hf_timestamp.modeling, transformers
for name in ("trust", "forecast"):
    transformers.AutoModel.from_pretrained(f"./{name}").push_to_hub(f"someone/{name}", private=True)
"""
    settings = {"HF_ENDPOINT": hub, "HF_TOKEN": "hf_mock", "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_XET": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | settings, check=True, timeout=120)
    for name, model in models.items():
        close(AutoModel.from_pretrained(tmp_path / "hub" / name).state_dict(), model.state_dict(), 0)
        assert (tmp_path / "hub" / name / f"modeling_{name}.py").exists()
