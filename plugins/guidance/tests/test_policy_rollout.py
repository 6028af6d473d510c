import pytest
import torch

from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update

SCRIPT = {"a": ["n", "no", "nah", "y"], "say {y}\n\na\n\n": ["yes", "yo", "nix", "yep"]}


@pytest.mark.parametrize("options", [{}, {"document": "say {y}", "column": "absent"}])
def test_guided_rows_share_the_baseline_and_are_trained_without_the_document(options, with_columns, surrogate):
    policy, texts = PlainPolicy(), [text for part in SCRIPT.values() for text in part]
    advantages = standardise([float(text[0] == "y") for text in texts])
    old = [policy.logps("a", text).detach() for text in texts]
    for _ in range(2):
        rows = zip(texts, old, advantages, strict=True)
        policy.step(torch.cat([surrogate(policy.logps("a", text) - was, a) for text, was, a in rows]).mean())
    data = with_columns("a", solution=["say {y}"])
    trainer = make_trainer(data, SCRIPT, plugins=[{"policy-rollout": options}], num_iterations=2, max_steps=2)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
