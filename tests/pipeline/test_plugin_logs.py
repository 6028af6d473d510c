"""What is logged when plugins weight, mask or replace rows."""

import pandas as pd
import pytest
import torch

from tests.helpers.inline_plugins import ROLLOUTS, each_rollout, plugin, trainer_with
from trl_ext import Needs
from trl_ext.testing import PlainPolicy, make_trainer


@pytest.mark.parametrize("rows_at_once", [8, 1])
def test_logged_means_and_the_loss_take_their_weights(rows_at_once):
    def objective(self, tokens, run):
        run.log("logp", (tokens.logps * tokens.mask).sum() / tokens.mask.sum(), weight=tokens.mask.sum())
        run.log("never", 1.0, weight=0)
        return (tokens.logps * tokens.mask).sum(dim=1)

    hooks = {"setup": lambda self: Needs(all_rows=True), "edit_groups": each_rollout(lambda r: r.replace(weight=0.1))}
    batches = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 8 // rows_at_once}
    trainer = trainer_with(plugin(objective=objective, **hooks), **batches)
    trainer.train()
    logps = torch.cat([PlainPolicy().logps(prompt, text) for prompt, texts in ROLLOUTS.items() for text in texts])
    logged = trainer.state.log_history[0]
    assert logged["mine/logp"] == pytest.approx(logps.mean().item(), rel=1e-5)
    assert logged["loss"] == pytest.approx(0.1 * logps.sum().item() / 8, rel=1e-4)
    assert "mine/never" not in logged


def test_entropy_is_of_all_that_was_sampled_whatever_is_trained_on():
    first_token = each_rollout(lambda r: r.replace(mask=[i == 0 for i in range(len(r.mask))]))
    trainers = [make_trainer(["a", "b"], plugins=p, beta=0.1) for p in ([], [plugin(shape_advantages=first_token)])]
    for trainer in trainers:
        trainer.train()
    plain, narrowed = (trainer.state.log_history[0]["entropy"] for trainer in trainers)
    assert narrowed == pytest.approx(plain, rel=1e-5)


def test_logged_completions_are_the_rows_that_were_trained_on(tmp_path):
    def reward(completions, log_extra, **_):
        log_extra("shout", [completion.upper() for completion in completions])
        return [float(completion[0] == "y") for completion in completions]

    def edit_groups(self, groups, run):
        return [groups[1].with_rollouts([groups[1].rollouts[0], run.rollout_from_text("bb?", "yo")])]

    settings = {"log_completions": True, "output_dir": str(tmp_path), "scale_rewards": "none", "reward_funcs": reward}
    trainer_with(plugin(edit_groups=edit_groups), **settings).train()
    table = pd.read_parquet(tmp_path / "completions" / "completions_00001.parquet").fillna("-")
    rows = table[["prompt", "completion", "reward", "advantage", "shout"]].to_numpy().tolist()
    assert rows == [["bb?", "n", 0, -0.5, "N"], ["bb?", "yo", 1, 0.5, "-"]]
