import pytest
import torch

from trl_ext.testing import FakeRun, PlainPolicy, make_group, make_trainer, relative_error, standardise, weight_update
from trl_ext_critique.rise import Rise

RATINGS = ["#### 1", "#### -0.5", "#### -1.0", "unsure"]


@pytest.mark.parametrize(
    ("solution", "rewards"),
    [("y", [1, -0.5, -0.5, -1]), ("#### n", [-0.5, 1, -0.5, -1]), ("n", [-0.5, -0.5, 1, -1])],
)
def test_a_verification_is_a_group_of_its_own_that_is_paid_for_the_true_rating(solution, rewards):
    asked = f"a|{solution}\n\n"
    script, policy = {"a": [solution] * 4, "bb": ["y", "n", "no", "nah"], asked: RATINGS}, PlainPolicy()
    terms = [torch.zeros(4 * (len(solution) + 1))]
    for prompt, scores in (("bb", [1, 0, 0, 0]), (asked, rewards)):
        terms += [a * policy.logps(prompt, text) for a, text in zip(standardise(scores), script[prompt], strict=True)]
    policy.step(-torch.cat(terms).mean())
    trainer = make_trainer(["a", "bb"], script, plugins=[{"rise": {"template": "{question}|{response}"}}])
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_a_verification_that_was_cut_off_is_not_paid_for_its_guess():
    run = FakeRun(script=lambda _, sample, __: "\\boxed{1}" + " or not" * 9 * (sample % 2), max_completion_length=20)
    *_, verifications = Rise(share=1).edit_groups([make_group([1, 1])], run)
    assert {row.finished: row.reward for row in verifications.rollouts} == {True: 1, False: -1}


def test_solutions_are_spread_over_the_prompts_and_unscorable_or_long_ones_are_skipped():
    groups = [
        make_group([1, 0, 0], prompt_id=0),
        make_group([None, None], prompt_id=1),
        make_group([0, 0], prompt_id=2),
    ]
    run = FakeRun(script=lambda *_: "hm")
    assert [group.prompt_id for group in Rise(share=1).edit_groups(groups, run)[3:]] == [0, 2, 0]
    assert Rise(max_prompt_tokens=9).edit_groups(groups, run) == groups
