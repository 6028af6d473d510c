"""`trl-ext diagnose`, what training says of its findings, and the run folder of a run from Python."""

import dataclasses
import json
import re
import shlex
from pathlib import Path

import pytest
import trl

from tests.helpers.episode_cases import double
from trl_ext import Finding, History, Plugin, diagnosis
from trl_ext.cli import main
from trl_ext.diagnosis.case import Case
from trl_ext.pipeline import hooks
from trl_ext.runs.folder import RunFolder
from trl_ext.testing import call, make_trainer, weight_update

ROOT = Path(__file__).parents[2]
CUT_OFF = {prompt: ["nnnnnnnnn"] * 4 for prompt in "abcd"}
MIXED = {prompt: ["y", "n", "no", "yes"] for prompt in "abcd"}


@pytest.fixture
def findings(capsys):
    def of(path):
        capsys.readouterr()
        assert main(["diagnose", str(path), "--json"]) == 0
        return {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)}

    return of


def test_a_value_stands_for_the_steps_since_the_one_before_it():
    history = History(series={"x": {2: 1.0, 10: 6.0}}, step=10)
    assert history.mean("x") == (2 * 1 + 8 * 6) / 10
    assert history.mean("x", 0.1, 0.3) == pytest.approx(3.5)
    assert history.mean("y") is None


@pytest.mark.parametrize("fast", [True, False])
def test_a_grave_finding_is_said_once_and_before_anything_is_logged(fast, tmp_path, caplog, capsys, findings):
    settings = {"max_completion_length": 4, "max_steps": 8, "logging_steps": 500, "fast": fast}
    make_trainer(CUT_OFF, output_dir=str(tmp_path), **settings).train()
    assert re.findall(r"At step (\d+), truncation \(grave\): 100% of", caplog.text) == ["5"]  # 10 groups
    assert "all-wrong" in capsys.readouterr().out
    found = findings(tmp_path)["truncation"]
    assert (found["setting"], found["value"], found["grave"]) == ("max_completion_length", 8, True)
    assert found["command"] == ""  # a run from Python has no recipe to compare


def test_a_cut_that_costs_no_reward_is_not_grave_unless_it_is_masked(tmp_path, findings):
    script = {prompt: ["yyyyyyyy", "nnnnnnnn"] * 2 for prompt in "ab"}
    for masked in (False, True):
        settings = {"max_completion_length": 4, "max_steps": 6, "mask_truncated_completions": masked}
        make_trainer(script, output_dir=str(tmp_path), overwrite_output_dir=True, **settings).train()
        assert findings(tmp_path)["truncation"]["grave"] == masked


def test_a_checkpoints_state_is_verified_before_it_is_read(tmp_path, capsys):
    make_trainer(MIXED, plugins=["rloo"], output_dir=str(tmp_path), save_strategy="steps", save_steps=1).train()
    state = tmp_path / "checkpoint-1" / "trainer_state.json"
    state.write_text(state.read_text().replace('"step": 1', '"step": 7'))
    assert main(["diagnose", str(state.parent)]) == 2
    assert "is incomplete or damaged" in capsys.readouterr().err


def test_a_live_run_is_read(tmp_path, findings):
    seen = []

    class Peek(Plugin):
        def end_step(self, run):
            if run.step == 6:
                seen.append((findings(tmp_path), RunFolder(tmp_path).metadata["finished"]))

    make_trainer(CUT_OFF, plugins=[Peek()], output_dir=str(tmp_path), max_completion_length=4, max_steps=8).train()
    ((found, finished),) = seen
    assert found["truncation"]["grave"]
    assert not finished


def test_a_stock_run_is_read_from_its_state_or_its_newest_checkpoint(tmp_path, findings):
    settings = {"max_completion_length": 4, "max_steps": 10, "save_strategy": "steps", "save_steps": 5}
    trainer = make_trainer(CUT_OFF, trainer_class=trl.GRPOTrainer, output_dir=str(tmp_path), **settings)
    trainer.train()
    assert not (tmp_path / "run.json").exists()
    assert diagnosis.open_run(tmp_path)[0].step == 10
    trainer.save_state()
    for path in (tmp_path, tmp_path / "checkpoint-5", tmp_path / "trainer_state.json"):
        assert findings(path)["truncation"]["value"] == 8


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "There is no run in"),
        (b'{"log_history": [', "is not JSON"),
        (b"[]", "has no log_history"),
        (b'{"log_history": [{"step": 1, "loss": NaN}]}', "no metrics of GRPO"),
    ],
)
def test_what_is_no_run_is_refused(contents, message, tmp_path, capsys):
    if contents:
        (tmp_path / "trainer_state.json").write_bytes(contents)
    assert main(["diagnose", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("run", sorted(ROOT.glob("tests/frozen/*/*/run.json")), ids=lambda path: path.parent.name)
def test_an_older_run_folder_is_read(run, findings):
    found = findings(run.parent)
    assert "constant-reward" not in found
    assert "episodes" in str(run) or found["truncation"]["value"] == (80 if run.parent.name == "partial" else 6)


class Fussy(Plugin):
    patience: int = 1

    def end_step(self, run):
        run.count("batches", 1)

    def diagnose(self, history, run):
        if self.patience == 0:
            raise KeyError("no patience")
        evidence = f"\x1b[2J{history.mean(f'{run.name}/batches'):g} batch a step, up to step {history.step}."
        return [Finding(name="fuss", evidence=evidence, advice="Wait.", setting="patience", value=2, grave=True)]


def test_a_plugins_own_finding_is_said_and_saved(tmp_path, caplog, findings):
    make_trainer(MIXED, plugins=["rloo", Fussy()], output_dir=str(tmp_path), max_steps=3).train()
    assert caplog.text.count("fuss (grave): \\x1b[2J1 batch a step, up to step 1.") == 1
    found = findings(tmp_path)["fuss"]
    assert (found["plugin"], found["evidence"][-7:]) == ("fussy", "step 3.")
    case = diagnosis.open_run(tmp_path)[0]
    case = dataclasses.replace(
        case, metadata=case.metadata | {"from_python": False}, evals=[{}]
    )  # as if it had a recipe
    assert shlex.split(diagnosis.diagnose(case, tmp_path)[0]["command"])[-1] == "rloo,fussy: {patience: 2}"
    case.metadata["recipe"]["plugins"][0] = {"rloo": {"api_key": "hunter2"}}  # as an older folder may have it
    assert "hunter2" not in diagnosis.diagnose(case, tmp_path)[0]["command"]


def test_a_fault_in_that_hook_costs_only_its_findings(caplog):
    update = weight_update(make_trainer(MIXED, plugins=[Fussy(patience=0)], max_steps=3))
    assert update.equal(weight_update(make_trainer(MIXED, plugins=[Fussy()], max_steps=3)))
    assert caplog.text.count("failed in diagnose: KeyError") == 1


def test_so_does_a_fault_in_the_diagnosis_itself(caplog, monkeypatch):
    monkeypatch.setattr(diagnosis, "collect_findings", lambda case: 1 / 0)
    assert weight_update(make_trainer(MIXED, max_steps=5)).any()
    assert caplog.text.count("could not be diagnosed (ZeroDivisionError") == 2  # in training, and at the end


def test_tools_that_are_never_called_are_found(tmp_path, findings):
    for first_turns in ([], [call("double", n=1)]):
        script = {"q": [[*first_turns, answer] for answer in MIXED["a"]]}
        make_trainer(script, tools=[double], output_dir=str(tmp_path), overwrite_output_dir=True).train()
        assert ("unused-tools" in findings(tmp_path)) == (not first_turns)


def test_a_run_from_python_does_not_save_a_plugins_secret(tmp_path):
    class Judged(Plugin):
        api_key: str

    make_trainer(MIXED, plugins=[Judged(api_key="hunter2")], output_dir=str(tmp_path)).train()
    assert RunFolder(tmp_path).metadata["plugins"] == {"judged": {"api_key": "<secret>"}}
    assert "hunter2" not in (tmp_path / "run.json").read_text(encoding="utf-8")


def test_a_plugin_is_offered_for_its_finding_unless_the_run_has_it(tmp_path, findings):
    wrong = {prompt: ["n"] * 4 for prompt in "abcd"}
    rows = [{"prompt": prompt, "solution": "no"} for prompt in wrong]
    for plugins in ([], ["rlep"]):
        make_trainer(
            rows, wrong, plugins=plugins, output_dir=str(tmp_path), overwrite_output_dir=True, max_steps=2
        ).train()
        found = findings(tmp_path)["all-wrong"]
        offered = [offer["name"] for offer in found["remedies"]]
        assert "ahpo" in offered
        assert ("rlep" in offered) == (not plugins)


class Corrector(Plugin):
    def edit_groups(self, groups, run):
        def corrected(group):
            return [row if row.correct else run.rollout_from_text(group.prompt, "yes") for row in group.rollouts]

        return [group.with_rollouts(corrected(group)) for group in groups]


def test_rollouts_that_a_plugin_made_right_are_not_the_models_success(tmp_path, findings):
    script = {"a": ["y", "n", "n", "n"], "b": ["n"] * 4, "c": ["n"] * 4, "d": ["y"] * 4}
    make_trainer(script, plugins=[Corrector()], output_dir=str(tmp_path), max_steps=4).train()
    case = diagnosis.open_run(tmp_path)[0]
    assert [case.mean(name) for name in ("correct", "all_right", "all_wrong", "flattened")] == [5 / 16, 0.25, 0, 0.75]
    assert findings(tmp_path).keys() & {"flattened-groups", "all-right"} == {"flattened-groups"}


@pytest.mark.parametrize(("answer", "expected"), [("y", 1 / 8), ("", 1 / 4)])
def test_a_completion_without_a_score_is_wrong_unless_its_prompt_has_no_answer(answer, expected, tmp_path):
    def only_yes(completions, **_):
        return [1.0 if text == "y" else None for text in completions]

    rows = [{"prompt": "a", "answer": "y"}, {"prompt": "b", "answer": answer}]
    script = {"a": ["y", "n", "n", "n"], "b": ["n"] * 4}
    make_trainer(rows, script, reward_funcs=[only_yes], output_dir=str(tmp_path)).train()
    assert RunFolder(tmp_path).series["correct"][1] == expected


def test_the_manual_lists_every_finding_and_every_remedy_is_for_one():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("trl_ext/diagnosis/*.py"))
    names = set(re.findall(r'(?:name=|is None else )"([a-z-]+)"', sources)) - {"dtype"}
    manual = (ROOT / "docs" / "diagnose.md").read_text(encoding="utf-8").partition("## The findings")[2]
    assert names == set(re.findall(r"(?m)^\| `([a-z-]+)` \|", manual.partition("\n## ")[0]))
    known = hooks.installed_plugins()
    assert {remedy.finding for name in known.names for remedy in hooks.load_plugin_class(name, known).remedies} <= names


def curves(steps=100, **metrics):
    """A run of 16 groups a step, each of whose metrics goes from a first value to a second in its first half."""
    series = {
        name.replace("__", "/"): {s: first + (last - first) * min(2 * s / steps, 1) for s in range(1, steps + 1)}
        for name, (first, last) in ({"step": (0, 0), "reward_std": (0.5, 0.5)} | metrics).items()
    }
    settings = {"generation_batch_size": 128, "num_generations": 8, "importance_sampling_level": "token"}
    settings |= dict.fromkeys(("steps_per_generation", "num_iterations", "gradient_accumulation_steps"), 1)
    return Case(series=series, step=steps, settings=settings)


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"entropy": (1, 0.02), "correct": (0.3, 0.5)}, {"entropy-collapse": True}),
        ({"entropy": (1, 0.02), "correct": (0.3, 0.95)}, {}),
        ({"entropy": (1, 3), "reward": (0.5, 0.4)}, {"entropy-explosion": True}),
        ({"entropy": (1, 3), "reward": (0.5, 0.6)}, {"entropy-explosion": False}),
        ({"completions__mean_length": (100, 900), "correct": (0.3, 0.3)}, {"runaway-length": False}),
        ({"completions__mean_length": (100, 900), "correct": (0.3, 0.6)}, {}),
        ({"reward": (0.6, 0.1)}, {"falling-reward": True}),
        ({"all_wrong": (1, 1), "all_right": (0, 0)}, {"all-wrong": True}),
        ({"all_wrong": (0, 0), "all_right": (1, 1)}, {"all-right": True}),
        ({"all_wrong": (0, 0), "all_right": (0, 1)}, {"all-right": False}),
        ({"all_wrong": (0.35, 0.35), "all_right": (0.5, 0.5)}, {"all-wrong": False, "all-right": False}),
        ({"all_wrong": (0.5, 0.5), "all_right": (0.2, 0.2)}, {"all-wrong": False}),
        ({"frac_reward_zero_std": (1, 1)}, {"flat-groups": False}),
        ({"reward": (0, 1), "correct": (0.1, 0.9), "held_out__pass@1": (0.1, 0.1)}, {"overfitting": False}),
        ({"reward": (0, 1), "correct": (0.1, 0.9), "held_out__pass@1": (0.1, 0.6)}, {}),
        ({"clip_ratio__region_mean": (0.3, 0.3)}, {"heavy-clipping": True}),
        ({"clip_ratio__region_mean": (0.01, 0.01)}, {}),
        ({"sampling__importance_sampling_ratio__mean": (0.05, 0.05)}, {"sampler-mismatch": True}),
        ({"tools__call_frequency": (2, 2), "tools__failure_frequency": (0.9, 0.02)}, {}),
        ({"tools__call_frequency": (2, 2), "tools__failure_frequency": (0, 0.9)}, {"failing-tools": True}),
    ],
)
def test_each_rule_on_plain_curves(metrics, expected):
    assert {finding.name: finding.grave for _, finding in diagnosis.collect_findings(curves(**metrics))} == expected


@pytest.mark.parametrize(("last", "expected"), [(0.1, ["falling-reward"]), (0.6, [])])
def test_a_reward_that_is_only_measured_is_watched_too(last, expected):
    case = curves(reward=(0, 0), reward_std=(0, 0), rewards__right__mean=(0.6, last), rewards__right__std=(0.5, 0.5))
    case = dataclasses.replace(case, weights={"right": 0}, correctness_reward="right")
    assert [finding.name for _, finding in diagnosis.collect_findings(case)] == expected


def test_a_run_from_python_has_a_folder_that_can_be_reported_reused_and_resumed(tmp_path, capsys):
    def train(home, resume=None, **settings):
        settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2} | settings
        trainer = make_trainer(MIXED, output_dir=str(tmp_path / home), **settings)
        callbacks = len(trainer.callback_handler.callbacks)
        trainer.train(resume_from_checkpoint=resume)
        assert len(trainer.callback_handler.callbacks) == callbacks
        return RunFolder(tmp_path / home)

    assert list(train("a", max_steps=5).series["reward"]) == [1, 2, 3, 4, 5]
    again = train("a", overwrite_output_dir=True)
    assert again.metadata["finished"]
    assert list(again.series["reward"]) == [1, 2, 3, 4]
    resumed = train("b", resume=str(tmp_path / "a" / "checkpoint-2"), seed=7)
    assert resumed.series["generated_tokens"] == again.series["generated_tokens"]
    assert [group["step"] for group in resumed.groups] == [group["step"] for group in again.groups] != []
    assert not (tmp_path / "a" / "groups.jsonl").exists()  # push_to_hub would publish the prompts

    train("c", plugins=[{"rloo": {"normalize_advantages": True}}], learning_rate=0.5)
    assert main(["report", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert '"name":"rloo, learning_rate=0.5"' in page
    assert main(["compare", str(tmp_path / "a"), "--against", "rloo"]) == 2
    assert "was made from Python" in capsys.readouterr().err


def test_a_run_from_python_goes_on_if_its_folder_cannot_be_written(tmp_path, caplog):
    (tmp_path / "run.json").mkdir()
    assert weight_update(make_trainer(MIXED, output_dir=str(tmp_path), max_steps=2)).any()
    assert caplog.text.count("Training goes on without a run folder") == 1


def test_the_model_card_names_the_plugins_and_cites_their_papers(tmp_path):
    trainer = make_trainer(
        MIXED, plugins=["rloo", "clip-cov"], output_dir=str(tmp_path), save_strategy="steps", save_steps=1, max_steps=2
    )
    trainer.train()
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert re.findall(r"- \*\*(.+?)\*\*: .*\(https://arxiv.org/abs/(.+)\)", card) == [
        ("rloo", "2402.14740"),
        ("clip-cov", "2505.22617"),
    ]
    assert "Departure: By default the means" in card
