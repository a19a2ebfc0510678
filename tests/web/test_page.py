"""The page, in headless Chromium."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, server):
    """It must throw no error, and ask no other site for anything."""
    base = f"http://{server.host}"
    with browser.new_context(base_url=base, permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        problems = []
        page.on("pageerror", problems.append)
        page.on("request", lambda request: base in request.url or problems.append(request.url))
        page.goto("/")
        answered(page)
        yield page
    assert not problems


def answered(page):
    expect(page.locator("#summary")).to_have_attribute("aria-busy", "false")
    return page.locator("#headline .lead").inner_text()


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def figures(page):
    tiles = (tile.all_inner_texts() for tile in (each.locator("dt, dd") for each in page.locator(".figures div").all()))
    return {label: texts for label, *texts in tiles}


def three_digits(text):
    return pytest.approx(float(text.lstrip("$").replace(",", "")), rel=0.006)


def assert_shows(page, cli, command, metrics):
    """The page's command line is the one that the test has in mind, and the page has that command's numbers."""
    shown = page.locator("#command").inner_text()
    assert set(re.findall(r"--\S+ \S+", command)) <= set(re.findall(r"--\S+ \S+", shown))
    assert shown.startswith(f"opcost {command.partition(' --')[0]} ")
    result = cli(*map(Path, shlex.split(shown)[1:]), "--json").json
    flat = result["best"][0] if "best" in result else result
    for label, name in metrics.items():
        value, *bounds = figures(page)[label]
        assert flat[name] == three_digits(value)
        if bounds:
            ends = result["ranges"][name].values() if flat is result else (flat[f"{name}_low"], flat[f"{name}_high"])
            assert list(ends) == [three_digits(end) for end in bounds[0].split(" to ")]
    return result


def test_does_it_fit_opens_on_an_example_and_follows_each_change(page, cli):
    assert answered(page).startswith("It fits")
    expect(page.locator("#headline")).to_contain_text("kernel times that were measured on this GPU")
    page.get_by_label("Model", exact=True).fill("Qwen/Qwen3-8B")
    page.get_by_label("Users at once").fill("7")
    page.get_by_text("Deployment", exact=True).click()
    page.get_by_label("--engine", exact=True).select_option("sglang")
    answered(page)
    command = "estimate serving Qwen/Qwen3-8B --concurrency 7 --engine sglang"
    assert_shows(page, cli, command, {"mean TTFT (ms)": "ttft_ms", "mean TPOT (ms)": "tpot_ms"})


def test_does_it_keep_up_replays_an_uploaded_trace(page, cli, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("arrival_s,input_len,output_len\n" + "".join(f"{row / 4},800,50\n" for row in range(200)))
    page.get_by_text("Does it keep up?").click()
    page.locator("#trace").set_input_files(trace)
    expect(page.get_by_label("Requests a second")).to_have_value("")
    press(page, "Simulate")
    assert answered(page).endswith("Every limit is met.")
    assert_shows(page, cli, "simulate Qwen/Qwen3-32B-FP8 --trace trace.csv", {"p99 TTFT (ms)": "ttft_p99_ms"})
    expect(page.get_by_role("list", name="Notes")).to_contain_text("trace.csv: read 200 requests")
    assert page.locator("#details svg[role=img]").count() >= 4
    press(page, "Remove trace.csv")
    expect(page.get_by_label("Requests a second")).to_have_value("10")
    expect(page.locator("#headline")).to_have_class("stale")


def test_what_should_i_rent_gives_commands_to_copy_and_files(page, cli):
    page.get_by_text("What should I rent?").click()
    press(page, "RAG")
    page.get_by_role("button", name="Remove this GPU").last.click()
    page.get_by_label("its price for an hour").fill("2,25")
    page.get_by_label("Most GPUs").fill("3")
    press(page, "Find what to rent")
    assert answered(page).startswith("Rent ")
    command = "plan serving Qwen/Qwen3-32B-FP8 --gpu h100_sxm --gpu-price 2.25 --input-len 6000"
    plan = assert_shows(page, cli, command, {"cost per month": "cost_per_month", "p95 TPOT (ms)": "tpot_p95_ms"})
    page.locator("#details .command", has_text="vllm serve").get_by_role("button").click()
    assert page.evaluate("navigator.clipboard.readText()") == plan["commands"][0]
    for label, start in (("Config", "model: Qwen/"), ("CSV", "list,rank,"), ("Report", "<!doctype html>")):
        with page.expect_download() as download:
            page.get_by_role("link", name=f"↓ {label}").click()
        assert download.value.path().read_text().startswith(start)


def test_the_batch_preset_asks_for_a_batch_plan(page, cli):
    page.get_by_text("What should I rent?").click()
    press(page, "Batch work")
    page.get_by_role("button", name="Remove this GPU").last.click()
    page.get_by_label("Most GPUs").fill("1")
    page.get_by_label("Documents", exact=True).fill("100,000")
    press(page, "Find what to rent")
    answered(page)
    command = "plan batch Qwen/Qwen3-32B-FP8 --requests 100000"
    assert_shows(page, cli, command, {"hours": "hours", "cost of the run": "cost"})


def test_will_my_fine_tune_fit_can_be_asked_by_keyboard_alone(page, cli):
    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab does not reach {selector}")

    tab_to("[name=tab]")
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    tab_to("#lora_rank")
    page.keyboard.type("64")
    assert answered(page).startswith("It fits")
    command = "estimate training meta-llama/Llama-3.1-8B --lora-rank 64"
    assert_shows(page, cli, command, {"memory on the device (GB)": "device_memory_gb", "cost of the run": "cost"})
    tab_to("#actions button")
    page.keyboard.press("Enter")
    expect(page.locator("#pins")).to_contain_text("Llama-3.1-8B on rtx_4090")


def test_a_refusal_stands_beside_its_field_and_no_old_answer_stays(page):
    page.get_by_label("GPU", exact=True).select_option("l4")
    answered(page)
    expect(page.locator("#tp")).to_have_accessible_description(re.compile("The smallest layout that fits is --tp 2"))
    assert page.locator(".figures, #command, #details table").count() == 0
    page.locator("#tp").fill("2")
    assert answered(page).startswith("It fits")
    assert page.locator("#refusal, [aria-invalid]").count() == 0
    page.goto("/?ask=estimate-serving&model=Qwen3-8B&gpu=h100&memory_fraction=2")
    expect(page.locator("details[open] #refusal")).to_contain_text("at most 1")


def test_a_link_and_a_saved_config_reproduce_an_answer_and_pins_compare_two(page):
    page.get_by_text("Deployment", exact=True).click()
    page.get_by_label("--prefix-cache").select_option("no")
    answered(page)
    first, command = figures(page), page.locator("#command").inner_text()
    press(page, "Pin")
    press(page, "Copy link")
    link = page.evaluate("navigator.clipboard.readText()")
    with page.expect_download() as download:
        page.get_by_role("link", name="↓ Config").click()
    page.get_by_label("Users at once").fill("3")
    answered(page)
    press(page, "Pin")
    cells = {
        row[0]: row[1:] for row in (each.locator("th, td").all_inner_texts() for each in page.locator("#pins tr").all())
    }
    assert cells["concurrency"] == ["32", "3"]
    assert cells["mean TPOT (ms)"] == ["\n".join(each["mean TPOT (ms)"]) for each in (first, figures(page))]
    page.get_by_label("Open a saved config").set_input_files(download.value.path())
    expect(page.locator("#command")).to_have_text(command)
    page.goto(link)
    expect(page.locator("#command")).to_have_text(command)
    assert (figures(page), page.locator("#prefix_cache").input_value()) == (first, "False")


def test_long_work_shows_progress_and_can_be_cancelled(page):
    page.goto("/?ask=plan-serving&model=DeepSeek-V3&gpu=h200,b200&max_gpus=256&request_rate=100")
    expect(page.locator("#progress-text")).to_contain_text("left")
    page.get_by_text("Does it fit").click()
    assert answered(page).startswith("It fits")
    page.get_by_text("What should I rent?").click()
    press(page, "Cancel")
    assert answered(page).startswith("Describe your case")
    expect(page.locator("#progress")).to_be_hidden()


def test_users_text_stays_text(page, small_config):
    markup = "<img src=x onerror=alert(1)>"
    name = "it's &lt;b&gt; $(x).json"
    upload = {"name": name, "mimeType": "application/json", "buffer": small_config.encode()}
    page.get_by_label("Upload a config.json").set_input_files(upload)
    expect(page.locator("#details h1")).to_have_text(f"{name} on h200_sxm")
    assert shlex.split(page.locator("#command").inner_text())[3] == name
    page.goto(f"/?ask=estimate-serving&model=Qwen3-8B&gpu=h100&engine={markup}")
    expect(page.locator("#refusal")).to_contain_text(markup)
    assert page.locator("img").count() == 0


def test_nothing_sticks_out_on_a_phone_where_the_answer_comes_first(page):
    page.set_viewport_size({"width": 360, "height": 740})
    for tab in page.locator("#tabs label").all():
        tab.click()
        answered(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.locator("#headline").bounding_box()["y"] < page.locator("#form").bounding_box()["y"]
