"""Where models put their final answers, and how datasets write the gold ones."""

import numpy as np
import pytest

from trl_ext.rewards import answer_format, exact_answer, gold_answer, marked_answer, math_answer

# A gold answer, the completions that give it, and those that do not.
PLACES = [
    (
        "14",
        [
            r"<think>Perhaps \boxed{12}. No.</think> The answer is 14.",
            r"Perhaps \boxed{12}. No.</think> So 14.",
            r"[THINK]\boxed{12}[/THINK]14",
            "<answer>7 + 7 = 14, so the answer is 14.</answer>",
            r"<answer>It is $\boxed{14}$ after 3 days.</answer>",
            "<answer>\nShe has 7 red and 7 blue, so 14 in all.\n</answer>",
            "<answer>7 + 7 = 14</answer>",
            "<answer>" + "We add them up. " * 100 + "The answer is 14.</answer>",
            "Final Answer:\n\\[\n14\n\\]",
            "**Final Answer:**\n\n$$\n14.\n$$\nThat took 3 steps.",
            "### Final Answer\r\n\r\n**14**\r\n\r\nThat took 3 steps.",
            "Final answer: the total is:\n\\[\nx = 14\n\\]",
            "The answer is:\n\\begin{equation*}\n14\n\\end{equation*}",
            "Final Answer: The final answer is $14$. I hope it is correct.",
            "The answer is **14** apples (7 + 7).",
            "The answer is 14, since 7 + 7 = 14.",
            "The answer is 14, not 12.",
            "The answer is $14$ because there are $2$ weeks.",
            "**Answer**: __14__",
            "答案是14。",
            r"\fbox{14} after 3 days",
            r"So $\boxed 14$ after 3 days",
            r"\boxed{\textbf{14}}",
            r"\boxed{14 \text{ cm}^2}",
            r"\boxed{14\,\mathrm{m/s}}",
            r"\boxed{\$14.00}",
            r"\boxed{14^\circ}",
            r"\boxed{14\%}",
            r"\boxed{x = 14}",
            r"\boxed{\text{14 apples}}",
            "\\[\\boxed{14}\\]\n\\[\\boxed{14}\\]",
            r"\boxed{28/2} or \boxed{14}",
            "The area is 14 cm².",
            "The area is 14 m^2.",
            "The speed is 14 km/h.",
            "It is 14°C.",
            "She earns $14 a day.",
            "She pays 2 x $7 = $<<2*7=14>>14 in all!",
            "She has 14!",
            "So 14 = x.",
            "That leaves $14 million.",
            "If she eats 5, 14 are left.",
            "Sums:\n- 12 pears\n- 14 apples",
            "He is a 14-year-old (in all, 14).",
            "It's 14",
            "We get\n\\[\n7 + 7 = 14\n\\]",
            "We get\n\\begin{align*}\nx &= 7 + 7 \\\\\n&= 14\n\\end{align*}",
            "So it is １４.",
        ],
        [
            r"<think>Perhaps \boxed{14}. No, since",
            r"<think>Perhaps \boxed{14}.</think>",
            "<think>It is 14.</think> I cannot tell.",
            r"<think>No.</think> Hm. <think>\boxed{14}",
            r"<think><reasoning>Hm.</reasoning> \boxed{14}",
            r"◁think▷The answer is 14",
            "12 or 14",
            "It is 12 or 14.",
            "It is 14 or 12.",
            "It could be 12, 13, 14.",
            "It is 12 apples, or maybe 14 apples.",
            "It is between 12 and 14.",
            "The answer is 14 or 12.",
            "The answer is 14 apples or 12 apples.",
            "The answer is 14 apples in all, but it could also be 12.",
            "The answer is 14 (or 12).",
            "The answer is 14. Or maybe 12.",
            "The answer is 12, or the answer is 14.",
            "The answer is not 14.",
            "Final Answer:\n\\[\n14\n\\]\nor\n\\[\n12\n\\]",
            "<answer>12 or 14</answer>",
            "<answer>14\n12</answer>",
            "<answer>12</answer> <answer>14</answer>",
            r"\boxed{12} or \boxed{14}",
            r"$\boxed{12}$, $\boxed{13}$, $\boxed{14}$",
            r"\boxed{14 \text{ or } 12}",
            r"\boxed{12, 14}",
            r"\boxed{\pm 14}",
            "So x = 12 or x = 14.",
            r"It is $\frac{3}{14}$.",
            r"It is $\frac{14}{3}$.",
            "It is 3 out of 14.",
            r"It is $\sqrt{14}$.",
            "It is √14.",
            "It is 2^{14}.",
            "It is 14².",
            r"It is $14\pi$.",
            "It is 14x.",
            "It is 3 + 14.",
            "It is 3:14.",
            "It is 2e14.",
            "It is −14",
            "It is negative 14.",
            "So x > 14.",
        ],
    ),
    ("-4", ["It is −4", r"\boxed{−4}", "The answer is –4.", "It is -$4.", "#### −4"], ["It is 4", "Top-4"]),
    (r"\frac{3}{7}", [r"The chance is $\frac{3}{7}$.", "It is 3/7.", r"Answer: $\dfrac37$ of them"], ["It is 7."]),
    ("2.5", ["It is 2½ cups.", "Answer: 2 1/2", r"\boxed{2\frac{1}{2}}", r"\boxed{250\%}"], ["It is 1/2."]),
    ("1000", [r"\boxed{1{,}000}", r"\boxed{1\,000}", r"\boxed{10^3}", "It is 1,000."], [r"\boxed{1000.001}"]),
    (r"2\sqrt{3}", ["It is 2√3.", r"The side is $2\sqrt{3}$ cm.", "Answer: 2*sqrt(3)"], ["It is 3."]),
]
GOLDS = [
    (
        "2.5e6",
        [r"\boxed{2.5 \times 10^{6}}", "It is 2.5 × 10⁶ m.", "#### 2,500,000", "2.5E+06", "Answer: 2.5 million"],
        [r"\boxed{2.5}", r"\boxed{2.5 \times 10^{5}}"],
    ),
    ("1e-30", [r"\boxed{10^{-30}}", r"\boxed{1 \cdot 10^{-30} \text{ kg}}"], [r"\boxed{0}", r"\boxed{2e-30}"]),
    (0.00002, [r"\boxed{0.00002}", r"\boxed{2e-5}", r"\boxed{\frac{1}{50000}}"], [r"\boxed{0.00003}"]),
    (4.5e33, [r"\boxed{4.5 \times 10^{33}}"], []),
    (np.float32(0.1), ["0.1"], []),
    (np.int64(14), ["14"], []),
    (0, ["0"], ["1"]),
    ("025", [r"\boxed{25}"], []),
    (["14"], [r"\boxed{14}"], [r"\boxed{12}"]),
    ('["14"]', [r"\boxed{14}"], []),
    ("['14']", [r"\boxed{14}"], []),
    (np.array(["14"]), [r"\boxed{14}"], []),
    ({"ground_truth": "14", "style": "rule"}, ["Answer: 14"], []),
    ([r"$\frac{1}{2}$."], [r"\boxed{0.5}"], []),
    (["1/2", "0.5"], [r"\boxed{\frac12}"], []),
    (["2", "3"], [r"\boxed{3, 2}", r"\boxed{2} and \boxed{3}", "So x = 2 or x = 3."], [r"\boxed{2}", r"\boxed{3}"]),
    (["$(1,2)$,$(3,4)$"], [r"\boxed{(3,4), (1,2)}"], [r"\boxed{(1,2)}"]),
    (["2 cm", "3 cm"], [], [r"\boxed{2}"]),
    ([1, 2], [r"\boxed{[1, 2]}"], [r"\boxed{1}"]),
    ("[1, 2]", [r"\boxed{[1,2]}"], [r"\boxed{(1,2)}", r"\boxed{1}"]),
    (["$k=1$"], [r"\boxed{1}"], []),
    (r"$60^{\circ}$", [r"\boxed{60}", "It is 60 degrees."], []),
    (r"10,\!080", [r"\boxed{10080}"], []),
    (r"\$18.90", [r"\boxed{18.9}"], []),
    (r"50\%", [r"\boxed{50}", r"\boxed{0.5}", "It is 50 percent."], [r"\boxed{0.5\%}"]),
    (r"5.4 \text{ cents}", [r"\boxed{5.4}", "It is 5.4 cents."], []),
    (r"\text{Evelyn}", [r"\boxed{Evelyn}", "The answer is Evelyn.", "evelyn"], [r"\boxed{Carla}"]),
    ("2ab", [r"\boxed{2ba}"], [r"\boxed{2}"]),
    ("x+2h", [r"\boxed{2h+x}"], [r"\boxed{x+2}"]),
    ("14 m", ["14", "14m", r"\boxed{14 \mathrm{~m}}"], []),
    (r"2\sqrt{3} \mathrm{~cm}^{2}", [r"\boxed{\sqrt{12}}"], []),
    (r"1,\! 111,\! 100", ["1111100"], []),
    ("np.arcsin(10/13)", [r"\boxed{\arcsin \frac{10}{13}}"], []),
    ("5", [r"\boxed{5 \, \Omega}", r"It is $5 \mu m$.", r"\boxed{\approx 5}"], [r"\boxed{5\mathrm{i}}"]),
    ("2 a b", [r"\boxed{2ab}"], [r"\boxed{2}"]),
    ("2", [], [r"\boxed{2ab}", r"\boxed{2i}", r"\boxed{2\sin x}"]),
    ("x^2+1", [r"The answer is $1 + x^2$.", r"So $f(x) = x^2 + 1$ for all x."], [r"\boxed{x^2}"]),
    (r"(-\infty, 2] \cup (3, \infty)", ["Answer: (−∞, 2] ∪ (3, ∞)"], [r"\boxed{(3, \infty)}"]),
    (r"\left( 3, \frac{\pi}{2} \right)", [r"The point is $(3, \pi/2)$."], [r"\boxed{(\pi/2, 3)}"]),
    (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", [r"\boxed{\begin{pmatrix} \frac12 \\ 2 \end{pmatrix}}"], ["2"]),
    (r"4:30 \text{ p.m.}", [r"\boxed{4:30\text{ p.m.}}"], []),
    (r"<think>Is it \boxed{12}? No.</think> The answer is 14.", ["14"], ["12"]),
    *[
        (
            gold,
            [r"\boxed{B}", r"\boxed{\textbf{(B)}\ 12}", "The answer is (B).", "Answer: **B) 12**", "B", "B. 12 apples"],
            [r"\boxed{C}", "The answer is B or C.", "Answer: (B), (C)", r"\boxed{A, B}", "The answer is Both."],
        )
        for gold in ("B", r"\text{(B)}")
    ],
]
NEAR_MISSES = [
    (
        "A",
        ["Answer: A because it is even", "Answer: A) Vitamin C", r"\boxed{(A) f(b)}", "The answer is A, not C."],
        [
            r"\boxed{A. B. C. D.}",
            r"\boxed{A. B.}",
            r"\boxed{(a) (b) (c) (d)}",
            r"\boxed{a) 1 b) 2}",
            "Answer: (A) or (b)",
            "Answer: A triangle has three sides, so C.",
            "Answer: A triangle has three sides.",
            r"\boxed{A}. Wait, the answer is (C).",
        ],
    ),
    (
        "B",
        ["The correct option is B.", "The correct choice is **B**.", "So I choose (B).", '{"answer": "B", "p": 1}'],
        ["The correct option is B or C.", "The incorrect option is B.", "I choose B as the origin."],
    ),
    ("AC", [r"\boxed{A, C}", "The answer is A and C."], [r"\boxed{A}", r"\boxed{A, B, C}", "Answer: A or C"]),
    ("BCD", [r"\boxed{B, C, D}"], [r"\boxed{DCB}", r"\boxed{D, C, B}"]),
    (
        "14",
        [
            "The answer is 14.\n\nI hope the answer is helpful!",
            "The answer is 14. Let me check that the answer is correct.",
            r"Step 1 gives \boxed{7}. Doubling, the final answer is 14.",
            "\\boxed{14}\nFinal Answer: The final answer is $14$. I hope it is correct.",
            r"\boxed{14}. The final answer is in the box, after 3 steps.",
            r"\boxed{14}. With replacement the answer would be 12.",
            r"\boxed{14}. The final answer is \boxed{1",
            '{"answer": 14, "confidence": 0.9}',
            "I choose A as the origin, and get 14.",
        ],
        [
            "Answer: 14 apples, 12 apples, 13 apples",
            "Answer: 14; 12; 13",
            r"\boxed{14}. Wait, that is wrong. The final answer is 12.",
            r"\boxed{14}. Actually, the answer is 12 apples.",
            '{"answer": 12, "steps": 14}',
            '{"answer": [12, 14]}',
            '{"answer": 14}\nNo, the answer is 12.',
            "The answer is 14. No, I am sure the answer is really 12.",
            r"\boxed{14}. The final answer is actually 12.",
        ],
    ),
    (
        "5",
        ["So she needs at least 5 buses.", "Answer: she needs at least 5 buses."],
        [r"\boxed{\text{at most } 5}", r"\boxed{5 \text{ or more}}", r"\boxed{5 \text{ at least}}", "Answer: over 5"],
    ),
    (r"5 \text{ or more}", ["Answer: 5 or more"], [r"\boxed{5}"]),
    *[(gold, [rf"\boxed{{{gold}}}"], [r"\boxed{2}"]) for gold in ("2mg", "2 mv^2", "2 xy", "2 mgh")],
    *[(gold, [r"\boxed{2}"], []) for gold in ("2cm", "2 mg", "2 m/s^2", "2 apples", "2 square feet")],
    (["2", "no solution"], [r"\boxed{2, \text{no solution}}"], [r"\boxed{2}", r"\boxed{\text{no solution}}"]),
    ([1, 2], [r"\boxed{2, 1}", r"\boxed{(1, 2)}"], [r"\boxed{[2, 1]}", r"\boxed{\left(2, 1\right)}"]),
    ("[1,2]", [], [r"\boxed{[2, 1]}"]),
    (["New York", "NYC"], [r"\boxed{NYC}"], [r"\boxed{York}"]),
    ("east", [r"\boxed{\text{East}}"], [r"\boxed{seat}", r"\boxed{s e a t}"]),
    ("no", ["The answer is No."], [r"\boxed{on}"]),
    ("xy", [r"\boxed{yx}"], []),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), PLACES + GOLDS + NEAR_MISSES, ids=lambda value: str(value)[:16])
def test_math_answer_tells_right_from_wrong(gold, right, wrong):
    misjudged = [text for text in right + wrong if math_answer([text], [gold]) != [text in right]]
    assert misjudged == []


@pytest.mark.parametrize("gold", [[], [""], [None], np.array([]), np.nan, {"ground_truth": None}], ids=repr)
def test_an_empty_gold_is_unscorable(gold):
    assert math_answer(["14"], [gold]) == exact_answer(["14"], [gold]) == [None]
    assert gold_answer(gold) is None


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (0.00002, "0.00002"),
        (["$14$"], "14"),
        ('["2", "3"]', "2, 3"),
        (["Paris", "City of Light"], "Paris"),
        (1e3, "1000"),
    ],
)
def test_gold_answer_can_be_put_into_a_prompt_and_scores_as_right(cell, text):
    assert gold_answer(cell) == text
    assert math_answer([rf"\boxed{{{text}}}"], [cell]) == exact_answer([rf"\boxed{{{text}}}"], [cell]) == [1]


def test_a_list_written_as_text_may_be_the_text_to_write():
    gold = '["ant", "cat", "dog"]'
    replies = ["<answer>ant</answer>", f"<answer>{gold}</answer>", '<answer>["cat", "ant", "dog"]</answer>']
    assert exact_answer(replies, [gold] * 3) == [0, 1, 0]
    assert math_answer(replies[:1], [gold]) == [0]
    assert exact_answer(["<answer>[]</answer>", "[1]", ""], ["[]"] * 3) == [1, 0, 0]
    assert math_answer(["14"], ["[]"]) == [None]


def test_every_grader_passes_over_reasoning():
    cut, closed = r"<think>Perhaps \boxed{12}. No, since", r"<think>\boxed{12}? No.</think> 14"
    assert marked_answer(cut) is marked_answer(closed) is None
    assert answer_format([cut, closed, closed + r" \fbox{14}"]) == [0, 0, 1]
    assert exact_answer([cut, closed], [12, 14]) == [0, 1]
    assert exact_answer([r"\boxed{12}"] * 2, [12, 12], prompts=["Q <think>\n", "Use <think> tags. Q"]) == [0, 1]


def test_a_sentence_in_an_answer_tag_gives_its_answer():
    assert marked_answer("<answer>7 + 7 = 14, so the answer is 14.</answer>") == "14"


def test_chat_messages():
    parsed = [{"role": "assistant", "reasoning_content": r"\boxed{12}", "content": ""}]
    parts = [{"role": "assistant", "content": [{"type": "thinking", "text": "#### 1"}, {"type": "text", "text": "12"}]}]
    tool = [{"role": "assistant", "content": ""}, {"role": "tool", "content": "12"}]
    assert exact_answer([parsed, parts, tool], [12] * 3) == [0, 1, 0]


def test_exact_answer_with_lists_and_fonts():
    assert exact_answer(["[1, 2]", "1", "1, 2"], [[1, 2]] * 3) == [1, 0, 1]
    assert exact_answer(["NYC", r"\boxed{\text{New York}}", "York"], [["New York", "NYC"]] * 3) == [1, 1, 0]


@pytest.mark.parametrize(
    "piece", [" ", "1", "1,", "*", "\\a", "\\boxed{", "\\[", "<answer>", "<think>", "#### a", "answer ", "1 or ", "\n"]
)
def test_a_model_that_repeats_itself_is_graded(piece):
    """A pattern that is quadratic in these lengths would not finish."""
    texts = [start + piece * (200_000 // len(piece)) + " no" for start in ("", "Answer: ", "#### ")]
    texts.append(f"<answer>{texts[0]}</answer>")
    assert math_answer(texts, [14] * 4) == exact_answer(texts, [14] * 4) == [0] * 4
