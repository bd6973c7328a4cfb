"""The real huggingface_hub against a stand-in for the Hub on this machine. It reads its settings at import."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

CONFIG = json.dumps({"model_type": "qwen3", "num_hidden_layers": 3}).encode()
REFUSALS = {"gated": (403, "GatedRepo"), "bare": (404, "EntryNotFound")}
CLIENT = """
import json, sys
from vramfit.errors import VramfitError
from vramfit.models import lookup
from vramfit.models.files import hub

answers = {}
for name in sys.argv[1:]:
    hub.DEADLINE_SECONDS = 1 if name == "org/silent" else 30
    try:
        model = lookup.load_model(name)
        answers[name] = model.saved_as or [model.name, model.origin, model.spec.num_layers]
    except VramfitError as error:
        answers[name] = str(error)
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    asked, done = [], threading.Event()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            name = self.path.split("/")[2]
            if name == "silent":
                done.wait()
                return
            status, code = (200, "") if name in ("open", "pooled") else REFUSALS.get(name, (404, "RepoNotFound"))
            if name == "open" and self.path.endswith("modules.json"):
                status, code = REFUSALS["bare"]
            self.send_response(status)
            headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": '"1"', "Content-Length": len(CONFIG)}
            for header, value in headers.items():
                self.send_header(header, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(CONFIG)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path_factory.mktemp("hub")),
        "HF_HUB_ETAG_TIMEOUT": "100000",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }

    def ask(*names, **settings):
        command = [sys.executable, "-c", CLIENT, *names]
        result = subprocess.run(command, env=environment | settings, capture_output=True, text=True, timeout=120)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    yield ask, asked
    done.set()
    server.shutdown()
    server.server_close()


def test_only_small_files_are_fetched_and_only_once(session):
    ask, asked = session
    asked.clear()
    assert ask("org/open") == {"org/open": ["org/open", "org/open", 3]}
    assert {path for path in asked if path.startswith("/org/")} == {
        f"/org/open/resolve/main/{file}.json" for file in ("config", "modules")
    }
    asked.clear()
    assert ask("org/open")["org/open"][2] == 3
    assert asked == []


def test_a_sentence_transformer_is_known_by_its_files(session):
    assert "sentence-transformers" in session[0]("org/pooled")["org/pooled"]


def test_each_failure_has_its_reason_and_a_way_out(session):
    reasons = {
        "org/gated": "gated. Accept its licence",
        "org/bare": "no config.json",
        "meta-llama/Llama-3.1-9B": "no such model, or it is private and needs HF_TOKEN. Did you mean meta-llama/Llama",
        "org/silent": "did not answer",
    }
    answers = session[0](*reasons)
    for name, reason in reasons.items():
        assert reason in answers[name]
        assert "local config.json" in answers[name]


def test_offline_mode_is_named(session):
    assert "HF_HUB_OFFLINE" in session[0]("org/other", HF_HUB_OFFLINE="1")["org/other"]
