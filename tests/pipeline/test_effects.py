"""A plugin that can have no effect is refused, and the closing summary goes by what its hooks returned."""

import pytest
import torch

from tests.helpers.inline_plugins import ROLLOUTS, plugin
from trl_ext import Needs, PluginError, UsageError
from trl_ext.testing import make_trainer, weight_update


def each_row(change):
    return lambda self, groups: [group.with_rollouts([change(row) for row in group.rollouts]) for group in groups]


def drops_in_place(self, groups):
    del groups[0]
    return groups


def thrice(self, tokens):
    return -3 * tokens.advantages * tokens.logps


def outcome_of(**hooks):
    trainer = make_trainer(ROLLOUTS, plugins=[plugin(**hooks)])
    trainer.train()
    return trainer.outcomes[0]


@pytest.mark.parametrize("others", [[], ["replay"]])
def test_an_objective_that_no_row_can_reach_is_refused(others):
    with pytest.raises(UsageError, match=r"no rollout would be trained with it.*all_rows=True"):
        make_trainer(ROLLOUTS, plugins=[*others, plugin(objective=thrice)])


@pytest.mark.parametrize("mask", [(), [], (True,) * 99])
def test_a_mask_of_the_wrong_length_is_refused(mask):
    with pytest.raises(PluginError, match=f"mask has {len(mask)} entries"):
        outcome_of(shape_advantages=each_row(lambda row: row.replace(mask=mask)))


@pytest.mark.parametrize(
    ("hook", "acting", "idle"),
    [
        ("count_prompts", lambda self: 1, lambda self, count: count),
        ("filter_prompts", lambda self, candidates: candidates[:1], lambda self, candidates: candidates),
        ("edit_groups", drops_in_place, each_row(lambda row: row.replace(meta={"note": torch.zeros(2)}))),
        ("shape_advantages", each_row(lambda row: row.scaled(2)), each_row(lambda row: row.scaled(1))),
        ("token_weights", lambda self, tokens: 2.0 * tokens.mask, lambda self, tokens: 1.0 * tokens.mask),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_plugin_that_counts_nothing_is_judged_by_its_results(hook, acting, idle):
    outcome = outcome_of(**{hook: acting})
    assert (outcome.effects, outcome.idle_reason) == ({f"changes_by_{hook}": 1}, "")
    assert outcome_of(**{hook: idle}).idle_reason == "its hooks changed nothing"


def test_an_objective_has_an_effect_only_if_a_row_names_it(caplog):
    assert not outcome_of(setup=lambda self: Needs(all_rows=True), objective=thrice).idle_reason
    assert "objective" not in caplog.text
    outcome_of(shape_advantages=each_row(lambda row: row.scaled(2)), objective=thrice)
    assert "no rollout was given its objective" in caplog.text
    assert outcome_of(edit_groups=lambda self, groups: groups, objective=thrice).idle_reason


@pytest.mark.parametrize("empty_steps", [(0,), (1,), (1, 2)])
@pytest.mark.parametrize("max_grad_norm", [0.0, 1.0])
def test_under_a_gradient_scaler_an_empty_batch_leaves_the_weights_alone(empty_steps, max_grad_norm):
    def update(scaled):
        drops = plugin(edit_groups=lambda self, groups, run: [] if run.step in empty_steps else groups)
        settings = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": max_grad_norm, "weight_decay": 0.1}
        trainer = make_trainer(ROLLOUTS, plugins=[drops], max_steps=4, **settings)
        if scaled:  # as with fp16, which needs a GPU
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
        return weight_update(trainer)

    torch.testing.assert_close(update(scaled=True), update(scaled=False), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("per_batch", "iterations", "accumulation", "expected"),
    [
        (2, 3, 6, [(0, 8), (1, 8)]),
        (4, 1, 3, [(0, 12), (1, 4), (1, 8)]),
        (3, 1, 2, [(0, 8), (1, 4), (1, 4)]),
        (2, 2, 3, [(0, 8), (1, 4), (1, 8)]),
    ],
)
def test_start_update_fires_once_for_each_step_and_batch(per_batch, iterations, accumulation, expected):
    calls, shown = [], set()

    def start_update(self, tokens, run):
        calls.append((run.current_step, len(tokens.rows)))
        shown.clear()
        shown.update(tokens.rows.tolist())

    def token_weights(self, tokens):
        assert shown >= set(tokens.rows.tolist())
        return tokens.mask.float()

    shape = {"steps_per_generation": per_batch, "num_iterations": iterations, "per_device_train_batch_size": 4}
    make_trainer(
        list("abcdefghijkl"),
        lambda prompt, sample, _: "yn"[sample % 2],
        plugins=[plugin(start_update=start_update, token_weights=token_weights)],
        gradient_accumulation_steps=accumulation,
        max_steps=2,
        **shape,
    ).train()
    assert calls == expected


def test_start_update_sees_the_rows_of_a_further_step():
    sizes = []
    hooks = {
        "setup": lambda self: Needs(further_steps=True),
        "end_step": lambda self, trained, run: run.further_step(trained[:1]),
        "start_update": lambda self, tokens: sizes.append(len(tokens.rows)),
    }
    outcome_of(**hooks)
    assert sizes == [8, 4]
