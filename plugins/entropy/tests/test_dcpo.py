import numpy as np
import pytest
import torch
from peft import LoraConfig

from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update
from trl_ext_entropy.dcpo import mixed_advantages, strength

SCRIPT = {"a": ["yes", "no", "nah", "never"], "bb": ["y", "yep", "ya", "yup"]}


@pytest.mark.parametrize("settings", [{}, {"fast": False}, {"peft_config": LoraConfig(init_lora_weights=False)}])
def test_correct_rows_are_imitated_hot_and_then_cold(settings, logged):
    plugins = [{"dcpo": {"target_entropy": 0.05}}]
    trainer = make_trainer(list(SCRIPT), SCRIPT, plugins=plugins, max_steps=2, **settings)
    policy, rows = PlainPolicy(trainer.model), [(prompt, text) for prompt, texts in SCRIPT.items() for text in texts]
    entropies = []
    for temperature, distance in [(1.2, 0.05), (0.8, 0.1)]:  # entropy counts as 0 at first, and is then far above
        alpha, terms = distance / (distance + 5 / 8), []
        for row, advantage in zip(rows, standardise([1, 0, 0, 0]) + [0] * 4, strict=True):
            logps = policy.logps(*row)
            tempered = (policy.logps(*row, temperature=temperature) - logps).detach().exp()
            terms.append(((1 - alpha) * advantage + alpha * (row[1][0] == "y") * tempered) * logps)
        entropies.append(-torch.cat([policy.logps(*row) for row in rows]).mean().item())
        policy.step(-torch.cat(terms).mean())
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert logged(trainer, "dcpo/entropy") == pytest.approx(entropies, rel=1e-4)


@pytest.mark.vectors("dcpo")
def test_the_authors_advantages(case, assert_matches):
    given, expected = {name: np.array(value) for name, value in case["inputs"].items()}, case["outputs"]
    rewards = given["rewards"]
    alpha = strength(given["previous_entropy"], case["options"]["target_entropy"], 0.1, (rewards > 0.05).mean())
    assert_matches(alpha, expected["alpha"])
    for i, mask in enumerate(given["mask"]):
        group = rewards[given["group_ids"] == given["group_ids"][i]]
        advantage = (rewards[i] - group.mean()) / (group.std(ddof=1) + 1e-6)
        mixed = mixed_advantages(advantage, alpha, given["old_logps"][i], given["old_logps_tempered"][i])
        assert_matches(
            (mixed if rewards[i] > 0.05 else (1 - alpha) * advantage) * mask, expected["token_advantages"][i]
        )
