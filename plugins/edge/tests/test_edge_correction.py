from collections import Counter

import pytest

from trl_ext import UsageError
from trl_ext.rewards import exact_answer
from trl_ext.testing import PlainPolicy, Recorder, call, make_trainer, relative_error, standardise, weight_update

FIRST = ["y", "no", "nah", "n" * 20]  # the last is cut off at 12 tokens
EDITED = {
    "reflect": ["y", "no! #### y", "nah! n", "n" * 12 + "! n"],
    "inject": ["y", "no", "nah! #### y", "n" * 12 + "! #### y"],
    "replace": ["y", "no", "so #### y", "so #### y"],
}


def script(prompt, sample, _):
    return FIRST[sample % 4] if prompt == "Q" else "#### y" if prompt == "Qno! " else "n"


def trainer_with(data, recorder, chances, **settings):
    options = chances | {"interjection": "! ", "answer_template": "#### {answer}", "max_tokens": 7}
    settings = {"per_device_train_batch_size": 4, "reward_funcs": exact_answer} | settings
    return make_trainer(data, script, plugins=[{"edge-correction": options}, recorder], **settings)


@pytest.mark.parametrize("branch", EDITED)
def test_each_wrong_response_is_edited_and_scored_again(with_columns, shown, branch):
    recorder = Recorder()
    trainer = trainer_with(with_columns("Q", solution=["so #### y"]), recorder, {b: float(b == branch) for b in EDITED})
    update = weight_update(trainer)
    assert shown(recorder.trained[0]) == [EDITED[branch]]
    assert all(row.finished and row.correct == row.text.endswith("y") for row in recorder.trained[0][0].rollouts)
    policy, advantages = PlainPolicy(), standardise([float(text.endswith("y")) for text in EDITED[branch]])
    # Every token is trained, the first attempt's too.
    terms = [advantage * policy.logps("Q", text) for text, advantage in zip(EDITED[branch], advantages, strict=True)]
    policy.step(-sum(term.sum() for term in terms) / sum(map(len, terms)))
    assert relative_error(update, policy.update) < 1e-4


@pytest.mark.parametrize("chances", [(0, 0, 1), (0, 1, 0), (0, 0.5, 0.5), (0, 0, 0.99), (0, 0, 0.5)])
def test_without_reflection_every_group_keeps_a_wrong_response(with_columns, chances):
    recorder, data = Recorder(), with_columns("Q" * 16, solution=["y"] * 16)
    trainer_with(data, recorder, dict(zip(EDITED, chances, strict=True)), per_device_train_batch_size=64).train()
    wrong = [group.verdicts.count(False) for group in recorder.trained[0]]
    assert min(wrong) == 1
    assert (max(wrong) > 1) == (sum(chances) == 0.5)


def test_it_trains_on_episodes():
    def add(n: int) -> int:
        """Add one.

        Args:
            n: The number.
        """
        return n + 1

    recorder, plugin = Recorder(), {"edge-correction": {"reflect": 0, "inject": 0, "replace": 1}}
    episodes = {"a": [[call("add", n=n), "no"] for n in range(4)]}
    trainer = make_trainer([{"prompt": "a", "solution": "yes"}], episodes, tools=[add], plugins=[plugin, recorder])
    assert weight_update(trainer).norm() > 0
    assert [row.advantage for row in recorder.trained[0][0].rollouts] == pytest.approx(standardise([0, 1, 1, 1]))


@pytest.mark.parametrize("chances", [(0, 0, 0), (0.5, 0.5, 0.25)])
def test_chances_that_are_no_chances_are_refused(with_columns, chances):
    with pytest.raises(UsageError, match="more than 0 and at most 1"):
        trainer_with(with_columns("Q", solution=["y"]), Recorder(), dict(zip(EDITED, chances, strict=True)))


def test_branches_are_drawn_by_their_chances(with_columns):
    recorder = Recorder()
    trainer_with(with_columns("Q" * 128, solution=["y"] * 128), recorder, {}, per_device_train_batch_size=512).train()
    counts = Counter(row.meta.get("branch") for group in recorder.trained[0] for row in group.rollouts)
    assert counts[None] == 128
    assert [counts[branch] / 384 for branch in EDITED] == pytest.approx([0.5, 0.25, 0.25], abs=0.07)


@pytest.mark.parametrize(("branch", "ending"), [("reflect", "y"), ("inject", "The right answer is \\boxed{y}")])
def test_an_interjection_that_is_longer_than_max_completion_length_is_whole(shown, branch, ending):
    recorder, plugin = Recorder(), {"edge-correction": {b: float(b == branch) for b in EDITED}}
    replies = lambda prompt, *_: "no" if prompt == "Q" else "y"  # noqa: E731
    make_trainer(["Q"], replies, plugins=[plugin, recorder], max_completion_length=8).train()
    assert shown(recorder.trained[0])[0][-1] == f"no\nWait, there is a mistake in this. {ending}"
