"""No kernel reads a value back from the device. Meta tensors have no values, so a read raises."""

import pytest
import torch

from trl_ext import Needs, Plugin, kernels
from trl_ext.kernels.divergence import HeadInputs, compute_divergence, compute_top_k_logps
from trl_ext.kernels.head import LogitTransform
from trl_ext.testing import check_plugin
from trl_ext.testing.advisories import ADVISORIES
from trl_ext.testing.conformance import CHECKS

pytestmark = pytest.mark.filterwarnings("error:.*fails the check")
OTHER_CHECKS = {*CHECKS, *ADVISORIES} - {"no_host_sync"}
CALLS = {
    "masked_row_mean": lambda x, mask: kernels.masked_row_mean(x, mask),
    "token_covariance": lambda x, mask: kernels.token_covariance(x, x.exp(), mask),
    "weighted_sum": lambda x, mask: kernels.weighted_sum(x, x[:, :1], mask),
    "clipped_surrogate": lambda x, mask: kernels.clipped_surrogate(x, x.cos(), x.abs(), mask, 0.8, 1.2),
    "one_pass_head": lambda x, mask: kernels.one_pass_head(x, x.detach().repeat(900, 1), mask.sum(dim=1), None, 0.7)[0],
    "keyed_uniform": lambda x, mask: kernels.keyed_uniform(2**63 + 1, mask.sum(dim=1), 7),
    "select_in_window": lambda x, mask: kernels.select_in_window(x, mask, x.sin().abs(), -1, 1, 0.3),
}


def test_every_kernel_is_covered():
    assert set(CALLS) == set(kernels.__all__) - {"pad_rows"}  # it takes lists


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_runs_on_meta_tensors_and_compiles_as_one_graph(name):
    x = torch.randn(3, 7, generator=torch.Generator().manual_seed(0))
    results = []
    for call, device in (
        (CALLS[name], "meta"),
        (CALLS[name], "cpu"),
        (torch.compile(CALLS[name], fullgraph=True, backend="aot_eager"), "cpu"),
    ):
        values = x.to(device, copy=True).requires_grad_()
        result = call(values, (x > -0.5).to(device))
        if result.requires_grad:
            result.square().sum().backward()
        results.append((result, values.grad))
    torch.testing.assert_close(results[2], results[1])


@pytest.mark.parametrize(
    ("compare", "settings"),
    [
        (compute_divergence, (0, 0.05)),
        (compute_divergence, (1, None)),
        (compute_divergence, (0.5, 0.05)),
        (compute_top_k_logps, (3, True)),
    ],
)
def test_a_comparison_of_two_heads_runs_on_meta_tensors(compare, settings):
    parts = [torch.empty(shape, device="meta", requires_grad=True) for shape in ((9, 4), (50, 4), (50,))]
    side = HeadInputs(*parts, LogitTransform(0.7, cap=30.0))
    result = compare(side, side, *settings)
    (result[0] if compare is compute_top_k_logps else result).sum().backward()
    assert [part.grad.shape for part in parts] == [part.shape for part in parts]


@pytest.mark.parametrize("name", ["clip-cov", "luffy"])
def test_token_hooks_at_the_sequence_level(name):
    options = {"clip-cov": {"ratio": 0.05, "lower": 0.1}}.get(name)
    check_plugin({name: options}, skip=OTHER_CHECKS, importance_sampling_level="sequence")


class WeighsTheBatch(Plugin):
    reads: bool

    def setup(self):
        return Needs(token_scope="batch")

    def token_weights(self, tokens, run):
        highest = tokens.entropy.max()
        run.log("highest", highest)
        return tokens.entropy * run.rng.random() / (highest.item() if self.reads else highest)


class ReadsInItsObjective(WeighsTheBatch):
    def setup(self):
        return Needs(token_scope="batch", all_rows=True)

    def objective(self, tokens):
        return tokens.logps / tokens.entropy.max().item()


def test_a_read_in_weights_of_batch_scope_gets_a_warning():
    check_plugin(WeighsTheBatch(reads=False), skip=OTHER_CHECKS, max_steps=2)
    with pytest.warns(UserWarning, match="fails the check 'no_host_sync'.*would wait for a GPU"):
        check_plugin(WeighsTheBatch(reads=True), skip=OTHER_CHECKS, max_steps=2)


def test_a_read_in_the_objective_of_such_a_plugin_is_still_an_error():
    with pytest.raises(AssertionError, match=r"fails the check 'no_host_sync'.*objective"):
        check_plugin(ReadsInItsObjective(reads=False), skip=OTHER_CHECKS, max_steps=2)
