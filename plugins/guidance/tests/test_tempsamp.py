import math

import pytest
import torch

from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update
from trl_ext_guidance.tempsamp import softened

SCRIPT = {"a": ["9", "2!", "5", "0"], "bb": ["1", "7", "3", "8!"]}


def overlap(completions, **_):
    return [min(int(text.strip("!")) / 10, 1) for text in completions]


def form(completions, **_):
    return [float("!" in text) for text in completions]


def test_the_truth_replaces_the_last_row_and_only_the_tasks_reward_is_softened(with_columns, logged):
    policy, terms = PlainPolicy(), []
    for prompt, texts in {"a": ["9", "2!", "5", "10!"], "bb": SCRIPT["bb"]}.items():
        soft = [
            0.8 + 0.01 * math.log(0.2 + r) if r >= 0.8 else 0.8 - (math.exp(0.8 - r) - 1) / (math.e - 1)
            for r in overlap(texts)
        ]
        totals = [2 * task + 0.1 * extra for task, extra in zip(soft, form(texts), strict=True)]
        terms += [a * policy.logps(prompt, text) for a, text in zip(standardise(totals), texts, strict=True)]
    policy.step(-torch.cat(terms).mean())
    data = with_columns(SCRIPT, solution=["10!", None])
    trainer = make_trainer(data, SCRIPT, plugins=["tempsamp"], reward_funcs=[overlap, form], reward_weights=[2, 0.1])
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert logged(trainer, "rewards/overlap/mean") == pytest.approx([3.5 / 8])


@pytest.mark.vectors("tempsamp-r1")
def test_the_authors_transform(case, assert_matches):
    ours = [
        softened(r, case["options"]["threshold"], 0.01, case["options"]["alpha"]) for r in case["inputs"]["rewards"]
    ]
    assert_matches(ours, case["outputs"]["shaped_rewards"])
