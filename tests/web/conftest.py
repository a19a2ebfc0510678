import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import pytest


@dataclass
class Server:
    host: str
    # Where it was started.
    folder: Path
    pid: int

    def send(self, method, path, body=None, headers=None):
        connection = HTTPConnection(self.host, timeout=60)
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
            response = connection.getresponse()
            return response.status, json.load(response)
        finally:
            connection.close()

    def upload(self, name, content):
        return self.send("PUT", f"/api/uploads/{name}", content)[1]["id"]

    def wait(self, job, until=lambda job: job["state"] != "running"):
        while not until(job):
            assert job["state"] == "running", job
            time.sleep(0.05)
            job = self.send("GET", f"/api/jobs/{job['id']}")[1]
        return job

    def ask(self, command, flags):
        """The reply or the refusal, at once or from a job."""
        status, reply = self.send("POST", f"/api/{command.replace(' ', '/')}", flags)
        if status == 202:
            job = self.wait(reply)
            return job["reply"] or job["refusal"]
        return reply


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    command = [sys.executable, "-m", "opcost", "web", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(re.search(r"//(127\.0\.0\.1:\d+)/", process.stdout.readline())[1], folder, process.pid)
        finally:
            process.terminate()
        assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)


@pytest.fixture(scope="session")
def small_config():
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 8}
    return json.dumps({"model_type": "llama", "vocab_size": 32000, "max_position_embeddings": 8192, **shape})
