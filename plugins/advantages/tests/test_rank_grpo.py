import dataclasses
import math

import numpy as np
import pytest
import torch

from trl_ext import Needs, Plugin, Rollout, UsageError
from trl_ext.rewards import exact_answer, list_hits
from trl_ext.testing import (
    FakeRun,
    PlainPolicy,
    Recorder,
    make_group,
    make_tokens,
    make_trainer,
    relative_error,
    standardise,
    weight_update,
)
from trl_ext_advantages.rank_grpo import RankGrpo

ROWS = [{"prompt": "a", "answer": ["x", "yy", "z"]}]
LISTS = ["x\nno\nyy", "n\nyy", "x\nx\nz\nyy", "no\nn\nx\n"]  # exact; short; a repeat and overflow; a last newline
HITS = [[1, 0, 1], [0, 1, 0], [1, 0, 1], [0, 0, 1]]
ENDS = [0.1, -0.1, -0.1, -0.1]


def trainer_of(*others, options=None, **settings):
    plugins = [{"rank-grpo": {"list_length": 3} | (options or {})}, *others]
    return make_trainer(ROWS, {"a": LISTS}, plugins=plugins, **{"reward_funcs": list_hits} | settings)


def items_of(rewards, compare=standardise):
    """For each list, its lines as (first token, last token + 1, each token's advantage). The overflow is one line."""
    by_rank = [compare([row[rank] for row in rewards]) for rank in range(3)]
    for i, text in enumerate(LISTS):
        items, start = [], 0
        for rank, line in enumerate(text.split("\n", 3)):
            advantages = [by_rank[rank][i] if rank < 3 else -0.1] * (len(line) + 1)
            items.append((start, start + len(advantages), advantages))
            start += len(advantages)
        advantages[-1] = ENDS[i]
        yield text, items


def dcg_from_each_rank(hits):
    return [sum(hits[j] / math.log2(j + 2) for j in range(rank, 3)) for rank in range(3)]


@pytest.mark.parametrize(
    ("returns", "rewards", "scale"),
    [("exp_inf", HITS, "group"), ("log_decay", [dcg_from_each_rank(hits) for hits in HITS], "none")],
)
def test_each_line_has_its_own_advantage_and_one_ratio(returns, rewards, scale, surrogate):
    compare = standardise if scale == "group" else lambda values: [value - sum(values) / 4 for value in values]
    policy = PlainPolicy()
    old = {text: policy.logps("a", text).detach() for text in LISTS}
    for _ in range(2):
        losses = []
        for text, items in items_of(rewards, compare):
            log_ratio = policy.logps("a", text) - old[text]
            losses += [surrogate(log_ratio[i:j].mean(), torch.tensor(a), 0.06, 0.08) for i, j, a in items]
        policy.step(torch.cat(losses).mean())
    settings = {"num_iterations": 2, "max_steps": 2, "epsilon": 0.06, "epsilon_high": 0.08, "scale_rewards": scale}
    trainer = trainer_of(options={"returns": returns}, **settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_a_token_of_weight_zero_gets_no_gradient_from_the_rest_of_its_line():
    class SparesTheFirst(Plugin):
        def setup(self):
            return Needs(token_scope="row")

        def token_weights(self, tokens):
            return (tokens.mask.cumsum(dim=1) > 1).float()

    policy, terms = PlainPolicy(), []
    for text, items in items_of(HITS):
        shared = torch.tensor([sum(a) / len(a) for _, _, a in items for _ in a])
        shared[0] = 0
        terms.append(shared * policy.logps("a", text))
    policy.step(-torch.cat(terms).mean())
    assert relative_error(weight_update(trainer_of(SparesTheFirst())), policy.update) < 1e-4


def test_a_group_that_another_plugin_scored_is_not_read_as_lists():
    class Rates(Plugin):
        def edit_groups(self, groups):
            rated = zip(groups[0].rollouts, [1, 0, 0, 5], strict=True)
            rows = [row.replace(rewards={"own": rating}, reward=rating) for row, rating in rated]
            return [*groups, groups[0].sibling(rows)]

    recorder = Recorder()
    trainer_of(Rates(), recorder).train()
    assert [row.advantage for row in recorder.trained[0][1].rollouts] == pytest.approx(standardise([1, 0, 0, 5]))


def test_a_credit_for_a_whole_list_reaches_each_of_its_ranks():
    class Credits(Plugin):
        def edit_groups(self, groups):
            return [
                g.with_rollouts([r.replace(reward=r.reward + (r.text == LISTS[2])) for r in g.rollouts]) for g in groups
            ]

    recorder = Recorder()
    trainer_of(Credits(), recorder).train()
    expected = items_of([[hit + (i == 2) for hit in hits] for i, hits in enumerate(HITS)])
    for row, (_, items) in zip(recorder.trained[0][0].rollouts, expected, strict=True):
        assert row.advantage == pytest.approx([a for _, _, advantages in items for a in advantages])


def test_a_reward_that_cannot_score_part_of_a_list_is_pointed_out(caplog):
    trainer_of().train()
    assert "reward_funcs" not in caplog.text
    trainer_of(reward_funcs=exact_answer).train()
    assert "reward_funcs must score a partial list" in caplog.text


def test_scaling_over_the_batch_is_refused():
    with pytest.raises(UsageError, match="Set scale_rewards"):
        trainer_of(scale_rewards="batch")


@pytest.mark.vectors("rank-grpo")
def test_the_authors_outputs(case, assert_matches):
    options, inputs, expected = case["options"], case["inputs"], case["outputs"]
    plugin = RankGrpo(list_length=options["list_length"])
    run = FakeRun(plugin, epsilon=options["epsilon_low"], epsilon_high=options["epsilon_high"])
    ids = dict(zip((1, 3, 2), make_group([0], ["\nx"]).rollouts[0].completion_ids, strict=True))
    rows = [Rollout((0,), [ids[k] for k in kinds if k], finished=2 in kinds) for kinds in inputs["token_kinds"]]
    rewards, groups = np.array(inputs["rank_rewards"]), np.array(inputs["group_ids"])
    by_rank = np.concatenate([plugin._rank_advantages(rewards[groups == group], run) for group in np.unique(groups)])
    advantages = [plugin._per_token(row, of_row, run) for row, of_row in zip(rows, by_rank, strict=True)]

    def cut(padded):
        return [values[: len(row.completion_ids)] for values, row in zip(padded, rows, strict=True)]

    for actual, wanted in zip(advantages, cut(expected["token_advantages"]), strict=True):
        assert_matches(actual, wanted)
    (group,) = plugin.shape_advantages([dataclasses.replace(make_group([0]), rollouts=rows)], run)
    tokens = make_tokens(cut(inputs["logps"]), advantages, old_logps=cut(inputs["old_logps"]))
    losses = plugin.objective(dataclasses.replace(tokens, rollouts=group.rollouts), run)
    width = losses.shape[1]
    if options["beta"]:
        gap = torch.tensor(inputs["ref_logps"])[:, :width] - tokens.logps
        losses = losses + options["beta"] * (gap.exp() - gap - 1)
    loss = losses[tokens.mask].mean()
    loss.backward()
    assert_matches(loss, expected["loss"])
    assert_matches(tokens.logps.grad, torch.tensor(expected["grad_logps"])[:, :width])
