import itertools
import statistics
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig

from trl_ext import Buffer, Rollout
from trl_ext.kernels import masked_row_mean
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, weight_update
from trl_ext_replay.selection import select

VISITS = [["yes", "no", "not so", "nah"], ["n", "nope", "y", "yeah!"], ["nix", "nein", "non", "nay"]]
SOON = {"min_cache_to_replay": 4, "num_replays": 3}


def script(prompt, sample, visit):
    return VISITS[visit % 3][sample] + prompt[0]


@pytest.mark.parametrize("mode", ["split", "mixed"])
@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo"])
def test_replayed_rows_are_weighed_against_the_policy_that_wrote_them(mode, loss_type, surrogate):
    policy, queues = PlainPolicy(), {"a?": [], "bbb?": []}
    for visit in range(3):
        terms = []
        for prompt, queue in queues.items():
            texts = [script(prompt, sample, visit) for sample in range(4)]
            fresh = [(text, float(text[0] == "y"), policy.logps(prompt, text).detach()) for text in texts]
            replayed = sorted(queue, key=lambda row: -row[1])[:3] if queue else []
            for rows in [fresh + replayed] if mode == "mixed" else filter(None, [fresh, replayed]):
                for row, advantage in zip(rows, standardise([row[1] for row in rows]), strict=True):
                    weight = 1 if row[0] in texts else 0.5
                    terms.append(weight * surrogate(policy.logps(prompt, row[0]) - row[2], advantage))
            queue += fresh
        by_type = {
            "grpo": sum(term.mean() for term in terms) / len(terms),
            "dapo": torch.cat(terms).mean(),
            "dr_grpo": torch.cat(terms).sum() / (len(terms) * 12),
        }
        policy.step(by_type[loss_type])
    plugins = [{"replay": SOON | {"adv_norm_mode": mode, "off_policy_loss_coef": 0.5}}]
    trainer = make_trainer(list(queues), script, plugins=plugins, max_steps=3, loss_type=loss_type)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert trainer.outcomes[0].effects == {"rows_added": 12}


def test_the_kl_penalty_leaves_replayed_rows_alone():
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    plugins = [{"replay": SOON}]
    flat = {"a": ["n", "no", "nah", "nix"], "b": ["n", "no", "nah", "nix"]}
    settings = {"beta": 0.5, "peft_config": lora, "loss_type": "grpo", "max_steps": 2, "use_bias_correction_kl": False}
    trainer = make_trainer(list(flat), flat, plugins=plugins, **settings)
    policy = PlainPolicy(trainer.model)
    for rows in (8, 14):  # all advantages are 0, so replayed rows only add to the denominator
        loss = 0
        for prompt, text in itertools.product(flat, flat["a"]):
            with policy.model.disable_adapter():
                reference = policy.logps(prompt, text).detach()
            gap = reference - policy.logps(prompt, text)
            loss += 0.5 * (gap.exp() - gap - 1).mean() / rows
        policy.step(loss)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_prompts_may_have_different_numbers_of_stored_rows():
    rollouts, recorder = {"a": ["y", "n", "?", "?"], "b": ["y", "n", "no", "?"], "c": ["y", "?", "?", "?"]}, Recorder()
    plugins = [{"replay": {"min_cache_to_replay": 2}}, recorder]
    make_trainer(list(rollouts), rollouts, plugins=plugins, per_device_train_batch_size=12, max_steps=2).train()
    shapes = [(group.prompt_id, group.rollouts[0].origin, len(group.rollouts)) for group in recorder.trained[1]]
    assert shapes == [(0, "policy", 4), (0, "replay", 2), (1, "policy", 4), (1, "replay", 3), (2, "policy", 4)]


def test_a_single_epoch_is_warned_of_and_explained(caplog, capsys):
    make_trainer(["a", "b"], script, plugins=["replay"]).train()
    assert "visit number 5" in caplog.text
    assert "none: no prompt came up often enough" in capsys.readouterr().out


def test_the_token_limit_evicts_the_prompt_that_was_stored_longest_ago():
    buffer, row = Buffer(per_key=2, max_tokens=20), Rollout((1, 2), (3, 4, 5))
    for prompt_id, rows in [(0, 1), (1, 2), (0, 3), (2, 1)]:
        buffer.add(prompt_id, [row] * rows)
    assert (list(buffer.items()), buffer.tokens) == ([(0, [row] * 2), (2, [row])], 15)


def test_more_than_the_buffer_holds_leaves_the_newest_rows():
    buffer, rows = Buffer(max_tokens=12), [Rollout((1, 2), (3, 4, last)) for last in range(4)]
    buffer.add(0, rows)
    assert (dict(buffer), buffer.tokens) == ({0: rows[2:]}, 10)
    buffer.add(1, [Rollout((1,), range(12))])
    assert (dict(buffer), buffer.tokens) == ({0: rows[2:]}, 10)


@settings(derandomize=True, max_examples=200, database=None)
@given(st.lists(st.sampled_from([0.0, 0.25, 0.5, 1.0, 1.1]), min_size=1, max_size=7), st.integers(1, 7))
def test_max_variance_is_the_best_of_all_subsets(scores, k):
    def rank(subset):
        values = [Fraction(scores[i]) for i in subset]
        return -statistics.pvariance(values), -sum(values), subset

    best = min(itertools.combinations(range(len(scores)), min(k, len(scores))), key=rank)
    assert select("max_variance_k", scores, k, None) == list(best)


def test_random_k_draws_every_subset_about_equally():
    rng = np.random.default_rng(0)
    draws = [frozenset(select("random_k", [0.0, 1.0, 0.0, 1.0], 2, rng)) for _ in range(1200)]
    assert [draws.count(frozenset(pair)) for pair in itertools.combinations(range(4), 2)] == pytest.approx(
        [200] * 6, abs=45
    )


def replayed_batches(rewards, **options):
    """Each visit's groups, for one prompt whose rollout number n has reward n of the flattened `rewards`."""
    size, recorder, plugin = len(rewards[0]), Recorder(), options.pop("plugin")
    trainer = make_trainer(
        ["p"],
        lambda _, sample, visit: str(visit * size + sample),
        reward_funcs=lambda completions, **_: [rewards[int(c) // size][int(c) % size] for c in completions],
        plugins=[{"replay": plugin}, recorder],
        num_generations=size,
        per_device_train_batch_size=size,
        max_steps=len(rewards),
        **options,
    )
    trainer.train()
    return trainer, [[rollout for group in batch for rollout in group.rollouts] for batch in recorder.trained]


@pytest.mark.vectors("repo-selection")
def test_the_authors_selection(case):
    options = {key: value for key, value in case["options"].items() if key != "num_generations"}
    for strategy, expected in case["outputs"]["selected"].items():
        plugin = options | {"replay_strategy": strategy, "adv_norm_mode": "mixed"}
        trainer, batches = replayed_batches(case["inputs"]["visit_rewards"], plugin=plugin)
        assert [[int(row.text) for row in batch if not row.fresh] for batch in batches] == expected
        assert [int(row.text) for row in trainer.plugins["replay"].state_dict()[0]] == case["outputs"]["final_buffer"]


@pytest.mark.vectors("repo-loss")
def test_the_authors_advantages_and_gradient(case, tensors, surrogate, assert_matches):
    given, options, expected = tensors(case["inputs"]), case["options"], case["outputs"]
    size, k, advantages = options["num_generations"], options["num_replays"], []
    for block in given["rewards"].view(-1, size + k).tolist():
        earlier = [0.0] * (-k % size) + block[size:]  # visits that leave exactly the replayed rows as the newest
        visits = [earlier[i : i + size] for i in range(0, len(earlier), size)] + [block[:size]]
        plugin = {"replay_strategy": "recent_k", "num_replays": k, "min_cache_to_replay": k, "max_cache_size": k}
        plugin["adv_norm_mode"] = options["adv_norm_mode"]
        _, batches = replayed_batches(visits, plugin=plugin, scale_rewards=options["scale_rewards"])
        advantages += [row.advantage for row in batches[-1]]
    assert_matches(advantages, expected["advantages"])

    # The authors' reductions, which the plugin leaves to loss_type.
    logps, mask, fresh = given["logps"], given["mask"], given["is_online"].bool()[:, None]
    epsilons = options["epsilon_low"], options["epsilon_high"]
    losses = surrogate(logps - given["old_logps"], torch.tensor(advantages)[:, None], *epsilons)
    reduce = {
        "grpo": lambda part: masked_row_mean(losses, part).mean(),
        "bnpo": lambda part: losses[part].mean(),
        "dr_grpo": lambda part: losses[part].sum() / (len(mask) * options["max_completion_length"]),
    }[options["loss_type"]]
    loss = reduce(mask & fresh) + options["off_policy_loss_coef"] * reduce(mask & ~fresh)
    if options["beta"]:
        gap = (given["ref_logps"] - logps)[mask & fresh]
        loss = loss + options["beta"] * (gap.exp() - gap - 1).mean()
    loss.backward()
    assert_matches(logps.grad, expected["grad_logps"])
