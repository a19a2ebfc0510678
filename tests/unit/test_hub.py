import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_url

from opcost import InputError
from opcost.architectures.hub import HubError, fetch_file
from opcost.architectures.loading import load_architecture

TINY = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TINY |= {"intermediate_size": 96}
COMMIT = "a" * 40
FILES = {
    "/mirror/plain/resolve/main/config.json": TINY,
    "/mirror/list/resolve/main/config.json": [1],
    "/someone/tiny/resolve/main/config.json": TINY,
    "/someone/tiny-FP8/resolve/main/config.json": TINY,
    "/someone/tiny-FP8/resolve/main/hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}},
    "/someone/gated/resolve/main/config.json": TINY,
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.replace(COMMIT, "main")
        body = json.dumps(FILES.get(path)).encode()
        if "/renamed/" in path:
            self.send_response(307)
            self.send_header("Location", path.replace("renamed", "gated"))
        elif "/gated/" in path and self.headers.get("Authorization") != "Bearer made-up":
            self.send_response(401)
        else:
            self.send_response(200 if path in FILES else 404)
        if not path.startswith("/mirror"):
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{len(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback, with an empty cache and nobody logged in."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(tmp_path / "stored_tokens"))
        assert hf_hub_url("a/b", "c", endpoint=endpoint) == f"{endpoint}/a/b/resolve/main/c"
        yield tmp_path
        server.shutdown()


def test_a_mirror_of_plain_files_serves_a_config(hub):
    model = load_architecture("mirror/plain")
    assert (model.name, model.repository, model.hidden) == ("mirror/plain", "mirror/plain", 64)


def test_a_downloaded_config_is_found_in_the_cache_when_offline(hub, monkeypatch):
    fetch_file("someone/tiny", "config.json")
    monkeypatch.setenv("TRANSFORMERS_OFFLINE", "1")
    assert load_architecture("someone/tiny").hidden == 64
    with pytest.raises(InputError, match="TRANSFORMERS_OFFLINE is set"):
        load_architecture("someone/other")


def test_the_stored_login_follows_a_renamed_gated_model(hub):
    with pytest.raises(InputError, match=r"401.*hf auth login"):
        load_architecture("someone/renamed")
    (hub / "token").write_text("made-up")
    assert load_architecture("someone/renamed").hidden == 64


def test_modelopts_own_file_is_fetched_too(hub):
    assert load_architecture("someone/tiny-FP8").quantization.weights == "fp8"


def test_a_missing_or_wrong_file_is_named(hub):
    with pytest.raises(InputError, match=r"Did you mean 'Qwen/Qwen3-32B'.*404"):
        load_architecture("Qwen/Qwen3-32C")
    with pytest.raises(HubError, match="not a JSON object"):
        fetch_file("mirror/list", "config.json")
