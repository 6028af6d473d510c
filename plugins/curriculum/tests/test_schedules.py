"""The exact prompts that each of the four curricula draws and trains on."""

import numpy as np
import pytest

from trl_ext import UsageError
from trl_ext.testing import FakeRun, Recorder, make_trainer
from trl_ext_curriculum.retrospective_sampling import RetrospectiveSampling


def batches(data, plugins, steps, successes=lambda prompt, visit: prompt.count("y"), trained=False):
    """By default a prompt has as many correct rollouts, of four, as it has letters y."""
    recorder = Recorder()

    def script(prompt, sample, visit):
        return "y" if sample < successes(prompt, visit) else "n"

    make_trainer(data, script, plugins=[*plugins, recorder], max_steps=steps).train()
    return [[group.prompt for group in batch] for batch in (recorder.trained if trained else recorder.drawn)]


def test_vcrl_refills_from_its_bank_by_priority_and_at_most_twice():
    prompts = ["y", "yy", "a", "b", "c", "yyy", "d", "e", "f", "g"]
    trained = batches(prompts, [{"vcrl": {"early_steps": 2}}], 5, trained=True)
    # At 0.3 both qualify. From step 2 only "yy" reaches 0.8, so "y" is taken from the bank in vain.
    assert trained == [["y", "yy"], ["yy", "y"], ["yy"], [], []]


def test_vcrl_lifts_a_prompt_that_has_waited():
    options = {"threshold": 0.3, "momentum": 0.5}
    prompts = ["y", "Ayy", "Byy", "Cyy", "Dyy", "Eyy", "Fyy", "none"]
    assert batches(prompts, [{"vcrl": options}], 4, trained=True)[3] == ["Fyy", "Ayy"]  # which waited as long as "y"


def test_history_resampling_drops_only_the_mastered_and_only_between_epochs():
    prompts = ["Ayyyy", "yyy", "none", "Byyyy", "y", "yy"]
    assert batches(prompts, ["history-resampling"], 7) == [
        *(prompts[i : i + 2] for i in (0, 2, 4)),
        *[["yyy", "none"], ["y", "yy"]] * 2,
    ]


def test_history_resampling_leaves_a_batch_and_works_under_another_plugins_choice():
    drawn = batches([f"{i}yyyy" for i in range(4)], ["history-resampling", "vade"], 12)
    assert all(len(batch) == 2 for batch in drawn)
    assert len({frozenset(batch) for batch in drawn[-3:]}) == 1


@pytest.mark.parametrize("options", [{}, {"length_limits": [2, 9]}, {"length_column": "size"}])
def test_retrospective_sampling_carries_only_unsolved_prompts_forward(options, with_columns):
    prompts = ["y", "long 1", "n", "long 2", "yy", "long 3", "ny", "far too long"]
    drawn = batches(with_columns(prompts, size=["1", "9"] * 4), [{"retrospective-sampling": options}], 8)
    assert drawn[:2] == [["y", "n"], ["yy", "ny"]]
    assert {prompt for batch in drawn[:4] for prompt in batch} == set(prompts[::2])
    assert {prompt for batch in drawn[4:] for prompt in batch} == {"n", *prompts[1::2]}


def test_retrospective_sampling_weighs_earlier_prompts_by_the_inverse_of_their_accuracy(with_columns):
    counts = np.array([(0, 8), (1, 16), (2, 8), (4, 8), (8, 8), (0, 0), (8, 8)] * 3000)
    plugin = RetrospectiveSampling(length_column="size", accuracy_floor=0.125)
    run = FakeRun(plugin, with_columns("a" * len(counts), size=([1] * 6 + [9]) * 3000), progress=0.5)
    plugin.load_state_dict(counts)
    shares = np.bincount(plugin.filter_prompts(np.arange(len(counts)), run) % 7) / 3000
    assert shares == pytest.approx([1, 1, 0.5, 0.25, 0.125, 0, 1], abs=0.03)


def test_retrospective_sampling_with_weights_trains_on_solved_prompts_again():
    drawn = batches(["y", "long 1", "yy", "long 2"], [{"retrospective-sampling": {"accuracy_floor": 0.5}}], 4)
    assert drawn[:2] == [["y", "yy"]] * 2
    assert {prompt for batch in drawn[2:] for prompt in batch} == {"y", "long 1", "yy", "long 2"}


def test_easy_to_hard_by_steps(with_columns):
    data = with_columns("abcdef", difficulty=["hard", "Easy", "medium"] * 2)
    drawn = batches(data, [{"easy-to-hard": {"order": ["easy", "medium", "hard"], "ramp": 2 / 3}}], 12)
    assert [set("".join(map("".join, drawn[i : i + 4]))) for i in (0, 4, 8)] == [set("be"), set("bcef"), set("abcdef")]


def test_easy_to_hard_by_success_waits_for_the_newest_stage(with_columns):
    data = with_columns("abcdef", difficulty=[0.1, 0.2, 0.5, 0.6, 0.8, 0.9])
    plugins = [{"easy-to-hard": {"pace": "success", "window": 2, "stages": 3}}]
    drawn = batches(data, plugins, 10, lambda prompt, visit: 4 * (prompt in "ab" and visit >= 2))
    assert drawn[:4] == [["a", "b"]] * 3 + [["c", "d"]]
    assert not {"e", "f"} & {prompt for batch in drawn for prompt in batch}


@pytest.mark.parametrize(
    ("plugin", "difficulty", "message"),
    [
        ("easy-to-hard", ["1", "x"], "row 2 of the dataset, 'difficulty' is 'x'"),
        ("easy-to-hard", [1, 1], "Choose another `column`"),
        ({"easy-to-hard": {"column": "level"}}, [1, 2], "needs the column 'level'"),
        ({"retrospective-sampling": {"length_column": "difficulty", "length_limits": [5, 9]}}, [1, 2], "length_limits"),
        ({"retrospective-sampling": {"carry_up_to": 0.5, "accuracy_floor": 0.1}}, [1, 2], "Remove one"),
    ],
)
def test_a_schedule_that_cannot_act_is_refused(with_columns, plugin, difficulty, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(with_columns("ab", difficulty=difficulty), plugins=[plugin])
