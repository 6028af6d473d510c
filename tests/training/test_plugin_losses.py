"""What plugins put on rows and tokens reaches the gradient as the formula says."""

import pytest
import torch
import trl
from peft import LoraConfig

from tests.helpers.inline_plugins import ROLLOUTS, each_rollout, plugin, trainer_with
from trl_ext import Needs
from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("rows_at_once", [1, 8])
def test_per_token_advantages_and_a_narrowed_mask(level, rows_at_once):
    def change(rollout):
        positions = range(len(rollout.completion_ids))
        return rollout.replace(advantage=[rollout.advantage + t for t in positions], mask=[t != 1 for t in positions])

    policy, terms = PlainPolicy(), []
    for prompt, texts in ROLLOUTS.items():
        for text, advantage in zip(texts, standardise([float(t[0] == "y") for t in texts]), strict=True):
            terms += [-(advantage + t) * logp for t, logp in enumerate(policy.logps(prompt, text)) if t != 1]
    policy.step(sum(terms) / len(terms))
    batches = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 8 // rows_at_once}
    trainer = trainer_with(plugin(shape_advantages=each_rollout(change)), importance_sampling_level=level, **batches)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_an_odd_number_of_rows_is_trained_whole_and_within_the_batch_size():
    def edit_groups(self, groups, run):
        extra = [run.rollout_from_text("a?", text) for text in ("yup", "nix", "nein")]
        return [groups[0].with_rollouts([*groups[0].rollouts, *extra]), groups[1], groups[1].with_rollouts(extra[:1])]

    policy, loss = PlainPolicy(), 0
    for prompt, texts in (ROLLOUTS | {"a?": [*ROLLOUTS["a?"], "yup", "nix", "nein"]}).items():
        for text, advantage in zip(texts, standardise([float(t[0] == "y") for t in texts]), strict=True):
            loss -= advantage * policy.logps(prompt, text).mean() / 12  # the group of one has no advantage, but counts
    policy.step(loss)
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    trainer, sizes = (
        trainer_with(plugin(edit_groups=edit_groups), loss_type="grpo", fast={"shared_prompt": False}, **batches),
        [],
    )
    trainer.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: sizes.append(len(ids[0])))
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert max(sizes) <= 4


def test_an_old_log_prob_outside_the_mask_cannot_reach_the_gradient():
    def update(old):
        def change(r):
            rest = len(r.completion_ids) - 1
            return r.replace(behaviour_logps=[old] + [-4.0] * rest, mask=[False] + [True] * rest)

        return weight_update(trainer_with(plugin(edit_groups=each_rollout(change))))

    assert relative_error(update(-200.0), update(0.0)) == 0


def test_a_loss_for_each_sequence_takes_token_weights_on_its_gradient():
    hooks = {
        "setup": lambda self: Needs(all_rows=True, token_scope="row"),
        "objective": lambda self, tokens: (tokens.logps * tokens.mask).sum(dim=1) ** 2 / 100,
        "token_weights": lambda self, tokens: torch.arange(tokens.mask.shape[1]).expand_as(tokens.mask),
    }
    policy = PlainPolicy()
    rows = [policy.logps(prompt, text) for prompt, texts in ROLLOUTS.items() for text in texts]
    policy.step(sum(2 * row.sum().item() / 100 * (torch.arange(len(row)) * row).sum() for row in rows) / 8)
    trainer = trainer_with(plugin(**hooks), per_device_train_batch_size=2, gradient_accumulation_steps=4)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_start_update_has_the_reference_of_rows_that_are_skipped():
    seen = []
    hooks = {"setup": lambda self: Needs(reference=True), "start_update": lambda self, tokens: seen.append(tokens)}
    make_trainer(ROLLOUTS | {"bb?": ["n"] * 4}, plugins=[plugin(**hooks)], max_steps=2).train()
    assert seen[1].ref_logps[-1, :2].tolist() == pytest.approx(PlainPolicy().logps("bb?", "n").tolist(), abs=1e-5)
    assert seen[1].groups.tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize("all_rows", [False, True])
def test_a_replaced_loss_neither_logs_nor_silently_drops_what_is_trls(all_rows, caplog):
    hooks = {"setup": lambda self: Needs(all_rows=all_rows), "objective": lambda self, tokens: -tokens.logps}
    hooks["edit_groups"] = lambda self, groups: groups  # where it could give rows its objective
    settings = {"delta": 2.0, "off_policy_mask_threshold": 0.5, "top_entropy_quantile": 0.5}
    trainer = trainer_with(plugin(**hooks), **settings)
    trainer.train()
    assert ("clip_ratio/region_mean" in trainer.state.log_history[0]) != all_rows
    assert [f"{name} has no effect" in caplog.text for name in settings] == [all_rows] * 3


def test_a_token_weight_of_zero_leaves_the_kl_penalty():
    def update(**settings):
        lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return weight_update(make_trainer(list(ROLLOUTS), ROLLOUTS, beta=0.5, peft_config=lora, **settings))

    silenced = update(plugins=[plugin(token_weights=lambda self, tokens: torch.zeros_like(tokens.logps))])
    flat = update(trainer_class=trl.GRPOTrainer, reward_funcs=lambda completions, **_: [1.0] * len(completions))
    assert relative_error(silenced, flat) < 1e-4
