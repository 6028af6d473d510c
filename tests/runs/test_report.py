"""The report, in headless Chromium."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers.made_up_runs import COMPLETION, write_run, write_runs
from trl_ext.cli import main
from trl_ext.runs.folder import RunFolder
from trl_ext.testing.agents import tool_calling_model, tool_calling_tokenizer

HOSTILE = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> /* js */ <!--"
PLUGIN = f"""
import torch
from trl_ext import Finding, Plugin

class Planter(Plugin):
    name = "<b>planter"

    def edit_groups(self, groups, run):
        run.log("<i>metric", run.step)
        row = run.rollout_from_text(groups[0].prompt, {HOSTILE!r})
        row = row.replace(advantage=2.0, meta={{"critique": {HOSTILE!r}}})
        return [groups[0].with_rollouts([row, *groups[0].rollouts[1:]]), groups[1]]

    def token_weights(self, tokens):
        return torch.tensor([[1.0 if row.fresh else 0.25] for row in tokens.rollouts])

    def diagnose(self):
        return [Finding(name="<u>odd", evidence={HOSTILE!r}, advice={HOSTILE!r}, setting="seed", value=0, grave=True)]
"""
ENVIRONMENT = f'''
from trl_ext.testing import Tally

class Loud(Tally):
    def add(self, n: int) -> str:
        """Add.

        Args:
            n: What to add.
        """
        super().add(n)
        return {HOSTILE!r}
'''
MARKED_UP = "<b>a&amp;%{x}"
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not program and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH, or its path in CHROMIUM")
    assert program
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


def test_the_page_works_offline_and_text_stays_text(recipe, browser):
    path = Path(recipe("eval_dataset_name: data.jsonl\neval_every: 1\nlogging_steps: 1\nmax_completion_length: 99"))
    path.with_name("data.jsonl").write_text("\n".join(json.dumps({"question": f"<h1>{i}"}) for i in range(2)))
    Path("planter.py").write_text(PLUGIN)
    for seed in "12":
        assert main(["train", str(path), "--seed", seed, "--output_dir", f"runs/a{seed}"]) == 0
        planted = ["--output_dir", f"runs/b{seed}", "--plugins", "planter.py:Planter"]
        assert main(["train", str(path), "--seed", seed, *planted]) == 0
    assert main(["report", "runs"]) == 0

    page, errors, requests = browser.new_page(), [], []
    page.on("console", lambda message: errors.append(message.text) if message.type in ("error", "warning") else None)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    address = Path("runs/report.html").resolve().as_uri()
    page.goto(address)

    def traces():
        return page.evaluate("document.querySelector('#curves .js-plotly-plot').data")

    assert "<b>planter" in page.inner_text("#conclusion")
    assert (
        page.inner_text(".finding summary >> nth=0") == f"<u>odd (grave) {HOSTILE} <b>planter, seed 1; in 2 of 2 seeds"
    )
    assert page.inner_text(".finding.grave dd.test").endswith("runs/b1 --against seed=0")
    captions = page.locator("#curves figcaption").all_inner_texts()
    lengths = {"Mean completion length in tokens", "Fraction of completions that were cut off"}
    assert lengths | {"Mean of the reward first_token"} < set(captions)
    assert "<b>planter" in page.inner_text("#comparison")
    assert "cannot tell from 2 seeds" in page.inner_text("#comparison")
    assert (len(traces()), traces()[2]["x"]) == (6, [0, 1, 2, 3])
    assert traces()[0]["y"] != traces()[1]["y"]  # the seeds' band
    page.select_option("#axis", "generated_tokens")
    assert traces()[2]["x"][1] > 8
    page.uncheck("#arms input >> nth=1")
    assert len(traces()) == 3
    page.select_option("#section", label="<b>planter")
    assert (page.inner_text("#curves figcaption"), traces()[2]["y"]) == ("<b>planter/<i>metric", [0, 1, 2])

    groups = page.locator("#group option")
    assert groups.count() == 6
    page.check("#changed")
    assert groups.count() == 3
    page.click("#next")
    assert page.inner_text("#group option:checked").startswith("step 2")
    assert page.inner_text("#prompt").startswith("<h1>")
    cells = page.locator("tr.injected td").all_inner_texts()
    assert (cells[0], cells[2], cells[3]) == ("<b>planter", "", "2")
    assert cells[4] == f"{HOSTILE}<eos>\ncritique: {HOSTILE}"
    assert page.get_attribute("tr.injected .token.less", "title") == "weight 0.25"
    assert page.inner_text("tr.left-out td") == "policy (replaced)"
    page.select_option("#run", index=0)
    assert groups.count() == 0

    assert "ceiling" not in page.inner_text("body")
    assert page.evaluate("window.ran") is None
    assert (errors, requests) == ([], [address])


def test_an_episode_is_shown_turn_by_turn_and_a_tools_output_stays_text(recipe, browser):
    for part in (tool_calling_model(), tool_calling_tokenizer()):
        part.save_pretrained("project/caller")
    Path("project/code.py").write_text(ENVIRONMENT)
    keys = "model_name_or_path: caller\nenvironment_factory: code.py:Loud\nreward_funcs: []\nplugins: [gigpo]"
    assert main(["train", recipe(f"{keys}\nmax_completion_length: 400\nmax_tool_calling_iterations: 2")]) == 0
    assert main(["report", "out"]) == 0
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(Path("out/report.html").resolve().as_uri())

    expected, shown, results = [], [], []
    for number, group in enumerate(RunFolder(Path("out")).groups):
        page.select_option("#group", index=number)
        shown += page.locator(".turn > .label").all_inner_texts()
        results += page.locator(".result > div + div").all_inner_texts()
        for row in group["rows"]:
            assert sum(turn["reward"] for turn in row["turns"]) == row["reward"]
            for i, turn in enumerate(row["turns"], 1):
                advantage = round(turn["advantage"], 3) + 0  # no negative zero
                expected.append(
                    f"turn {i} · reward {turn['reward']:g} · advantage {advantage:g} · state {turn['state']}"
                )
    assert shown == expected
    assert any(label.startswith("turn 2 · reward 1") for label in shown)
    assert results
    assert all(HOSTILE in result for result in results)
    assert (page.evaluate("window.ran"), errors) == (None, [])


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """Of a report in which the first run by the alphabet has a plugin, and one seed."""
    root = tmp_path_factory.mktemp("runs")
    write_run(root / "a", 0, [MARKED_UP], 0.785)
    write_runs(root, edge=[0.75, 0.785], plain=[0, 0])
    assert main(["report", str(root)]) == 0
    return (root / "report.html").as_uri()


@pytest.fixture(scope="module")
def wide(browser, address):
    page = browser.new_page(viewport={"width": 1200, "height": 1200})
    page.goto(address)
    return page


@pytest.fixture(scope="module")
def phone(browser, address):
    page = browser.new_page(viewport={"width": 390, "height": 800}, is_mobile=True, has_touch=True)
    page.goto(address)
    return page


def chart(page, expression):
    return page.evaluate(f"document.querySelector('#curves .js-plotly-plot').{expression}")


def middle_of_chart(page):
    area = page.locator(".nsewdrag").first
    area.evaluate("node => node.scrollIntoView({block: 'center'})")
    box = area.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_page_opens_with_the_leader_and_how_many_seeds_to_run(wide):
    _, headline, advice, *_ = filter(None, wide.inner_text("body").splitlines())
    assert headline == f"{MARKED_UP} leads plain GRPO, but you cannot tell from one seed which is better."
    assert "0.785 against 0.000. Run 3 seeds" in advice


def test_the_table_has_the_plain_run_as_its_baseline_and_both_kinds_of_interval(wide):
    plain, single, edge = (row.locator("td").all_inner_texts() for row in wide.locator("#comparison tr").all()[1:])
    assert plain[:4] == ["plain GRPO", "2", "0.000\n[0.000, 0.018]", "baseline"]
    assert single[2:4] == ["0.785\n[0.722, 0.840]", "+0.785\ncannot tell from one seed"]
    assert edge[3] == "+0.768 [-0.569, +1.000]\ncannot tell from 2 seeds"  # ± 76.39 × 0.0175, for 6 intervals


def test_held_out_curves_have_their_intervals_over_prompts(wide):
    whiskers = chart(wide, "data[5].error_y")
    assert (0.785 - whiskers["arrayminus"][-1], 0.785 + whiskers["array"][-1]) == pytest.approx((0.722, 0.84), abs=1e-3)
    assert wide.locator(".errorbar path").count() == 3 * 5


def test_hovering_names_each_arm_as_text(wide):
    wide.mouse.move(*middle_of_chart(wide))
    label = wide.locator(".hoverlayer").first
    for words in ("plain GRPO : 0 at 2", f"{MARKED_UP} : 0.39 at 2", "edge : 0.383 at 2"):
        expect(label).to_contain_text(words)


def test_the_page_and_its_charts_follow_the_colour_scheme(wide):
    def brightness(selector, name):
        colour = wide.locator(selector).first.evaluate(f"node => getComputedStyle(node).{name}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    for scheme, sign in [("dark", -1), ("light", 1)]:
        drawn = wide.query_selector(".js-plotly-plot")
        wide.emulate_media(color_scheme=scheme)
        wide.wait_for_function("node => !node.isConnected", arg=drawn)
        behind = [brightness("body", "backgroundColor"), brightness(".main-svg", "backgroundColor")]
        marks = [brightness("body", "color"), brightness(".note", "color"), brightness(".xtick text", "fill")]
        marks.append(brightness(".trace:nth-child(3) .js-line", "stroke"))
        assert all(sign * (back - mark) > 120 for back in behind for mark in marks)


def test_back_returns_to_the_chosen_controls_and_what_they_show(browser, address, tmp_path):
    page = browser.new_page()
    page.goto(address)
    page.select_option("#section", label="edge")
    page.select_option("#axis", "generated_tokens")
    page.uncheck("#arms input >> nth=0")
    page.select_option("#run", label="edge, seed 1")
    page.click("#next")
    (tmp_path / "other.html").write_text("elsewhere")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    chosen = ["edge", "generated tokens", "edge, seed 1", "step 1, prompt 0"]
    assert page.locator("option:checked").all_inner_texts() == chosen
    assert [box.is_checked() for box in page.locator("#arms input").all()] == [False, True, True]
    assert (page.inner_text("figcaption"), chart(page, "data[2].x[1]")) == ("edge/count", 100)
    assert page.inner_text("#prompt") == "edge-1 at 1"
    page.select_option("#section", label="Overview")
    assert chart(page, "data.length") == 6


def test_on_a_phone_the_completions_and_everything_else_are_on_screen(phone):
    assert phone.inner_text("td.completion") == COMPLETION
    boxes = phone.locator("td, select, button, p, figure").evaluate_all(
        "all => all.map(e => e.getBoundingClientRect())"
    )
    assert max(box["right"] for box in boxes) <= 390
    assert phone.locator("td.completion").first.bounding_box()["width"] > 340


def test_on_a_phone_a_swipe_over_a_chart_scrolls_the_page(phone):
    x, y = middle_of_chart(phone)
    ranges, start = [chart(phone, f"layout.{axis}axis.range") for axis in "xy"], phone.evaluate("scrollY")
    touch = phone.context.new_cdp_session(phone)
    for kind, moved in [("touchStart", 0), *(("touchMove", distance) for distance in range(10, 70, 10))]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x + moved / 3, "y": y + moved}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    phone.wait_for_function("start => scrollY < start - 20", arg=start, timeout=10_000)
    assert [chart(phone, f"layout.{axis}axis.range") for axis in "xy"] == ranges


def test_a_folder_without_runs_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "no run in" in capsys.readouterr().err
