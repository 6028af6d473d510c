"""The report, in headless Chromium."""

import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from trl_ext.cli import main

HOSTILE = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> /* js */ <!--"
PLUGIN = f"""
import torch
from trl_ext import Plugin

class Planter(Plugin):
    name = "<b>planter"

    def edit_groups(self, groups, run):
        run.log("<i>metric", run.step)
        row = run.rollout_from_text(groups[0].prompt, {HOSTILE!r})
        row = row.replace(advantage=2.0, meta={{"critique": {HOSTILE!r}}})
        return [groups[0].with_rollouts([row, *groups[0].rollouts[1:]]), groups[1]]

    def token_weights(self, tokens):
        return torch.tensor([[1.0 if row.fresh else 0.25] for row in tokens.rollouts])
"""
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]


@pytest.fixture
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

    assert "<b>planter" in page.inner_text("#comparison")
    assert "no clear difference" in page.inner_text("#comparison")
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

    before = page.evaluate("document.getElementById('fit').data")
    page.select_option("#fit-arm", index=1)
    assert page.evaluate("document.getElementById('fit').data") != before
    assert "ceiling" in page.inner_text("#fit-words")
    assert page.evaluate("window.ran") is None
    assert (errors, requests) == ([], [address])


def test_a_folder_without_runs_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "no run in" in capsys.readouterr().err
