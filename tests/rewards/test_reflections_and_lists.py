"""The rewards for a reflection, and for a list."""

import math

import numpy as np
import pytest

from trl_ext import UsageError
from trl_ext.cli import main
from trl_ext.jobs.job import prepare_job
from trl_ext.recipe.loader import read_recipe
from trl_ext.rewards import exact_answer, list_hits, make_reflection_reward, reflection_reward
from trl_ext.testing import Recorder, make_trainer, tiny_tokenizer

WITHOUT_LENGTH = make_reflection_reward(length_weight=0)


def attempt(answer, thought="t"):
    return f"<think>{thought}</think>\n<answer>{answer}</answer>"


def reflected(first, second, thought="t"):
    return f"{attempt(first, thought)} <reflection>r</reflection> {attempt(second)}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (reflected(3, 7), 1.5),
        (reflected(r"\boxed{7.0}", "So the answer is 7."), 1.25),
        (reflected(7, 3), 0.75),
        (reflected(3, 3), 0.5),
        (reflected(3, "3 or 7"), 0.5),
        (reflected(3, 7) + " Done.", 1),
        ("Well. " + reflected(3, 7), 1),
        (reflected(3, 7).replace(">r<", "> <"), 1),
        (attempt(3) + attempt(7), 1),
        (reflected(3, 7) + attempt(4), 0),
        (reflected(7, 7).removesuffix("</answer>"), 0.5),
        (attempt(7), 0.5),
        (attempt(3), 0),
        (attempt(3, thought="<answer>7</answer>"), 0),
        ("<think><answer>7</answer>", 0),
        ("<think>" * 50_000, 0),
        ("7", 0),
        ("", 0),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_the_format_and_what_the_reflection_changed(text, expected):
    assert WITHOUT_LENGTH([text, [{"role": "assistant", "content": text}]], ["7", 7]) == [expected] * 2


@pytest.mark.parametrize("size", [10, 60, 96, 200])
def test_the_length_term_peaks_at_twice_the_first_attempt(size):
    text, first = reflected(3, 7, "t" * size), size + 1
    bell = math.exp(-(((len(text) - 2 * first) / (0.5 * first)) ** 2))
    assert reflection_reward([text], ["7"]) == [pytest.approx(1.5 + 0.1 * bell)]


def test_the_table_the_grader_and_the_measure_of_length_can_be_changed():
    table = {"fixed": 2, "kept": 3, "broken": 5, "still_wrong": -7, "single": 11, "format_bonus": 100}
    reward = make_reflection_reward(**table, grader=exact_answer, length=lambda text: 4 if "<" in text else 1)
    texts = [reflected("7.0", 7), reflected(7, 7), reflected(7, 3), reflected(3, 3), attempt(7)]
    assert reward(texts, ["7"] * 5) == pytest.approx([102.1, 103.1, 105.1, 93.1, 11])
    with pytest.raises(UsageError, match="above its target_length"):
        make_reflection_reward(max_length=2)


def test_a_row_without_a_gold_answer_is_not_scored():
    assert reflection_reward([reflected(3, 7), ""], [None, ""]) == [None, None]


def test_a_thought_that_the_chat_template_opened_counts():
    tokenizer, recorder = tiny_tokenizer(), Recorder()
    tokenizer.chat_template = tokenizer.chat_template.replace("a:{%", "a:<think>{%")
    texts = [reflected(*answers).removeprefix("<think>") for answers in ((3, 7), (7, 7), (7, 3), (3, 3))]
    rows = [{"prompt": [{"role": "user", "content": "q"}], "answer": "7"}]
    settings = {"processing_class": tokenizer, "reward_funcs": WITHOUT_LENGTH, "max_completion_length": 128}
    make_trainer(rows, lambda prompt, sample, visit: texts[sample], plugins=[recorder], **settings).train()
    rollouts = recorder.drawn[0][0].rollouts
    assert [row.rewards["reflection_reward"] for row in rollouts] == [1.5, 1.25, 0.75, 0.5]
    assert [row.correct for row in rollouts] == [True, True, False, False]


def test_a_recipe_names_them_or_one_with_another_table(recipe, tmp_path):
    code = "from trl_ext.rewards import make_reflection_reward\nreward = make_reflection_reward(fixed=2)"
    (tmp_path / "project" / "mine.py").write_text(code)
    text = "reward_funcs: [list_hits, reflection_reward, mine.py:reward]\nplugins: [rank-grpo]"
    assert main(["check", recipe(text)]) == 0
    *_, bundled, mine = prepare_job(read_recipe(recipe(text))).reward_funcs
    corrected = {"completions": [reflected(3, 7)], "answer": ["7"]}
    assert mine(**corrected)[0] - bundled(**corrected)[0] == pytest.approx(2 - 1)


@pytest.mark.parametrize(
    ("text", "cell", "expected"),
    [
        ("1. **Alien**\n- heat \r\nUp\nalien", ["Alien", "Heat", "Jaws"], 2),
        ("Alien, Heat\nAliens", ["Alien", "Heat"], 0),
        ("1. FC Köln\n2. 1984\n3.5", np.array(["1. FC Köln", "1984", "5"]), 2),
        ("3\n14", "[3, 14]", 2),
        ("Heat\nUp", '["Heat", "Up"]', 2),
        ("[REC]", "[REC]", 1),
        ("<think>\nHeat\n</think>\nUp", {"ground_truth": ["Heat", "Up"]}, 1),
        ("", [], None),
        ("None", None, None),
    ],
)
def test_list_hits_counts_the_relevant_items_on_lines_of_their_own(text, cell, expected):
    assert list_hits([text], [cell]) == [expected]
