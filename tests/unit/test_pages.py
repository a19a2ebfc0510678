"""What pages say, and how the report draws them."""

import html
import re
from pathlib import Path

import pytest

from opcost.report.chart import render_chart
from opcost.report.html import render_html
from opcost.report.labels import part_label
from opcost.report.page import Chart, Guide, Page, Point, Series, Table

SIMULATE = "simulate Qwen3-8B --gpu h100 --requests 200 --slo ttft_p99_ms=400 --report r.html --request-rate"


def headings():
    return re.findall("<h2>(.*?)</h2>", Path("r.html").read_text())


def test_points_and_limits_are_placed_in_percent_of_round_axes():
    points = [Point(10, 20), Point(37, 75, mark="failing")]
    drawn = render_chart(Chart("t", "x", "y", [Series("s", points)], [Guide("y", 60, "limit")]))
    assert '<svg x="25.0%" y="75.0%">' in drawn  # the axes end at 40 and 80
    assert 'class="limit" x1="0" x2="100%" y1="25.0%"' in drawn
    assert drawn.count('class="cross"') == 1
    # Text inside a viewBox would shrink with the screen.
    assert all("<text" not in scaled for scaled in re.findall("<svg viewBox.*?</svg>", drawn))


@pytest.mark.parametrize("y", [0, float("inf"), 1e-9, 1e15])
def test_any_value_can_be_drawn(y):
    drawn = render_chart(Chart("t", "x", "y", [Series("s", [Point(0, y, (0, y)), Point(0, 1)])], may_be_log=True))
    assert not re.search(r'"[^"]*(nan|inf)', drawn.split("<title>")[0])


def test_a_table_too_wide_for_a_phone_labels_each_cell():
    wide = Table("", ["name", *(f"result{number}" for number in range(6))], [["a", *"123456"]])
    drawn = render_html(Page("t", [wide, Table("", ["name", "ms"], [["a", "1"]])]))
    assert re.findall('<table class="(.*?)"', drawn) == ["wide", "narrow"]
    assert '<td data-label="result5">6</td>' in drawn


def test_no_label_is_doubled():
    assert part_label("prefill_attention", "prefill") == "prefill attention"
    assert part_label("experts", "decode") == "decode experts"
    assert part_label("decode_attention", "prefill") == "decode attention, in steps with prompts"


def test_a_plans_report_and_terminal_lead_with_the_same_answer(cli):
    flags = "--gpu h100,h200 --gpu-price 2.5,3.5 --engine vllm --max-gpus 1 --requests 200 --output-len 40"
    shown = cli("plan serving Qwen3-8B --request-rate 4 --slo ttft_p99_ms=900 --report r.html", flags).out
    report = Path("r.html").read_text()
    answer = shown.splitlines()[0]
    assert answer.startswith("Rent 1 h100_sxm GPU for $2.50 an hour (per million tokens, $0.0180 input, $3.88 output)")
    assert "load before a limit breaks" in answer
    assert "90% range" in answer
    assert f'<body>\n<p class="lead">{html.escape(answer)}</p>' in report
    assert headings()[0] == "Best on each kind of GPU"
    assert "limit on p99 TTFT: 900" in report
    assert 'class="failing"' in report
    assert "<b>TTFT</b>: time to first token" in report
    assert "vllm bench serve" in shown


def test_a_simulations_report_plots_distributions_queue_and_cache(cli):
    assert cli(SIMULATE, "5").out.splitlines()[0].endswith("Every limit is met.")
    assert {"Distribution of TTFT", "Distribution of TPOT", "Queue over time", "KV cache over time"} <= set(headings())


def test_a_load_curve_says_where_the_limits_break(cli):
    shown = cli(SIMULATE, "inf,2,200").out
    assert shown.startswith("The deployment meets the limits up to 2 requests/s offered, and fails at 200.")
    assert "Load curve: TTFT, with 90% ranges" in headings()


def lead(cli, command):
    return cli(command).out.splitlines()[0]


def test_a_training_page_leads_with_whether_it_fits_and_how_long_it_takes(cli, shipped):
    run = shipped.training("Qwen3-0.6B", gpu="h100")
    hours = 2e9 / run.tokens_per_s / 3600
    sentence = lead(cli, "estimate training Qwen3-0.6B --gpu h100 --tokens 2e9 --gpu-price 2")
    assert sentence.startswith(f"It fits: each GPU needs {run.device_memory_gb:.1f} of its 85.0 GB.")
    assert sentence.endswith(f"2,000,000,000 tokens take {hours:.1f} hours and cost ${2 * hours:.1f}.")


def test_quantized_experts_fit_only_where_the_trainer_quantizes_them(cli):
    """Mixtral's 45 billion expert weights take 90 GB in bf16."""
    question = "estimate training Mixtral-8x7B --lora-rank 8 --base-weights nf4 --recompute full --gpu"
    assert lead(cli, f"{question} h100").startswith("It does not fit in transformers 5")
    assert lead(cli, f"{question} h200").startswith("It fits:")


def test_a_sweep_keeps_its_notes(cli):
    serving = cli("estimate serving Qwen3-8B --gpu h100 --pp 1,2").out
    assert "note: at pp 2, few measured runs validate" in serving
    training = cli("estimate training Qwen3-0.6B --gpu h100 --micro-batch 1,2 --json").json
    assert [note[:15] for note in training["notes"]] == ["with no --stack"]


def test_a_plans_report_names_its_currency_dots_and_basis_and_keeps_flags_whole(cli, tmp_path):
    cli("plan serving Qwen3-8B --gpu h100 --gpu-price 2 --max-gpus 2 --engine vllm --report plan.html")
    html = (tmp_path / "plan.html").read_text()
    assert re.search(r'data-label="cost per hour">\$4\.00<', html)
    assert '<span class="flag">--max-num-seqs</span>' in html
    assert "<b>basis</b>" in html and "basis: measured kernel times" in html
    assert (
        sorted(re.findall(r'class="tag"[^>]*>(\d)<', html)) == re.findall(r">(\d)\. h100_sxm", html) == list("12345678")
    )
