from collections import Counter

import pytest

from trl_ext.rewards import exact_answer
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, weight_update

FIRST = ["y", "no", "nah", "n" * 20]  # the last is cut off at 12 tokens
EDITED = {
    "reflect": ["y", "no! #### y", "nah! n", "n" * 12 + "! n"],
    "inject": ["y", "no! #### y", "nah! #### y", "n" * 12 + "! #### y"],
    "replace": ["y", *["so #### y"] * 3],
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
    if branch == "reflect":  # every token is trained, the first attempt's too
        policy, pairs = PlainPolicy(), zip(EDITED[branch], standardise([1, 1, 0, 0]), strict=True)
        terms = [advantage * policy.logps("Q", text) for text, advantage in pairs]
        policy.step(-sum(term.sum() for term in terms) / sum(map(len, terms)))
        assert relative_error(update, policy.update) < 1e-4


def test_branches_are_drawn_by_their_chances(with_columns):
    recorder = Recorder()
    trainer_with(with_columns("Q" * 128, solution=["y"] * 128), recorder, {}, per_device_train_batch_size=512).train()
    counts = Counter(row.meta.get("branch") for group in recorder.trained[0] for row in group.rollouts)
    assert counts[None] == 128
    assert [counts[branch] / 384 for branch in EDITED] == pytest.approx([0.5, 0.25, 0.25], abs=0.07)
