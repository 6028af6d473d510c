import torch

from trl_ext.testing import FakeRun, PlainPolicy, make_group, make_trainer, relative_error, standardise, weight_update
from trl_ext_guidance.expo import Expo

SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["n"] * 4, "a=y\n\n": ["so"], "bb=y\n\n": ["a long story, cut"]}
TEMPLATES = {"template": "{question}={answer}", "answer_template": ":{answer}"}


def test_the_explanation_and_the_answer_are_imitated_under_the_plain_prompt_unless_it_was_cut_off(logged):
    policy = PlainPolicy()
    terms = [a * policy.logps("a", text) for a, text in zip(standardise([1, 0, 0, 0]), SCRIPT["a"], strict=True)]
    terms += [torch.zeros(8), 4 * 0.04 * policy.logps("a", "so:y")]
    policy.step(-torch.cat(terms).mean())
    trainer = make_trainer(["a", "bb"], SCRIPT, plugins=[{"expo": TEMPLATES}])
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert logged(trainer, "expo/explanations_cut") == logged(trainer, "expo/rows_added") == [1]


def test_the_weight_anneals_and_a_prompt_without_an_answer_is_passed_over():
    groups = [make_group([0]), make_group([0], answer=None)]
    edited = Expo(anneal=True, **TEMPLATES).edit_groups(groups, FakeRun(script=SCRIPT, progress=0.75))
    assert [row.weight for group in edited[2:] for row in group.rollouts] == [4 * 0.01]
