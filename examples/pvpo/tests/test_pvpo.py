import pytest

from trl_ext.testing import PlainPolicy, Recorder, check_plugin, make_trainer, relative_error, weight_update
from trl_ext_pvpo import Pvpo

# An answer is right if it starts with "y". The first call for a prompt is the pre-sampling.
BEFORE = {"easy": ["y"] * 4, "mixed": ["y", "n", "n", "n"], "hard": ["n"] * 4}
AFTER = {"easy": ["y"] * 4, "mixed": ["y", "yes", "ya", "yep"], "hard": ["n", "no", "yo", "nah"]}
ROWS = [{"prompt": prompt, "solution": "yes!"} for prompt in BEFORE]


def script(prompt, sample, call):
    return (AFTER if call else BEFORE)[prompt][sample % 4]


@pytest.mark.parametrize(("column", "last"), [(None, "nah"), ("solution", "yes!")])
def test_the_weight_update_follows_the_formula(column, last):
    policy, loss = PlainPolicy(), 0
    for prompt, value, texts in [("mixed", 0.25, AFTER["mixed"]), ("hard", 0, ["n", "no", "yo", last])]:
        for text in texts:
            loss -= (text.startswith("y") - value) * policy.logps(prompt, text).mean() / 8
    policy.step(loss)
    trainer = make_trainer(ROWS, script, plugins=[Pvpo(samples=4, teacher_column=column)], loss_type="grpo")
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_two_updates_with_the_clip_and_the_kl_penalty():
    policy, texts = PlainPolicy(), AFTER["mixed"]
    start = [policy.logps("mixed", text).detach() for text in texts]
    for _ in range(2):
        shifts = [policy.logps("mixed", text) - old for text, old in zip(texts, start, strict=True)]
        policy.step(sum((-0.75 * d.exp().clamp(max=1.2) + 0.5 * ((-d).exp() + d - 1)).mean() for d in shifts) / 4)
    settings = {"loss_type": "grpo", "beta": 0.5, "use_bias_correction_kl": False, "num_iterations": 2, "max_steps": 2}
    trainer = make_trainer(["mixed"], script, plugins=[Pvpo(samples=4)], **settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_a_refresh_renews_the_values_and_the_filter():
    recorder = Recorder()
    make_trainer(ROWS, script, plugins=[Pvpo(samples=4, refresh=1), recorder], max_steps=2).train()
    (group,) = recorder.trained[1]
    assert group.prompt == "hard"
    assert [row.advantage for row in group.rollouts] == [-0.25, -0.25, 0.75, -0.25]


def test_it_conforms():
    check_plugin({"pvpo": {"samples": 3, "refresh": 4, "teacher_column": "solution"}})
