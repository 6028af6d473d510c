from concurrent.futures import ThreadPoolExecutor

import pytest

from trl_ext.rewards import answer_format, exact_answer, math_answer


@pytest.mark.parametrize(
    ("gold", "completion", "score"),
    [
        ("Half of 144 is 72.\n#### 72", r"So 70 + 2 = \boxed{72}.", 1),
        (r"It is $\boxed{\frac{1}{2}}$.", "#### 0.5", 1),
        ("3 + 4 = 7\nA: 7", "2 + 5 = 7\nA: 7", 1),
        (72, r"\boxed{71}, or rather \boxed{72}", 1),
        (72, r"\boxed{72}, or rather \boxed{71}", 0),
        (72, r"\boxed{72}, or rather \boxed{7", 1),
        (72.0, "She sold 48 and 24, so 72 clips.", 1),
        ("72", "She sold 72, less 2 is 70.", 0),
        ("-3", "It falls by 5-3", 0),
        ("-3", "The total is -3.", 1),
        ("1000", "#### $1,000.00", 1),
        ("58", "Final answer: **58**", 1),
        ("58", "The answer is 58 apples. Check: 50 + 9 = 59", 1),
        ("58", "#### 58 " + "and then 3 more " * 32, 0),
        ("58", "#### 58\n" + "and then 3 more " * 32, 1),
        ("58", "#### 58 or maybe it is 59", 0),
        ("72", "#### Step 3: Add\n70+2=72\nThe answer is 72", 1),
        ("3", "#### Step 3: Add\n70+2=72\nThe answer is 72", 0),
        ("1", "#### 1. Add them\n70+2=72", 0),
        ("72", "#### Final Answer:\n72", 1),
        ("5", r"\boxed{3, 4, 5}", 0),
        (r"1-\sqrt{2}", "1", 0),
        (r"1-\sqrt{2}", r"\boxed{-\sqrt{2}+1}", 1),
        ("2x+y=0", r"\boxed{x+5y=0}", 0),
        ("1/2^{99}", r"\boxed{1/2^{98}}", 0),
        ("1/2^{99}", r"\boxed{2^{-99}}", 1),
        ("3", "", 0),
        ("3", r"\boxed{}", 0),
        ("", "3", None),
        (None, "3", None),
    ],
)
def test_math_answer(gold, completion, score):
    assert math_answer([completion], [gold]) == [score]


def test_an_endless_power_costs_no_other_answer_its_reward_even_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        scores = pool.submit(math_answer, [r"\boxed{9^{9^{9^9}}}", r"\boxed{\frac{116}{2}}"], ["58", "58"])
        assert scores.result(timeout=60) == [0, 1]


@pytest.mark.parametrize(
    ("gold", "completion", "score"),
    [
        ("21", " 21,", 1),
        (21, "<answer> 21 </answer>", 1),
        ("21", "211", 0),
        ("21", "21, 24", 0),
        ("007", "7", 0),
        ("5", ".5", 0),
    ],
)
def test_exact_answer(gold, completion, score):
    assert exact_answer([completion], [gold]) == [score]
    assert exact_answer([[{"role": "assistant", "content": completion}]], [gold]) == [score]


def test_answer_format():
    assert answer_format([r"\boxed{1}", "#### 1", "<answer>1</answer>", "1", r"\boxed{1", r"\boxed{}"]) == [
        1,
        1,
        1,
        0,
        0,
        0,
    ]
