import pytest
import torch

from trl_ext import UsageError
from trl_ext.kernels import keyed_uniform, masked_row_mean, token_covariance
from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update
from trl_ext_entropy.clip_cov import already_clipped, tokens_to_drop

ROLLOUTS = {"first?": ["yes", "no", "not at all", "y"], "second one?": ["n", "nay, nay", "nope", "nah"]}
WINDOW = {"lower": 0.2, "upper": 1.5}


def formula():
    """The policy, and the log-prob, advantage and covariance of each of the batch's tokens."""
    policy, logps, advantages = PlainPolicy(), [], []
    for prompt, completions in ROLLOUTS.items():
        for completion, advantage in zip(
            completions, standardise([float(c[0] == "y") for c in completions]), strict=True
        ):
            logps.append(policy.logps(prompt, completion))
            advantages.append(torch.full_like(logps[-1], advantage))
    logps, advantages = torch.cat(logps), torch.cat(advantages)
    return policy, logps, advantages, ((advantages - advantages.mean()) * (logps - logps.mean())).detach()


def trainer_with(options, rows_at_once=8, **settings):
    batches = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 8 // rows_at_once}
    return make_trainer(list(ROLLOUTS), ROLLOUTS, plugins=[{"clip-cov": WINDOW | options}], **batches, **settings)


@pytest.mark.parametrize(
    ("scope", "rows_at_once", "level"),
    [("batch", 8, "token"), ("batch", 1, "token"), ("micro_batch", 8, "token"), ("batch", 2, "sequence")],
)
def test_tokens_in_the_window_lose_their_gradient_and_stay_in_the_denominator(scope, rows_at_once, level, logged):
    policy, logps, advantages, covariance = formula()
    dropped = (covariance > 0.2) & (covariance < 1.5)
    assert dropped.any()
    assert (covariance >= 1.5).any()
    policy.step(-(advantages * logps * ~dropped).mean())
    trainer = trainer_with({"ratio": 1, "scope": scope}, rows_at_once, importance_sampling_level=level)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert logged(trainer, "clip-cov/tokens_dropped") == [dropped.sum()]


def test_the_default_ratio_drops_one_candidate_however_the_batch_is_cut():
    whole, quarters = (weight_update(trainer_with({}, rows)) for rows in (8, 2))
    assert relative_error(quarters, whole) < 1e-4
    errors = []
    covariance = formula()[3]
    for token in ((covariance > 0.2) & (covariance < 1.5)).nonzero():
        policy, logps, advantages, _ = formula()
        policy.step(-(advantages * logps * (torch.arange(len(logps)) != token)).mean())
        errors.append(relative_error(whole, policy.update))
    assert sum(error < 1e-4 for error in errors) == 1


def test_the_authors_rule_on_single_rows_is_refused():
    with pytest.raises(UsageError, match="per_device_train_batch_size"):
        trainer_with({"scope": "micro_batch"}, rows_at_once=1)


@pytest.mark.vectors("clip-cov")
def test_the_authors_outputs(case, tensors, surrogate, assert_matches):
    given, options, expected = tensors(case["inputs"]), case["options"], case["outputs"]
    logps, mask = given["logps"], given["mask"]
    advantages, epsilons = (
        given["advantages"][:, None].expand_as(mask),
        (options["epsilon_low"], options["epsilon_high"]),
    )
    clipped = already_clipped(logps - given["old_logps"], advantages, *epsilons) & mask
    assert clipped.int().tolist() == expected["ppo_clipped"]
    covariance = [value for row in expected["covariance"] for value in row if value is not None]
    assert_matches(token_covariance(advantages, logps, mask)[mask & ~clipped], covariance)

    def draw(ratio):
        noise = keyed_uniform(7, torch.arange(len(mask)), mask.shape[1])
        window = options["clip_cov_lb"], options["clip_cov_ub"]
        return tokens_to_drop(logps.detach(), advantages, mask, clipped, noise, ratio, *window)

    candidates, dropped = draw(1.0), draw(options["clip_cov_ratio"])
    assert candidates.int().tolist() == expected["candidate_mask"]
    assert dropped.sum() == min(expected["quota"], candidates.sum())
    assert not (dropped & ~candidates).any()
    if expected["deterministic"]:
        losses = surrogate(logps - given["old_logps"], advantages, *epsilons) * ~dropped
        (
            losses[mask].mean() if options["aggregation"] == "token-mean" else masked_row_mean(losses, mask).mean()
        ).backward()
        assert_matches(logps.grad, expected["grad_logps"])
