import pytest
import torch

from trl_ext import UsageError
from trl_ext.testing import FakeRun, PlainPolicy, check_plugin, make_trainer, relative_error, standardise, weight_update
from trl_ext_discovered_po import DiscoveredPo

TEXTS = ["yes", "no", "nah", "n"]  # an answer is right if it starts with "y"


def by_hand(alpha, beta):
    policy = PlainPolicy()
    old = [policy.logps("a", text).detach() for text in TEXTS]
    for _ in range(2):
        losses = []
        for text, a, before in zip(TEXTS, standardise([1, 0, 0, 0]), old, strict=True):
            for d in policy.logps("a", text) - before:
                x, s = ((d.exp() - 1) * a, alpha) if a >= 0 else (d * a, beta)
                losses.append(max(0, x - s * torch.tanh(x / s)) - d.exp() * a)
        policy.step(sum(losses) / len(losses))
    return policy.update


def test_the_weight_update_follows_the_formula():
    update = weight_update(make_trainer({"a": TEXTS}, plugins=[DiscoveredPo()], num_iterations=2, max_steps=2))
    assert relative_error(update, by_hand(2.0, 0.6)) < 1e-4
    assert relative_error(update, by_hand(0.6, 2.0)) > 1e-3  # the drift is large enough for the test to see


def test_an_on_policy_run_is_refused():
    with pytest.raises(UsageError, match="num_iterations"):
        FakeRun(DiscoveredPo())


def test_it_conforms():
    check_plugin("discovered-po")
