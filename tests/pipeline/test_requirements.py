"""Runs without a reward function, and with one rollout a prompt."""

import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

from tests.helpers.inline_plugins import ROLLOUTS, each_rollout, plugin, trainer_with
from trl_ext import GRPOConfig, GRPOTrainer, Needs, UsageError
from trl_ext.cli import compare, main
from trl_ext.pipeline import requirements
from trl_ext.pipeline.hooks import resolve_plugins
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, weight_update, weights
from trl_ext.testing.short_runs import ROWS, EvenTotalEnvironment, make_short_run

TRAITS = ("learns without rewards", "learns from single rows")
IMITATOR = """
import trl_ext
class Imitator(trl_ext.Plugin):
    def setup(self):
        return trl_ext.Needs(all_rows=True, traits=("learns without rewards", "learns from single rows"))
    def objective(self, tokens, run):
        run.count("rows", len(tokens.rollouts))
        return -tokens.logps
"""


def imitator(**needs):
    """Learns its own completions."""
    needs = Needs(all_rows=True, traits=TRAITS, **needs)
    return plugin("imitator", setup=lambda self: needs, objective=lambda self, tokens: -tokens.logps)


def imitation_update(rollouts):
    policy = PlainPolicy()
    policy.step(-torch.cat([policy.logps(prompt, text) for prompt in rollouts for text in rollouts[prompt]]).mean())
    return policy.update


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *a, **k: pytest.fail("weights loaded"))


@pytest.mark.parametrize("size", [4, 1])
def test_an_objective_takes_every_row_of_a_run_without_rewards(size, caplog):
    recorder, said = Recorder(), {prompt: texts[:size] for prompt, texts in ROLLOUTS.items()}
    data = datasets.Dataset.from_dict({"prompt": list(said)})
    settings = {"reward_funcs": [], "num_generations": size, "log_completions": True}
    trainer = make_trainer(data, said, plugins=[imitator(), recorder], **settings)
    assert relative_error(weight_update(trainer), imitation_update(said)) < 1e-4
    rows = [row for group in recorder.trained[0] for row in group.rollouts]
    assert {(row.reward, row.correct, row.advantage, row.objective) for row in rows} == {(0.0, None, 0.0, "imitator")}
    assert not [name for name in trainer.state.log_history[0] if "reward" in name]
    assert not [message for message in caplog.messages if "reward" in message or "learnt" in message]


def test_an_added_loss_teaches_without_rewards(caplog):
    added = plugin(setup=lambda self: Needs(traits=TRAITS), extra_loss=lambda self, tokens: -tokens.logps)
    assert relative_error(weight_update(trainer_with(added, reward_funcs=[])), imitation_update(ROLLOUTS)) < 1e-4
    assert "learnt nothing" not in caplog.text


def test_a_run_without_rewards_says_so_if_its_plugin_teaches_nothing(caplog):
    idle = plugin("idle", setup=lambda self: Needs(traits=TRAITS), shape_advantages=each_rollout(lambda row: row))
    trainer_with(idle, reward_funcs=None).train()
    assert "the run has learnt nothing. Check the options of idle." in caplog.text


@pytest.mark.parametrize(
    "settings", [{"scale_rewards": "batch"}, {"multi_objective_aggregation": "normalize_then_sum"}]
)
def test_rewards_that_single_rows_leave_unused_give_0_and_a_warning(settings, caplog):
    recorder = Recorder()
    trainer = trainer_with(imitator(), recorder, num_generations=1, **settings)
    trainer.train()
    assert [(g.rollouts[0].reward, g.rollouts[0].advantage) for g in recorder.trained[0]] == [(1.0, 0.0), (0.0, 0.0)]
    assert caplog.text.count("its reward gives it no advantage") == 1
    assert trainer.state.log_history[0]["reward"] == 0.5
    assert "frac_reward_zero_std" not in trainer.state.log_history[0]


@pytest.mark.parametrize(
    ("plugins", "settings", "message"),
    [
        ([], {}, "The run has no reward"),
        (["rloo"], {"reward_funcs": []}, "The run has no reward"),
        (["rloo"], {"args": None}, "The run has no reward"),
        ([], {"environment_factory": EvenTotalEnvironment}, "The run has no reward"),
        ([imitator()], {"correctness_reward": "mine"}, "correctness_reward is set, but"),
    ],
)
def test_a_run_that_would_learn_nothing_is_refused_before_weights_load(plugins, settings, message, monkeypatch):
    config = trl.GRPOConfig(use_cpu=True, bf16=False)
    monkeypatch.setattr("trl_ext.trainer.default_config", lambda _: config)
    with pytest.raises(UsageError, match=message):
        GRPOTrainer(
            "nowhere", train_dataset=datasets.Dataset.from_list(ROWS), plugins=plugins, **{"args": config} | settings
        )


@pytest.mark.parametrize("plugins", [[], ["clip-cov"]])
def test_one_rollout_a_prompt_needs_a_plugin_that_learns_from_it(plugins):
    config = trl.GRPOConfig(use_cpu=True, bf16=False, per_device_train_batch_size=2, num_generations=2)
    config.num_generations = 1
    with pytest.raises(UsageError, match="num_generations is 1"):
        GRPOTrainer("nowhere", len, config, datasets.Dataset.from_list(ROWS), plugins=plugins)


def outcome(other, has_rewards, size, **needs):
    args = GRPOConfig(use_cpu=True, bf16=False, per_device_train_batch_size=4, num_generations=size)
    learner = plugin("learner", setup=lambda self: Needs(traits=TRAITS, **needs))
    try:
        requirements.check_learning_signal(
            Pipeline(resolve_plugins([other, learner]), args, datasets.Dataset.from_list(ROWS)).registry,
            args,
            has_rewards,
        )
    except UsageError as error:
        return str(error)
    return "runs"


@pytest.mark.parametrize("other", ["vade", "dynamic-sampling", "arpo", "max-at-k", "rloo"])
def test_plugins_that_need_rewards_are_refused_without(other):
    assert "needs a reward function" in outcome(other, has_rewards=False, size=4)
    assert outcome(other, has_rewards=True, size=4) == "runs"


def test_a_plugin_that_sets_rewards_serves_those_that_read_them():
    assert outcome("rloo", has_rewards=False, size=4, total_reward=True) == "runs"


@pytest.mark.parametrize("other", ["dynamic-sampling", "luffy", "rloo", "seed-grpo", "edge-advantage"])
def test_plugins_that_need_a_group_are_refused_without(other):
    assert "needs a group" in outcome(other, has_rewards=True, size=1)


def test_other_plugins_run_without_either():
    assert outcome("clip-cov", has_rewards=False, size=1) == "runs"


def test_dropping_flat_groups_is_warned_of(caplog):
    outcome("dynamic-sampling", has_rewards=True, size=4)
    assert "all equal too, and dynamic-sampling drops them" in caplog.text
    caplog.clear()
    outcome("dynamic-sampling", has_rewards=True, size=4, cautions={"keep_group": "{other} is in its way."})
    assert [text for text in caplog.messages if "learner" in text] == ["learner: dynamic-sampling is in its way."]


def test_the_config_differs_from_trls_only_in_allowing_one():
    settings = {"use_cpu": True, "bf16": False, "loss_type": "cispo", "per_device_train_batch_size": 3}
    ours, theirs = GRPOConfig(num_generations=1, **settings), trl.GRPOConfig(num_generations=3, **settings)
    assert type(ours.num_generations) is int
    assert ours.to_dict() == theirs.to_dict() | {"num_generations": 1}
    with pytest.raises(ValueError, match="divisible"):
        GRPOConfig(num_generations=2, **settings)


def test_one_rollout_can_be_set_afterwards():
    def single(model, args, **others):
        args.num_generations = 1
        return GRPOTrainer(model, [], args, **{key: value for key, value in others.items() if key != "reward_funcs"})

    said = {prompt: texts[:1] for prompt, texts in ROLLOUTS.items()}
    settings = {"num_generations": 2, "per_device_train_batch_size": 2, "trainer_class": single}
    assert (
        relative_error(weight_update(make_trainer(said, plugins=[imitator()], **settings)), imitation_update(said))
        < 1e-4
    )


@pytest.mark.parametrize(
    "factory", [EvenTotalEnvironment, pytest.param(lambda: EvenTotalEnvironment(), marks=pytest.mark.long)]
)
def test_episodes_need_no_reward(factory):
    settings = {"reward_funcs": [], "num_generations": 1, "max_steps": 1, "gradient_accumulation_steps": 1}
    settings |= {"per_device_train_batch_size": 2, "environment_factory": factory}
    trainer = make_short_run([imitator(), Recorder()], episodes=True, **settings)
    assert weight_update(trainer).any()
    (groups,) = trainer.plugins["recorder"].trained
    assert {(row.reward, row.correct) for group in groups for row in group.rollouts} == {(0.0, None)}


def test_an_environments_own_reward_gets_no_stand_in():
    class Paid(EvenTotalEnvironment):
        def get_reward(self):
            return 1.0

    trainer = make_short_run([imitator()], episodes=True, reward_funcs=[], environment_factory=lambda: Paid())
    assert trainer.reward_func_names == ["Paid"]


@pytest.fixture
def unrewarded(recipe, tmp_path):
    (tmp_path / "project" / "imitator.py").write_text(IMITATOR)
    (tmp_path / "project" / "data.jsonl").write_text("\n".join(json.dumps({"question": f"{i}+"}) for i in range(4)))
    own = "reward_funcs: []\nnum_generations: 1\nper_device_train_batch_size: 3\nplugins: [imitator.py:Imitator]\n"
    return lambda text="": recipe(own + text)


def test_a_recipe_needs_no_reward_no_answer_and_no_group(unrewarded, capsys):
    assert main(["check", unrewarded()]) == 0
    assert "no reward function" in capsys.readouterr().out


@pytest.mark.long
def test_such_a_recipe_is_trained_resumed_and_reported(unrewarded, capsys):
    path = unrewarded("save_strategy: steps\nsave_steps: 2")
    assert main(["train", path]) == 0
    whole = weights(transformers.AutoModelForCausalLM.from_pretrained("out")).clone()
    assert torch.load("out/training_args.bin", weights_only=False).num_generations == 1
    assert main(["train", path, "--resume_from_checkpoint", "out/checkpoint-2", "--output_dir", "again"]) == 0
    assert torch.equal(whole, weights(transformers.AutoModelForCausalLM.from_pretrained("again")))
    metrics = Path("out/metrics.jsonl").read_text()
    assert "reward" not in metrics
    assert "flat" not in metrics
    groups = map(json.loads, Path("out/groups.jsonl").read_text().splitlines())
    assert {(row["reward"], row["correct"]) for group in groups for row in group["rows"]} == {(None, None)}
    assert main(["report", "out"]) == 0
    for command in (["eval", "out"], ["collect", "out", "--output", "solved.jsonl"]):
        assert main(command) == 2
        assert "--reward_funcs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("eval_accuracy: true", "Held-out accuracy"),
        ("eval_strategy: steps\neval_dataset_name: data.jsonl", "eval_strategy measures rewards"),
        ("reward_weights: [1]", "reward_weights"),
    ],
)
def test_what_needs_a_reward_is_refused_in_a_recipe(unrewarded, text, message, capsys, no_weights):
    assert main(["train", unrewarded(text)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.long
def test_a_recipe_of_single_rows_is_compared_with_plain_grpo(recipe, capsys):
    text = "num_generations: 1\nplugins: [a-star-po: {samples: 2}]\neval_dataset_name: data.jsonl\nuse_cpu: true"
    path = recipe(f"{text}\neval_samples: 1\nmax_steps: 2")
    Path(path).with_name("data.jsonl").write_text("\n".join(json.dumps({"question": f"{i}+"}) for i in range(8)))
    assert main(["compare", path, "--seeds", "2"]) == 0
    runs = [json.loads(file.read_text()) for file in Path("out/compare").glob("*/seed-*/run.json")]
    assert sorted(run["settings"]["num_generations"] for run in runs if run["finished"]) == [1, 1, 8, 8]


def test_compare_gives_plain_grpo_a_group():
    assert compare._with_plugins({"num_generations": 1}, [])[1]["num_generations"] == 8
    assert compare._with_plugins({"num_generations": 1}, ["a-star-po"])[1]["num_generations"] == 1
