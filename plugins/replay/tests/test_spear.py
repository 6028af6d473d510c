import numpy as np
import pytest
import torch

from trl_ext import Plugin, UsageError
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, weight_update
from trl_ext_replay.spear import Spear, replay_weight

SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["nope", "yes", "n", "nix"], "c": ["n"] * 4}


def test_a_replay_joins_the_step_with_its_weight_its_baseline_and_its_old_log_probs(surrogate):
    """Two rows qualify at the third batch, and one is drawn. Both have a median baseline of 0.25."""
    settings = {"scale_rewards": "none", "loss_type": "dr_grpo", "per_device_train_batch_size": 4, "max_steps": 3}
    recorder, options = Recorder(), {"replay_size": 1, "warmup_batches": 6, "coefficient": 3}
    trainer = make_trainer(list(SCRIPT), SCRIPT, plugins=[{"spear": options}, recorder], epsilon_high=9.0, **settings)
    update, policy, old = weight_update(trainer), PlainPolicy(), {}
    for prompt in ("a", "bb"):
        old[prompt] = policy.logps(prompt, "yes").detach()
        policy.step(-sum(((t == "yes") - 0.25) * policy.logps(prompt, t).sum() for t in SCRIPT[prompt]) / (4 * 12))
    prompt = recorder.trained[2][1].prompt
    policy.step(1.5 * surrogate(policy.logps(prompt, "yes") - old[prompt], 0.75, high=9).sum() / (5 * 12))
    assert relative_error(update, policy.update) < 1e-4
    assert trainer.plugins["spear"].state_dict()["buffer"] == {}


def test_a_store_that_can_never_fill_is_refused():
    with pytest.raises(UsageError, match="Lower replay_size"):
        make_trainer(list(SCRIPT), plugins=[{"spear": {"replay_size": 28}}])


@pytest.mark.vectors("spear")
def test_the_authors_buffer_and_schedule(case, assert_matches):
    given, options, expected = case["inputs"], case["options"], case["outputs"]
    rewards, used_tool = np.array(given["rewards"]), np.array(given["used_tool"])
    steps, groups, size = rewards.shape
    decay, stored, recorder = options["weight_decay_trajectory_replay"], [], Recorder()
    spear = Spear(
        replay_size=options["trajectory_buffer_size"],
        baseline_size=options["baseline_buffer_size"],
        max_age=options["trajectory_tolerate_steps"],
        decay=decay if decay > 0 else None,
    )

    class AsTheAuthors(Plugin):
        """They store only rows that called a tool."""

        def shape_advantages(self, groups):
            def shaped(row):
                return row.scaled(used_tool.flat[int(row.text)]) if row.fresh else row

            return [group.with_rollouts([*map(shaped, group.rollouts)]) for group in groups]

        def end_step(self):
            stored.append([int(row.text) for rows in spear.state_dict()["buffer"].values() for row in rows])

    make_trainer(
        [*map(str, range(groups))],
        lambda prompt, sample, visit: str((visit * groups + int(prompt)) * size + sample),
        reward_funcs=lambda completions, **_: [rewards.flat[int(text)] for text in completions],
        plugins=[spear, AsTheAuthors(), recorder],
        scale_rewards="group" if options["use_std"] else "none",
        per_device_train_batch_size=size * groups,
        max_steps=steps,
    ).train()
    assert stored == [step["buffer_after"] for step in expected["steps"]]
    for step, trained in zip(expected["steps"], recorder.trained, strict=True):
        replay = step["replay"] or {"draw_size": 0, "ids": [], "advantages": []}
        rows = [row for group in trained for row in group.rollouts if not row.fresh]
        assert len(rows) == replay["draw_size"]
        advantages = [replay["advantages"][replay["ids"].index(int(row.text))] for row in rows]
        assert_matches([row.advantage for row in rows], torch.tensor(advantages))
    schedule = options["max_replay_loss_steps"], options["replay_loss_coef"]
    assert_matches([replay_weight(step, *schedule) for step in given["schedule_steps"]], expected["replay_weight"])
