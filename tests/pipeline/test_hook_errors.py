"""A hook that fails, or returns what the core cannot use, is named."""

import math

import pytest

from tests.helpers.inline_plugins import each_rollout, plugin, trainer_with
from trl_ext import Needs, PluginError, Request, Surrogate


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"edit_groups": lambda self: 1 / 0}, "edit_groups: ZeroDivisionError"),
        ({"edit_groups": lambda self: None}, "edit_groups.*list of Groups"),
        ({"edit_groups": each_rollout(lambda r: r.replace(objective="nobody"))}, "objective 'nobody'"),
        ({"select_prompts": lambda self: [0, 0]}, "select_prompts.*distinct"),
        ({"count_prompts": lambda self: 3}, "count_prompts.*from 1 to 2"),
        ({"shape_requests": lambda self, requests: requests[1:]}, "shape_requests.*4 Requests"),
        ({"shape_requests": lambda self: [Request("a", "text")] * 4}, "shape_requests.*token ids"),
        ({"end_step": lambda self, run: run.generate([Request("a", max_tokens=0)])}, "end_step.*at least 1"),
        (
            {
                "setup": lambda self: Needs(all_rows=True),
                "objective": lambda self, tokens: Surrogate(tokens.logps, tokens.advantages[:, 0]),
            },
            "objective.*shape",
        ),
        ({"shape_rewards": lambda self, groups: groups[1:]}, "shape_rewards.*keep the groups"),
        ({"estimate_advantages": lambda self: [[0] * 4]}, "estimate_advantages.*each group"),
        ({"estimate_advantages": lambda self: [[math.nan] * 4] * 2}, "estimate_advantages.*not finite"),
        ({"keep_group": lambda self: None}, "keep_group.*True or False"),
        ({"shape_advantages": lambda self, groups: groups[1:]}, "shape_advantages.*keep the groups"),
        ({"shape_advantages": each_rollout(lambda r: r.scaled(math.nan))}, "advantage is not finite"),
        ({"token_weights": lambda self, tokens: tokens.logps[0]}, "token_weights.*shape"),
        ({"token_weights": lambda self, tokens: tokens.logps}, "token_weights.*negative"),
        ({"token_weights": lambda self, run: run.logprobs([])}, "not available on a micro-batch"),
        (
            {
                "edit_groups": each_rollout(lambda r: r.replace(objective="mine")),
                "objective": lambda self, tokens: tokens.logps / 0,
            },
            "objective.*not finite",
        ),
    ],
)
def test_a_faulty_hook_is_named_before_any_weight_moves(hooks, message):
    trainer = trainer_with(plugin(**hooks))
    with pytest.raises(PluginError, match=f"step 0, plugin 'mine' failed in .*{message}"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_new_total_that_would_be_ignored_is_an_error():
    doubled = plugin(shape_rewards=each_rollout(lambda r: r.replace(reward=2 * r.reward)))
    with pytest.raises(PluginError, match="normalize_then_sum ignores"):
        trainer_with(doubled, multi_objective_aggregation="normalize_then_sum").train()
