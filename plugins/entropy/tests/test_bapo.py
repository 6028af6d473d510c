import pytest
import torch

from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update
from trl_ext_entropy.bapo import Bapo, balanced_bounds, clipped_loss, code_search

SCRIPT = {"a": ["yes", "no way", "nah", "never"], "bb": ["y", "yep", "nope", "no, no"]}


def plain_search(ratio, advantages, old, variant, share):
    """The two loops, as the sources give them."""
    terms, low, high = advantages * (old.exp() if variant == "paper" else 1), 0.6, 1.2

    def is_short():
        positive = (ratio.clamp(max=high) * terms)[terms > 0].sum()
        return positive / (positive - (ratio.clamp(min=low) * terms)[terms < 0].sum()) < share

    while variant == "code" and is_short() and (low < 0.79 or high < 1.99):
        low, high = (low + 0.05, high) if low < 0.79 else (low, high + 0.05)
    while variant == "paper" and is_short() and low < 0.89:
        low, high = (low, high + 0.05) if high < 2.99 else (low + 0.02, high)
    return low, high


@pytest.mark.parametrize(("variant", "share"), [("code", 0.55), ("code", 0.95), ("paper", 0.63), ("paper", 0.95)])
@pytest.mark.parametrize("rows_at_once", [8, 1])
def test_the_bounds_span_the_update_however_it_is_cut(variant, share, rows_at_once, surrogate, logged):
    policy, rows = PlainPolicy(), [(prompt, text) for prompt, texts in SCRIPT.items() for text in texts]
    by_row = standardise([1, 0, 0, 0]) + standardise([1, 1, 0, 0])
    advantages = torch.tensor([a for a, (_, text) in zip(by_row, rows, strict=True) for _ in range(len(text) + 1)])
    old, bounds = torch.cat([policy.logps(*row) for row in rows]).detach(), []
    for _ in range(3):
        log_ratio = torch.cat([policy.logps(*row) for row in rows]) - old
        bounds.append(plain_search(log_ratio.detach().exp(), advantages, old, variant, share))
        terms = surrogate(log_ratio, advantages, 1 - bounds[-1][0], bounds[-1][1] - 1)
        policy.step(
            (terms.where(advantages > 0, terms.minimum(-3 * advantages)) if variant == "code" else terms).mean()
        )
    batches = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 8 // rows_at_once}
    plugins = [{"bapo": {"variant": variant, "positive_share": share}}]
    trainer = make_trainer(list(SCRIPT), SCRIPT, plugins=plugins, num_iterations=3, max_steps=3, **batches)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert logged(trainer, "bapo/clip_high") == pytest.approx([high for _, high in bounds])
    assert share > 0.9 or len(set(bounds)) > 1


@pytest.mark.parametrize("variant", ["code", "paper"])
def test_the_search_keeps_to_the_ranges_that_it_is_given(variant, logged):
    ranges = {"lower_start": 0.3, "lower_max": 0.45, "lower_step": 0.1, "upper_start": 1.1, "upper_max": 1.35}
    for share, expected in ((0.01, [0.3, 1.1]), (0.99, [0.45, 1.35])):
        options = ranges | {"upper_step": 0.2, "variant": variant, "positive_share": share}
        trainer = make_trainer(SCRIPT, plugins=[{"bapo": options}], num_iterations=2)
        trainer.train()
        assert logged(trainer, "bapo/clip_low") + logged(trainer, "bapo/clip_high") == pytest.approx(expected)


@pytest.mark.vectors("bapo")
def test_the_authors_bounds_and_loss(case, tensors, assert_matches):
    given, options, expected = tensors(case["inputs"]), case["options"], case["outputs"]
    logps, old, mask, advantages = given["logps"], given["old_logps"], given["mask"], given["advantages"][:, None]
    ranges = {name.removeprefix("ratio_"): value for name, value in options.items() if name.startswith("ratio_")}
    assert len(ranges) == 6
    search = code_search(options["adv_ratio_target"], *Bapo(**ranges)._ladders())
    bounds = balanced_bounds(logps.detach(), old, advantages, mask, search)
    assert_matches(bounds, [expected["clip_low"], expected["clip_high"]])
    loss = clipped_loss(logps - old, advantages, bounds, options["dual_clip"])[mask].mean()
    loss.backward()
    assert_matches(loss, expected["loss"])
    assert_matches(logps.grad, expected["grad_logps"])
