import math

import pytest
import torch

from trl_ext.testing import PlainPolicy, make_trainer, relative_error, weight_update

TEXTS = ["y #### 1", "no #### 1", "n", "n"]  # the last two have no answer, so each is a cluster of its own
FORMS = {
    "linear": ({"alpha": 0.9}, lambda u: 1 - 0.9 * u),
    "inverse": ({}, lambda u: 1 / (1 + 0.0417 * u)),
    "exponential": ({"alpha": 2}, lambda u: math.exp(-2 * u)),
    "focal": ({}, lambda u: (1 - u) ** 2),
}


@pytest.mark.parametrize("form", FORMS)
def test_advantages_shrink_with_the_entropy_of_the_answers(form):
    options, factor = FORMS[form]
    policy = PlainPolicy()
    logps = [policy.logps("a", text) for text in TEXTS]
    p = torch.stack([row.mean() for row in logps]).softmax(0).tolist()
    u = -sum(mass * math.log(mass) for mass in (p[0] + p[1], p[2], p[3])) / math.log(4)
    policy.step(-factor(u) * torch.cat([((i == 0) - 0.25) * row for i, row in enumerate(logps)]).mean())
    trainer = make_trainer({"a": TEXTS}, plugins=[{"seed-grpo": {"form": form, **options}}], scale_rewards="none")
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_a_pattern_defines_the_answers(logged):
    trainer = make_trainer({"a": ["y 7", "n 3, 7", "no 7", "n 7"]}, plugins=[{"seed-grpo": {"answer_pattern": r"\d"}}])
    trainer.train()
    assert logged(trainer, "seed-grpo/uncertainty") == [0]
