import math

import pytest
import torch

from tests.helpers.kernel_checks import DEVICE, assert_agrees, random
from trl_ext import kernels
from trl_ext.kernels import sampling

MASK = torch.tensor([[True, True, False], [False, False, False], [True, False, True]])
VALUES = torch.tensor([[1.0, 3.0, math.nan], [math.inf, 0.0, 0.0], [-2.0, math.nan, 6.0]])


def test_statistics_ignore_whatever_lies_outside_the_mask():
    assert kernels.masked_row_mean(VALUES, MASK).tolist() == [2, 0, 2]
    assert kernels.token_covariance(VALUES, 2 * VALUES, MASK).tolist() == [[2, 2, 0], [0, 0, 0], [32, 0, 32]]
    values = VALUES.clone().requires_grad_()
    total = kernels.weighted_sum(values, torch.tensor([[2.0], [math.inf], [0.5]]), MASK)
    total.backward()
    assert (total.item(), values.grad.tolist()) == (10, [[2, 2, 0], [0, 0, 0], [0.5, 0, 0.5]])


def row_mean(values, mask):
    return torch.stack([row[keep].sum() / max(int(keep.sum()), 1) for row, keep in zip(values, mask, strict=True)])


def covariance(x, y, mask):
    return torch.zeros_like(x).masked_scatter(mask, (x[mask] - x[mask].mean()) * (y[mask] - y[mask].mean()))


def weighted_sum(values, weights, mask):
    return (values[mask] * weights.detach().expand_as(mask)[mask]).sum()


def surrogate(log_ratio, advantages, weights, mask, lower=0.0, upper=math.inf):
    ratio, advantages = log_ratio[mask].exp(), advantages.detach().expand_as(mask)[mask]
    losses = -torch.minimum(ratio * advantages, ratio.clamp(lower, upper) * advantages)
    return (losses * weights.detach().expand_as(mask)[mask]).sum()


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (5, 1031)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_token_kernels(shape, dtype):
    mask = random(*shape, seed=1) > -0.5
    mask[0, 0], mask[1:2] = True, False  # a row without tokens
    x, y = (random(*shape, dtype=dtype, seed=seed) + 0.3 for seed in (2, 3))
    x[~mask], y[~mask] = math.nan, math.inf
    column = random(shape[0], 1, dtype=dtype, seed=4)
    limits = {
        "gradient_tolerance": 2**-8 if dtype == torch.bfloat16 else None
    }  # a gradient is rounded to its input's type
    assert_agrees(kernels.masked_row_mean, row_mean, x, mask, **limits)
    assert_agrees(kernels.token_covariance, covariance, x, y, mask, **limits)
    for weights in (y.abs(), column.abs()):
        assert_agrees(kernels.weighted_sum, weighted_sum, x, weights, mask, **limits)
    for advantages, bounds in ((y, (0.8, 1.28)), (column, (0.8, 1.28)), (y, ())):
        assert_agrees(kernels.clipped_surrogate, surrogate, x / 2, advantages, y.abs(), mask, *bounds, **limits)


def test_a_huge_ratio_that_is_clipped_has_no_gradient():
    log_ratio = torch.tensor([[200.0, 200.0, -200.0]], device=DEVICE, requires_grad=True)
    advantages, ones = torch.tensor([[1.0, 0.0, -1.0]], device=DEVICE), torch.ones(1, 3, device=DEVICE)
    loss = kernels.clipped_surrogate(log_ratio, advantages, ones, ones.bool(), 0.5, 2.0)
    loss.backward()
    assert (loss.item(), log_ratio.grad.tolist()) == (pytest.approx(-1.5), [[0, 0, 0]])


def test_bf16_is_summed_in_float32():
    values = torch.full((1, 1001), 1.0, dtype=torch.bfloat16)
    assert kernels.weighted_sum(values, values, values.bool()).item() == 1001


def test_noise_depends_on_key_row_and_position_alone():
    whole = kernels.keyed_uniform(2**63 + 5, torch.arange(8), 9)
    assert torch.equal(kernels.keyed_uniform(2**63 + 5, torch.tensor([6, 2]), 4), whole[[6, 2], :4])
    for other_key in (5, 2**63 + 4):
        assert not (kernels.keyed_uniform(other_key, torch.arange(8), 9) == whole).any()


def test_noise_is_uniform_and_uncorrelated():
    noise = kernels.keyed_uniform(1, torch.arange(400), 500)
    assert (noise.histc(20, 0, 1) - 10_000).abs().max() < 400  # four standard deviations
    for neighbour in (noise.roll(1, 0), noise.roll(1, 1), kernels.keyed_uniform(2, torch.arange(400), 500)):
        assert torch.corrcoef(torch.stack([noise.flatten(), neighbour.flatten()]))[0, 1].abs() < 0.01


@pytest.mark.parametrize(("ratio", "count"), [(1e-9, 1), (0.29, 28), (0.3, 30), (1.0, 49)])
def test_selection_takes_the_quota_from_the_open_window(ratio, count):
    values, mask = torch.arange(120.0).view(6, 20), torch.arange(120).view(6, 20) < 100
    chosen = kernels.select_in_window(values, mask, kernels.keyed_uniform(0, torch.arange(6), 20), 50, 110, ratio)
    assert chosen.sum() == count  # 0.29 * 100 falls just short of 29, for the authors too
    assert ((values[chosen] > 50) & (values[chosen] < 100)).all()


def test_every_candidate_is_equally_likely():
    values, rows = torch.ones(2, 5), torch.arange(2)
    draws = [
        kernels.select_in_window(values, values > 0, kernels.keyed_uniform(k, rows, 5), 0, 2, 0.2) for k in range(1000)
    ]
    assert (sum(draws) - 200).abs().max() < 50


def test_a_draw_follows_the_weights_and_never_takes_a_zero():
    weights = torch.zeros(700)
    weights[[3, 255, 256, 699]] = torch.tensor([1.0, 2.0, 4.0, 1.0])
    grid = torch.cartesian_prod(torch.arange(8) / 8, torch.tensor([0.0, 1 / 3 + 1e-6, 1 - 2**-24]))
    drawn = sampling._draw(weights.expand(len(grid), -1), grid).tolist()
    assert [drawn.count(column) for column in (3, 255, 256, 699)] == [3, 6, 12, 3]


def test_keyed_numbers_can_be_taken_in_any_columns():
    key, rows, columns = 2**63 + 5, torch.tensor([7, 0]), torch.tensor([[40_000, 3], [0, 9]], dtype=torch.int32)
    whole = kernels.keyed_uniform(key, rows, 40_001)
    assert torch.equal(kernels.ops.keyed_uniform_at(key, rows, columns), whole.gather(1, columns.long()))
