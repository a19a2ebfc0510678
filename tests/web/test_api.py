"""The JSON API of a real server."""

import json
import shlex
import sys
import time
from pathlib import Path

import pytest

ESTIMATE = {"model": "Qwen3-8B", "gpu": "h100"}
ONE_DESIGN = {**ESTIMATE, "engine": "vllm", "tp": 1, "pp": 1, "max_seqs": 64, "token_budget": 8192}
LONG_PLAN = {"model": "DeepSeek-V3", "gpu": ["h200", "b200"], "max_gpus": 256, "request_rate": 100}
TRACE = "arrival_s,input_len,output_len\n" + "".join(f"{second},500,20\n" for second in range(30))


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("estimate serving", {**ESTIMATE, "concurrency": 8, "prefix_cache": False, "gpu_price": 2.5}),
        ("estimate training", {**ESTIMATE, "lora_rank": 16, "tokens": 1e8}),
        ("simulate", {**ESTIMATE, "request_rate": [2, 4], "slo": {"ttft_p99_ms": 900, "tpot_ms": 30}}),
        ("plan serving", {**ONE_DESIGN, "gpu": ["h100", "l40s"], "gpu_price": [2.5, 1], "max_gpus": 1}),
        ("plan batch", {**ONE_DESIGN, "requests": 1e6, "gpu_price": 2, "api_price": "1,0.5,2"}),
        ("plan training", {**ESTIMATE, "lora_rank": 16}),
    ],
)
def test_a_reply_and_its_files_are_those_of_its_command_line(server, cli, command, flags):
    reply = server.ask(command, flags)
    name = command.replace(" ", "-")
    words = [Path(word) for word in shlex.split(reply["command"])[1:]]
    saving = "--save plan.yaml" * command.startswith("plan")
    assert cli(*words, "--json --out rows.csv --report report.html", saving).json == reply["result"]
    assert Path("rows.csv").read_text() == reply["files"][f"{name}.csv"]
    assert Path("report.html").read_text() == reply["files"][f"{name}.html"]
    if saving:
        assert Path("plan.yaml").read_text() == reply["files"][f"{name}.yaml"]
    else:
        Path("case.yaml").write_text(reply["files"][f"{name}.yaml"])
        assert cli(command, "--config case.yaml --json").json == reply["result"]


def test_the_schema_comes_from_the_specs(server):
    paths = server.send("GET", "/openapi.json")[1]["paths"]
    schema = paths["/api/plan/batch"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    fields = schema["properties"]
    assert schema["required"] == ["model", "gpu", "requests"]
    assert (fields["tp"]["type"], fields["tp"]["minimum"], fields["tp"]["maximum"]) == ("integer", 1, 4096)
    assert fields["kv_cache"]["enum"] == ["bf16", "fp8"]
    assert "request_rate" not in fields
    assert all(each["description"] for each in fields.values())


@pytest.mark.parametrize(
    ("command", "flags", "field", "cause"),
    [
        ("estimate serving", {"tp": 0}, "tp", "at least 1"),
        ("estimate serving", {"tp": [[1]]}, "tp", "nested"),
        ("estimate serving", {"gpu": None}, "gpu", "missing"),
        ("estimate serving", {"gpu": "h101"}, "gpu", "unknown GPU"),
        ("estimate serving", {"model": "Qwen3-8C"}, "model", "Did you mean"),
        ("estimate serving", {"model": "Llama-3.1-70B"}, "tp", "The smallest layout that fits is --tp 2"),
        ("estimate serving", {"input_len": 10**6}, "input_len", "the model's limit"),
        ("estimate serving", {"engine": "trtllm", "lora_adapters": 2}, "engine", "Use vllm or sglang"),
        ("estimate serving", {"concurency": 2}, None, "Did you mean 'concurrency'"),
        ("estimate training", {"base_weights": "nf4"}, "base_weights", "Give --lora-rank"),
        ("simulate", {"slo": ["cost_per_hour=1"]}, "gpu_price", "missing"),
        ("plan batch", {**ONE_DESIGN, "requests": 1e7, "deadline_h": 1}, "deadline_h", "give --max-gpus"),
    ],
)
def test_a_refusal_names_its_field(server, command, flags, field, cause):
    refusal = server.ask(command, ESTIMATE | flags)
    assert refusal["field"] == field
    assert cause in refusal["message"]


@pytest.mark.parametrize("body", ["", "[1]", "{", '{"model": "\\ud800"}', "[" * 100_000], ids=lambda body: body[:9])
def test_a_body_that_is_no_object_of_flags_is_refused(server, body):
    assert server.send("POST", "/api/estimate/serving", body)[0] == 422


def test_uploads_answer_under_their_own_names(server, cli, tmp_path, small_config):
    for name, content in (("config.json", small_config), ("my day.csv", TRACE)):
        (tmp_path / name).write_text(content)
    ids = {"model": server.upload("config.json", small_config), "trace": server.upload("my%20day.csv", TRACE)}
    reply = server.ask("simulate", {**ids, "gpu": "l4"})
    assert reply["command"] == "opcost simulate config.json --gpu l4 --trace 'my day.csv'"
    assert reply["result"] == cli("simulate config.json --gpu l4 --json --trace", Path("my day.csv")).json
    refusal = server.ask("simulate", {**ESTIMATE, "trace": server.upload("bad.csv", TRACE + "x,1,1\n")})
    assert (refusal["field"], refusal["message"][:15]) == ("trace", "bad.csv, row 32")


@pytest.mark.parametrize("start", ["=", "%20@", "--", "%23"])
def test_an_uploads_name_starts_no_formula_option_or_comment(server, small_config, start):
    reply = server.ask("estimate serving", {"model": server.upload(f"{start}m.json", small_config), "gpu": "l4"})
    assert reply["command"] == "opcost estimate serving m.json --gpu l4"
    assert reply["files"]["estimate-serving.csv"].splitlines()[1].startswith("m.json,")
    assert reply["files"]["estimate-serving.yaml"].startswith("model: m.json")


def test_no_path_that_a_request_names_is_opened(server, small_config):
    (server.folder / "own").mkdir()
    config = server.folder / "own" / "config.json"
    config.write_text(small_config)
    (server.folder / "trace.csv").write_text(TRACE)
    (server.folder / "toy.yaml").write_text("memory_gib: 64\nmem_bw_gb_s: 2000\nbf16_tflops: 150\nsm_version: 90\n")
    adapter = json.dumps({"peft_type": "LORA", "r": 8, "base_model_name_or_path": str(config)})
    named = [
        ("estimate serving", "model", model)
        for model in (str(config), f" {config}", f"../../..{config}", "own", "own/config.json")
    ]
    named += [("estimate serving", "gpu", gpu) for gpu in ("toy.yaml", str(server.folder / "toy.yaml"))]
    named += [("plan serving", "gpu", f"h100,{server.folder / 'toy.yaml'}")]
    named += [("simulate", flag, "trace.csv") for flag in ("trace", "lengths")]
    named += [("plan serving", "daily_load", str(server.folder / "trace.csv"))]
    named += [("estimate training", "model", server.upload("adapter_config.json", adapter))]
    for command, flag, path in named:
        assert server.ask(command, ESTIMATE | {flag: path}).get("field") == flag, path
    assert "predictor" in server.ask("estimate serving", ESTIMATE | {"predictor": "."})["message"]
    assert server.upload("..%5C..%5Cx", "1").endswith("/_.._x")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "example.test"}, 403),
        ({"Host": "localhost.example.test:80"}, 403),
        ({"Origin": "http://example.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),
    ],
)
def test_only_its_own_host_and_origin_are_answered(server, headers, status):
    assert server.send("POST", "/api/estimate/serving", ESTIMATE, headers)[0] == status
    assert server.send("GET", "/openapi.json", None, headers)[0] == status


def test_what_is_too_large_is_refused_before_it_is_sent(server):
    for method, path, limit in (("PUT", "/api/uploads/big.csv", "64 MiB"), ("POST", "/api/simulate", "0.25 MiB")):
        status, refusal = server.send(method, path, None, {"Content-Length": str(2**30)})
        assert status == 413
        assert limit in refusal["message"]


def test_an_old_upload_makes_room_and_comes_back_under_the_same_id(server, small_config):
    model = server.upload("old.json", small_config)
    for number in range(32):
        server.upload("other.csv", str(number))
    refusal = server.ask("estimate serving", {"model": model, "gpu": "l4"})
    assert refusal["message"] == "old.json is no longer on the server. Upload it again."
    assert server.upload("old.json", small_config) == model


def working_descendants(pid):
    children = [
        int(child) for each in Path(f"/proc/{pid}/task").glob("*/children") for child in each.read_text().split()
    ]
    jobs = [child for child in children if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes()]
    return jobs + [each for job in jobs for each in working_descendants(job)]


def is_alive(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for processes in /proc")
def test_two_jobs_run_beside_estimates_and_end_when_cancelled(server):
    jobs = [server.send("POST", "/api/plan/serving", LONG_PLAN)[1] for _ in range(2)]
    status, refusal = server.send("POST", "/api/plan/serving", LONG_PLAN)
    assert (status, refusal["message"]) == (429, "2 jobs are running, which is the limit. Wait for one, or cancel it.")
    assert 0 < server.wait(jobs[0], until=lambda job: job["progress"])["progress"]["share"] < 1
    assert server.ask("estimate serving", ESTIMATE)["lead"].startswith("It fits")
    processes = working_descendants(server.pid)
    assert len(processes) >= 2
    assert [server.send("DELETE", f"/api/jobs/{job['id']}")[1]["state"] for job in jobs] == ["cancelled"] * 2
    for _ in range(200):
        if any(map(is_alive, processes)):
            time.sleep(0.05)
    assert not any(map(is_alive, processes))
    assert server.send("GET", "/api/jobs/none")[0] == 404


def test_an_estimate_that_needs_a_long_simulation_becomes_a_job(server):
    crowded = {**ESTIMATE, "replicas": 64, "concurrency": 40_000, "input_len": 1000, "output_len": 2000}
    status, job = server.send("POST", "/api/estimate/serving", crowded)
    assert status == 202
    assert server.send("DELETE", f"/api/jobs/{job['id']}")[1]["state"] == "cancelled"


def test_a_port_that_is_taken_is_refused(server, cli):
    cli("web --port", server.host.partition(":")[2]).assert_refused("already in use", "--port")
