import pytest
import torch

from trl_ext import Needs, Plugin, UsageError
from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update
from trl_ext_entropy.kl_cov import held_loss, tokens_to_hold

SCRIPT = {"a": ["yes", "no", "nah", "never"], "bb": ["n", "nope", "nix", "non"]}  # the flat group counts too


@pytest.mark.parametrize(("scope", "rows_at_once"), [("batch", 8), ("batch", 1), ("micro_batch", 8)])
def test_the_tokens_of_highest_covariance_are_held_and_none_is_clipped(scope, rows_at_once):
    policy, rows = PlainPolicy(), [(prompt, text) for prompt, texts in SCRIPT.items() for text in texts]
    by_row = standardise([1, 0, 0, 0]) + [0] * 4
    advantages = torch.tensor([a for a, (_, text) in zip(by_row, rows, strict=True) for _ in range(len(text) + 1)])
    old = torch.cat([policy.logps(*row) for row in rows]).detach()
    for _ in range(2):
        logps = torch.cat([policy.logps(*row) for row in rows])
        ranked = old if scope == "batch" else logps.detach()
        top = ((advantages - advantages.mean()) * (ranked - ranked.mean())).argsort(descending=True)[: len(old) // 4]
        policy.step((2 * (logps - old)[top].abs().sum() - (advantages * (logps - old).exp()).sum()) / len(old))
    batches = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 8 // rows_at_once}
    plugins = [{"kl-cov": {"ratio": 0.25, "coefficient": 2, "scope": scope}}]
    trainer = make_trainer(list(SCRIPT), SCRIPT, plugins=plugins, num_iterations=2, max_steps=2, **batches)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.parametrize("name", ["kl-cov", "bapo"])
def test_one_update_for_each_generation_is_refused(name):
    with pytest.raises(UsageError, match="num_iterations"):
        make_trainer(list(SCRIPT), plugins=[name])


@pytest.mark.vectors("kl-cov")
def test_the_authors_selection_and_loss(case, tensors, assert_matches):
    given, options, expected = tensors(case["inputs"]), case["options"], case["outputs"]
    logps, mask = given["logps"], given["mask"]
    advantages = given["advantages"][:, None].expand_as(mask)
    held = tokens_to_hold(logps, advantages, mask, options["kl_cov_ratio"])
    assert held.int().tolist() == expected["selected_mask"]
    terms = held_loss(logps - given["old_logps"], advantages, held, options["ppo_kl_coef"]) * mask
    loss = terms.sum() / mask.sum() if options["aggregation"] == "token-mean" else (terms.sum(1) / mask.sum(1)).mean()
    loss.backward()
    assert_matches(loss, expected["loss"])
    assert_matches(logps.grad, expected["grad_logps"])


@pytest.mark.parametrize(("scope", "rows", "held"), [("batch", 40, 1), ("batch", 10, 1), ("micro_batch", 10, 4)])
def test_kl_cov_holds_one_of_400_tokens_in_each_scope(scope, rows, held, logged):
    settings = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 40 // rows, "num_iterations": 2}
    plugins = [{"kl-cov": {"ratio": 2e-4, "scope": scope}}]
    trainer = make_trainer(
        list("abcdefghij"),
        lambda p, i, _: "yn"[i % 2] * (6 + 2 * i),
        plugins=plugins,
        max_completion_length=13,
        **settings,
    )
    trainer.train()
    assert logged(trainer, "kl-cov/tokens_held") == [held]


def test_a_further_step_holds_its_own_tokens_of_highest_covariance():
    further = {"yesyes": 1.0, "no": -1.0, "nahnahnahna": -0.5}

    class TakesAFurtherStep(Plugin):
        def setup(self):
            return Needs(further_steps=True)

        def end_step(self, trained, run):
            rows = [run.rollout_from_text("a", text).replace(advantage=a) for text, a in further.items()]
            run.further_step([trained[0].sibling(rows)])

    policy, rows = PlainPolicy(), [(prompt, text) for prompt, texts in SCRIPT.items() for text in texts]
    ordinary = rows, standardise([1, 0, 0, 0]) + [0] * 4
    batches = [ordinary, ordinary, ([("a", text) for text in further], list(further.values()))]
    olds = [torch.cat([policy.logps(*row) for row in rows]).detach() for rows, _ in batches]
    for (rows, by_row), old in zip(batches, olds, strict=True):
        advantages = torch.tensor([a for a, (_, text) in zip(by_row, rows, strict=True) for _ in range(len(text) + 1)])
        top = ((advantages - advantages.mean()) * (old - old.mean())).argsort(descending=True)[: len(old) // 4]
        log_ratio = torch.cat([policy.logps(*row) for row in rows]) - old
        policy.step((log_ratio[top].abs().sum() - (advantages * log_ratio.exp()).sum()) / len(old))
    plugins = [TakesAFurtherStep(), {"kl-cov": {"ratio": 0.25}}]
    trainer = make_trainer(list(SCRIPT), SCRIPT, plugins=plugins, num_iterations=2, max_steps=2)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_no_token_is_held_in_a_batch_without_advantages(logged):
    trainer = make_trainer(["bb"], SCRIPT, plugins=["kl-cov"], num_iterations=2, max_steps=2, optim="adamw_torch")
    assert weight_update(trainer).norm() == 0
    assert logged(trainer, "kl-cov/tokens_held") == [0]
