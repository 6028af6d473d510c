import pytest
import torch

from trl_ext.kernels import masked_row_mean
from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update
from trl_ext_edge.advantage import confidence_scales

ROLLOUTS = {"first?": ["yes", "no", "not at all", "y"], "second one?": ["n", "yes, yes", "nope", "nah"]}


@pytest.mark.parametrize("rows_at_once", [8, 1])
def test_the_update_is_grpos_with_advantages_scaled_by_confidence(rows_at_once):
    policy, loss = PlainPolicy(), 0
    for prompt, completions in ROLLOUTS.items():
        entropies = [policy.entropy(prompt, completion).mean().item() for completion in completions]
        advantages = standardise([float(completion[0] == "y") for completion in completions])
        for completion, entropy, advantage in zip(completions, entropies, advantages, strict=True):
            loss -= advantage * (sum(entropies) / 4 / entropy) * policy.logps(prompt, completion).mean() / 8
    policy.step(loss)
    batches = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 8 // rows_at_once}
    trainer = make_trainer(list(ROLLOUTS), ROLLOUTS, plugins=["edge-advantage"], loss_type="grpo", **batches)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert trainer.outcomes[0].effects == {"rows_rescaled": 8}


def test_zero_entropy_is_finite_and_an_empty_row_stays_out_of_the_mean():
    mask = torch.tensor([[True, True], [True, False], [False, False]])
    scales = confidence_scales(torch.tensor([[0.0, 0.0], [2.0, 99.0], [5.0, 5.0]]), mask)
    assert scales.tolist() == pytest.approx([1e8, 0.5, 1.0])


@pytest.mark.vectors("edge-grpo")
def test_the_authors_outputs(case, tensors, surrogate, assert_matches):
    given, options, expected = tensors(case["inputs"]), case["options"], case["outputs"]["one_row_per_process"]
    logps, mask = given["logps"], given["mask"]
    advantages = torch.tensor(standardise(case["inputs"]["rewards"])) * confidence_scales(given["entropies"], mask)
    assert_matches(advantages, expected["advantages"])
    old = logps.detach() if given["old_logps"] is None else given["old_logps"]
    losses = surrogate(logps - old, advantages[:, None], options["epsilon_low"], options["epsilon_high"])
    masked_row_mean(losses, mask).mean().backward()
    assert_matches(logps.grad, expected["grad_logps"])
