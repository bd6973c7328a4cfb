"""The real huggingface_hub against a stand-in for the Hub on this machine. It reads its settings at import."""

import gzip
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from arro3.core import Array, DataType, Table
from arro3.io import write_parquet

from tests.data.test_rows import MODEL, tokenizer  # noqa: F401

CLIENT = f"""
import json, sys
import vramfit
from vramfit.estimator import prepare
from vramfit.models.lookup import load_model
from vramfit.options.declared import parse_options
from vramfit.readers.emit.files import emitted

answers = {{}}
for name in sys.argv[2:]:
    try:
        given = parse_options({{"gpu": "L4", "trainer": "trl", "dataset": name, "tokenizer": sys.argv[1]}})
        job = prepare(load_model({MODEL!r}), given)
        answers[name] = [length for length, _ in job.data.counts]
        if name == "org/listed:long:test":
            answers["script"] = emitted("python", job, given, {MODEL!r})
    except vramfit.VramfitError as error:
        answers[name] = str(error)
print(json.dumps(answers))
"""


def lines(count):
    return json.dumps({"text": "w " * count}).encode()


def parquet(count):
    write_parquet(Table.from_pydict({"text": Array(["w " * count], DataType.string())}), file := io.BytesIO())
    return file.getvalue()


FILES = {
    "sharded": {
        "data/train-00000-of-00002.parquet": parquet(2),
        "data/train-00001-of-00002.parquet": parquet(3),
        "data/test-00000-of-00001.parquet": parquet(4),
    },
    "plain": {"rows one.jsonl.gz": gzip.compress(lines(5)), "README.md": b"# Rows"},
    "listed": {"short/a.jsonl": lines(6), "long/a.jsonl": lines(7), "long/b.jsonl": lines(8)},
    "huge": {"train.jsonl": b""},
    "gated": {"train.jsonl": lines(1)},
}
SUBSETS = [
    {"config_name": "short", "data_files": "short/*"},
    {
        "config_name": "long",
        "data_files": [{"split": "train", "path": "long/a*"}, {"split": "test", "path": "long/b*"}],
    },
]


class Hub(BaseHTTPRequestHandler):
    asked = []  # noqa: RUF012

    def reply(self, status, body=b"", code=""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.asked.append(self.path)
        found = re.match(r"(?:/api)?/datasets/org/(\w+)/?([\w-]*)/?\w*/?(.*)", unquote(urlsplit(self.path).path))
        if not found or found[1] not in FILES:
            return self.reply(404, code="RepoNotFound")
        name, action, path = found.groups()
        sizes = {each: 2**40 if name == "huge" else len(data) for each, data in FILES[name].items()}
        if action == "resolve":
            if name == "gated":
                return self.reply(403, code="GatedRepo")
            start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
            return self.reply(206, FILES[name][path][start : end + 1])
        if action in ("tree", "paths-info"):
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()).get("paths", sizes)
            listed = [
                {"type": "file", "path": each, "size": sizes[each], "oid": "1"} for each in wanted if each in sizes
            ]
            return self.reply(200, listed)
        siblings = [{"rfilename": each, "size": size} for each, size in sizes.items()]
        card = {"configs": SUBSETS} if name == "listed" else {}
        return self.reply(200, {"id": f"org/{name}", "sha": "a" * 40, "siblings": siblings, "cardData": card})

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def ask(tmp_path, tokenizer):  # noqa: F811
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hub"),
        "VRAMFIT_CACHE_DIR": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }

    def answers(*names):
        Hub.asked.clear()
        command = [sys.executable, "-c", CLIENT, tokenizer, *names]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    yield answers
    server.shutdown()
    server.server_close()


@pytest.mark.slow
def test_a_split_is_streamed_once_and_never_saved(ask, tmp_path):
    wanted = {
        "org/sharded": [2, 3],
        "org/sharded:test": [4],
        "hf://datasets/org/plain": [5],
        "org/listed:short": [6],
        "org/listed:long": [7],
        "org/listed:long:test": [8],
    }
    answers = ask(*wanted)
    assert "load_dataset('org/listed','long',split='test',)" in "".join(answers.pop("script").split())
    assert answers == wanted
    assert not list((tmp_path / "hub").rglob("*.parquet"))
    assert ask("org/sharded") == {"org/sharded": [2, 3]}
    assert not any("/resolve/" in path for path in Hub.asked)


def test_each_failure_has_its_reason_and_a_path_is_not_sent(ask):
    reasons = {
        "org/absent": "no such data set",
        "org/gated": "gated",
        "org/huge": "over the limit",
        "org/listed": "Name short or long",
        "org/sharded:dev": "no split dev",
        "secret/rows.jsonl": "no such file",
    }
    answers = ask(*reasons)
    assert {name: reason for name, reason in reasons.items() if reason not in answers[name]} == {}, answers
    assert not any("secret" in path for path in Hub.asked)
