import pytest
import torch

from trl_ext import UsageError
from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update

SCRIPT = {"Qa": ["#### 0.5", "#### 2", "#### 2", "#### 1/2"], "Qb": ["y", "no", "not", "on"]}


def expected_update(advantages):
    policy = PlainPolicy()
    terms = [a * policy.logps(q, text) for q in SCRIPT for a, text in zip(advantages[q], SCRIPT[q], strict=True)]
    policy.step(-torch.cat(terms).mean())
    return policy.update


def test_with_no_reward_the_synthesis_of_the_responses_alone_decides(logged):
    asked = []

    def script(prompt, sample, _):
        if prompt in SCRIPT:
            return SCRIPT[prompt][sample]
        asked.append(prompt)
        return r"\boxed{\frac{1}{2}}" if "0.5" in prompt else "y"  # the second marks no answer

    plugins = [{"compute-as-teacher": {"anchor": "policy"}}]
    trainer = make_trainer(list(SCRIPT), script, plugins=plugins, reward_funcs=[])
    expected = expected_update({"Qa": standardise([1, 0, 0, 1]), "Qb": [0] * 4})
    assert relative_error(weight_update(trainer), expected) < 1e-4
    assert logged(trainer, "compute-as-teacher/critic_failures") == [1]
    assert [all(text in prompt for text in SCRIPT["Qa"]) and "Qa" not in prompt for prompt in asked] == [True, False]


def test_a_rollout_that_has_drifted_earns_least_though_the_synthesis_agrees_with_it():
    texts = ["7777", "7777", "2", "35"]
    policy, initial, scores = PlainPolicy(), PlainPolicy(), []
    for _ in range(3):
        drifts = [(policy.logps("Q", text) - initial.logps("Q", text)).mean() for text in texts]
        scores.append([-1 if drift > 0.5 else int(text == "7777") for text, drift in zip(texts, drifts, strict=True)])
        terms = [a * policy.logps("Q", text) for a, text in zip(standardise(scores[-1]), texts, strict=True)]
        policy.step(-torch.cat(terms).mean())
    assert [-1, -1, 0, 0] in scores, scores
    plugins = [{"compute-as-teacher": {"anchor": lambda **_: r"\boxed{7777}"}}]
    trainer = make_trainer({"Q": texts}, plugins=plugins, reward_funcs=[], per_device_train_batch_size=4, max_steps=3)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def anchor(response, count=None, **_):
    if count is None:
        return "letters" if "not" in response else "digits"
    return "".join(f"<criterion>{letter}</criterion>" for letter in ("not" if response == "letters" else "2"))


def judge(response, criterion, **_):
    return "Perhaps" if (response, criterion) == ("on", "t") else criterion in response


def test_a_rubrics_share_is_added_to_the_rewards_unless_a_ruling_or_the_rubric_is_missing():
    options = {"mode": "rubric", "anchor": anchor, "judge": judge, "min_criteria": 3}
    expected = expected_update({"Qa": [0] * 4, "Qb": [*standardise([1 + 0, 2 / 3, 1]), 0]})
    assert (
        relative_error(weight_update(make_trainer(SCRIPT, plugins=[{"compute-as-teacher": options}])), expected) < 1e-4
    )


def test_rubrics_that_keep_failing_stop_the_run_though_the_syntheses_do_not():
    options = {"mode": "rubric", "anchor": {"type": "function", "function": anchor, "patience": 2}}
    with pytest.raises(UsageError, match=r"keeps failing: 2 of 2 reviews at step 1.*min_criteria is 5"):
        make_trainer(SCRIPT, plugins=[{"compute-as-teacher": options}], max_steps=3).train()
