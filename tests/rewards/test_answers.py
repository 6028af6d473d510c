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
            "So 14 = x.",
            "Sums:\n- 12 pears\n- 14 apples",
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
            "That leaves $14 million.",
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


def boxed(*answers):
    return [rf"\boxed{{{answer}}}" for answer in answers]


LOOKALIKES = [
    # Work that is left to do.
    (
        "10063",
        [*boxed(r"347 \times 29 = 10063", "1.0063e4", "10,063", "10 063"), "What is 347 * 29? It is 10063."],
        [*boxed(r"347 \times 29", "10000 + 63", "10063 + 0", "347(29)"), "347 * 29", "What is 347 * 29?"],
    ),
    ("120", [], boxed("5!", r"\binom{10}{3}", r"\sum_{k=1}^{15} k", r"\sqrt{14400}", "|-120|", r"240 \div 2", "12*10")),
    ("1024", [], [*boxed("2^{10}", "x = 2^{10}", "(1024"), "It is 32 squared."]),
    (
        "14",
        [],
        [
            "What is 84/6?",
            "She fills 28 / 2",
            "Is it 14?",
            "Which is larger, 3 or 14?",
            "The answer is 7 plus 7.",
            "It is 3 plus 14.",
        ],
    ),
    (r"\frac{5}{6}", boxed("10/12"), boxed(r"\frac12 + \frac13", r"1 - \frac16", "0.833333", "0.8333333333333333")),
    ("x = 5", boxed("5", "x=5"), boxed("2 + 3", "x = 2 + 3", "y = 5", "2x = 10", "x > 5", r"x \ne 5", "x >= 5")),
    ("(3, 4)", boxed("(3,4)", "(3.0, 8/2)", "P = (3, 4)"), boxed("(1+2, 4)", "(4, 3)", "[3, 4]", "3, 4", "(3, 4, 4)")),
    ("0", boxed("-0", "0.0"), boxed("1/0", "0/0", "1-1", "0x", "10^{-400}", r"\emptyset")),
    # Labels, and words that change a number.
    (
        "3",
        [
            *boxed("3 men", "3 days", "3 km/h", "3rd", "3 个"),
            "She went 3 times.",
            "3 is the answer.",
            "So 3 did not go.",
        ],
        [
            *boxed(
                "3 xy",
                "3 abc",
                "3 x",
                "3 a",
                "3k",
                r"3\text{i}",
                r"3 \text{ hundred}",
                "3 dozen",
                "3 Million",
                "3 over four",
                "3 times x",
                "3 pi",
                "3 万",
            ),
            *boxed(
                "1 2", "3 3", "3_4", "3'", "3.3.3", "3 PM", "3 BC", "3 May", "3 (thousand)", "3 (x)", "3 sin x", "3+"
            ),
            *[
                f"The answer is 3 {words}."
                for words in ("fifths", "halves", "tenths", "squared", "and a half", "or so")
            ],
            *["It is twice 3.", "It is the square root of 3.", "It isn't 3.", "3 is wrong.", "It is less than 3."],
        ],
    ),
    ("300", boxed(r"3 \text{ hundred}"), boxed("3", "3 hundred thousand", "3,00", "0,300")),
    ("4 million", boxed("4,000,000", "4e6"), boxed("4", "4 billion")),
    (
        "37 (marbles)",
        [
            *boxed("37", "37 marbles", r"37 \text{ red marbles}"),
            "He has 37 marbles.",
            "He has 37 left.",
            "So 37 in all.",
        ],
        boxed("36", "36 (marbles)", "37 dozen marbles"),
    ),
    (r"37 \text{ (pieces of candy)}", boxed("37"), []),
    ("2.5 (dollars)", ["It costs $2.50.", "It costs $2.50 per hour.", "It is 2.5 dollars."], boxed("2.5 cents")),
    ("1/2 (cup)", boxed("0.5", r"\frac12 \text{ cups}"), boxed("1", "2")),
    ("5 m", boxed("5", "5 meters", "5 metres long"), boxed("5 km", "5 m^2", "5 m/s", "5 feet", "5 minutes")),
    ("12 (square feet)", boxed("12", r"12 \text{ ft}^2", "12 sq ft"), boxed(r"12 \text{ ft}^3", "12 feet")),
    ("60 (mph)", boxed("60", "60 miles per hour"), boxed("60 km/h")),
    ("20°C", boxed("20", "20 degrees Celsius"), boxed("20°F")),
    ("20% increase", boxed(r"20\%"), boxed(r"20\% \text{ decrease}")),
    *[
        (f"7 ({note})", boxed("7"), boxed("8"))
        for note in ("quarters", "T-shirts", "%", "$", "cm2", "cm^2", "m", "TVs")
    ],
    *[(f"3 ({note})", [], boxed("3")) for note in ("or 4", "million", "x", "mod 5", "x + y", "4")],
    *[(gold, [], boxed("2")) for gold in ("2(a-b)", "2 (a - b)", "2 a - b", "2 m - n", "2 m g", r"2(\theta)")],
    ("P = (1, 2)", boxed("P=(1.0, 2)"), boxed("P = (1, 3)")),
    ("3 + 4 = 7", [], boxed("3 + 5 = 8")),
    ("1h 30m", [], boxed("30h 1m")),
    ("1-3, 5-7", [], boxed("2-4, 6-8")),
    ("(2, 1)", [], boxed("[2, 1]")),
    ("x^2 + x + 1 = 0", boxed("2x^2 + 2x = -2"), boxed("x^2 + x + 2 = 0")),
    # Times, dates, ranges, ratios, bases and codes.
    ("2:40 PM", [*boxed("2:40 p.m.", r"2:40\text{pm}"), "It leaves at 2:40 PM."], boxed("1:20 PM", "2:40 AM", "2:40")),
    ("12:30", boxed("12:30"), boxed("2:5", "6:15", "0.4", "12", "30")),
    ("1:20:30", [], boxed("2:40:60")),
    ("3:4", boxed("6:8", "3 : 4"), boxed("4:3", "3:4:5", "3")),
    ("1:2:3", boxed("2:4:6"), boxed("1:3:2", "1:6")),
    ("2:0", [], boxed("3:0")),
    ("2024-01-02", ["It is 2024-01-02."], boxed("2024-02-01", "2021", "2025-01-03")),
    ("11/12/2024", boxed("11/12/2024"), boxed("11/2024/12", "22/24/2024")),
    ("5-Jan-2024", [], boxed("6-Jan-2025")),
    ("March 3, 2024", ["The answer is March 3, 2024."], boxed("March 2024, 3", "April 3, 2024", "3, 2024", "2024")),
    ("3 March", boxed("3 March"), boxed("3", "3 April")),
    ("3-5", boxed("3 - 5", "3–5"), boxed("4-6", "-2", "5", "3")),
    ("3-5 days", boxed("3-5"), boxed("4-6 days")),
    ("10_2", boxed("10_{2}", "10₂"), boxed("10_3", "10", "2")),
    ("1A", [], boxed("A1", "A")),
    ("2AB", [], boxed("2BA")),
    ("0x1F", [], boxed("0x2F", "0")),
    ("H2O", [], boxed("HO2", "2HO")),
    ("1.2.3", [], boxed("1.2.4", "0.36")),
    ("1 2 3", boxed("1  2 3"), boxed("123", "3 2 1", "6", "12 3")),
    (") }", ["So the answer is ) }."], ["So the answer is ) } }.", "So the answer is )."]),
    ("] ) >", ["Answer: ])>"], ["Answer: ] )", "Answer: ) ] >"]),
    # Lists, intervals and expressions.
    ("1, 2, 2", boxed("2, 1, 2"), boxed("1, 2", "1, 1, 2", "1, 2, 2, 3")),
    (r"\{1, 2\}", boxed(r"\{2, 1\}", "1, 2"), boxed("(1, 2)", r"\{1, 2, 3\}")),
    ("-2, 2", boxed(r"\pm 2", r"x = \pm 2"), boxed("2")),
    (r"1 \pm \sqrt{2}", boxed(r"1-\sqrt2, 1+\sqrt2"), boxed(r"1+\sqrt2")),
    ("x=2, y=3", boxed("y=3, x=2"), boxed("x=3, y=2", "3, 2")),
    ("[0,100)", boxed("[0, 100)", r"x \in [0,100)"), boxed("[0, 100]", "(0, 100)", "100")),
    ("1 < x < 2", boxed("(1, 2)"), boxed("[1, 2]", "1 < x < 3", r"1 \le x < 2")),
    ("y = 2x + 1", boxed("2x+1", "y = 1 + 2x", "2x - y + 1 = 0"), boxed("1", "y = 2x")),
    (r"\sqrt{2}", boxed(r"\frac{2}{\sqrt2}"), boxed("1.414214", r"\sqrt{2} + 10^{-20}", r"\sqrt{2.0000001}")),
    ("0.5x", boxed(r"\frac{x}{2}"), boxed("0.5000001x", "0.5X")),
    (r"\frac{1}{3}\pi r^2 h", boxed(r"\frac{\pi h r^2}{3}"), boxed(r"\frac{1}{3}\pi r^2")),
    (r"\log_2 3", boxed(r"\frac{\ln 3}{\ln 2}"), boxed(r"\log_3 3", r"\log_2 4")),
    (r"9\pi", [r"The area is $9\pi$ square units.", r"\boxed{9\pi \text{ m}^2}"], boxed("9", "28.274334")),
    # Hedges.
    (
        "14",
        [r"\boxed{14}, or 14 apples", "In 3 days she sells 14 eggs.", "16 eggs - 2 eggs = 14 eggs"],
        [
            *boxed("13-14", "13 to 14", "13; 14", "13/14", "12 or x = 14", "14 apples + 3", "14 apples in 3 boxes"),
            *[r"\boxed{14} or 12", r"$\boxed{14}$ (or 12)", "It is 12 apples, 14 apples.", "It is from 12 to 14."],
            *["Maybe 12 is right, but it might be 14.", "It is 20 apples - 14", "It is 12, not 14."],
        ],
    ),
    # Options.
    (
        "D",
        [
            "Half of 18 is 9.\nOption D is correct.",
            "Half of 18 is 9, so D is the correct answer.",
            "Option A is wrong. **Option (D)** is the best choice, because 2 + 2 = 4.",
            "Therefore, choice D is right.",
            "D is the answer",
            "Option D is correct. The answer is D.",
        ],
        [
            "Option D is not correct.",
            "Option D is incorrect.",
            "Option C or D is correct.",
            "Neither C nor D is correct.",
            "Option C is correct. Option D is correct.",
            "Option D is correct. Or maybe C.",
            "Option D is correct. No, the answer is C.",
            "The answer is D. No wait. Option C is correct.",
            "If option D is correct, then x = 2.",
            "I doubt that D is the correct answer.",
            "Option D is correct?",
            "D is wrong.",
            "(D) is wrong.",
            r"Option D is correct. \boxed{C}",
        ],
    ),
    ("(B) 12", boxed("B", "B) 12"), boxed("B) 13", "C) 12")),
    (
        "A",
        ["The answer is A. B is wrong, since 2 + 2 = 4."],
        ["The answer is A as well as C.", "The answer is A. B. C. D.", r"\boxed{A: B C D}", "Option A: incorrect."],
    ),
    # Working hides no guesses, and no other left side.
    (
        "5",
        boxed("a + b = 5", r"\gcd(10, 15) = 5", "5,000 / 1,000 = 5"),
        [*boxed("x=1,x=2,x=5", "x=-5,x=5", "x=3; x=5"), r"\boxed{5 \text{ hours and a half}}"],
    ),
    ("x=5", boxed("x = 10/2 = 5", "5 = x"), boxed("2x=5", "x^2 = 5")),
    ("0.05", boxed(r"5\%"), boxed(r"0.05\%")),
    ("y=4x", [], boxed("y^2=4x")),
    # An answer that is taken back.
    (
        "12",
        [r"\boxed{14}. Wait, that is wrong. It is 12.", r"\boxed{12}. One may think of 14, but that is wrong."],
        [r"\boxed{12}. Wait, that is wrong. It is 14.", "The answer is 12. No, I made a mistake. It should be 14."],
    ),
    ("B", [], ["The answer is B. Actually, the correct one is C."]),
    # Two labels must agree.
    ("5 gallons", boxed("5 gallons of milk", "5"), boxed("5 quarts")),
    ("20% profit", boxed(r"20\%"), ["The answer is 20% loss."]),
    ("5 Aug", [], boxed("5 Sep")),
    ("3 miles north", boxed("3 miles"), boxed("3 miles south")),
    # Ordinary ways to write a right answer.
    (r"2\sqrt{3}", boxed(r"2\sqrt{3} \approx 3.46"), boxed(r"3\sqrt{2} \approx 3.46")),
    ("3.46", boxed(r"2\sqrt{3} \approx 3.46"), boxed(r"3.46 \approx 3.5")),
    ("-2, 1", boxed(r"1 \text{ and } -2", r"x = 1 \text{ and } x = -2", "x_1=-2, x_2=1"), boxed("x_1=2, x_2=1")),
    ("1 or 2", boxed("1, 2", "2 or 1"), boxed("1")),
    (r"a \geqslant 1", boxed(r"a \geq 1"), boxed("a > 1")),
    (r"\frac{\hbar \omega}{2}", boxed(r"\frac{1}{2}\hbar\omega"), boxed(r"\hbar\omega")),
    ("nkoe", ['The answer is "nkoe".'], ['The answer is "nkeo".']),
]


@pytest.mark.parametrize(
    ("question", "gold", "echo", "solved"),
    [
        ("Divide 84 by 6.", "14", r"\frac{84}{6}", "84/6 = 14"),
        ("Simplify 6/8.", r"\frac{3}{4}", "6/8", "3/4"),
        ("Simplify the ratio 6:8.", "3:4", "6:8", "3 : 4"),
        ("Expand (x+1)^2.", "x^2+2x+1", "(x+1)^2", "1+2x+x^2"),
        (r"Simplify \sqrt{12}.", r"2\sqrt{3}", r"\sqrt{12}", r"\sqrt3 \cdot 2"),
        ("Sort 3, 1, 2.", "1, 2, 3", "3, 1, 2", "1,2,3"),
        ("Find the smaller root of x^2 - 3x = 0.", "0", "x^2 - 3x = 0", "x = 0"),
        ("Solve (x - 1)(x - 2) = 0.", "2, 1", "(x - 1)(x - 2) = 0", "1, 2"),
        ("Write 3/4 as a decimal.", "0.75", r"\frac{3}{4}", "0.75"),
        ("3 of the 4 marbles are red. What is the chance of red?", "0.75", None, r"\frac{3}{4}"),
        ("She has $1,000 and spends none.", "1000", None, r"\$1,000.00"),
    ],
)
def test_copying_the_question_earns_nothing(question, gold, echo, solved):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    for prompt in (question, chat):
        assert math_answer(boxed(echo, solved), [gold] * 2, prompts=[prompt] * 2) == [0, 1]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"), PLACES + GOLDS + NEAR_MISSES + LOOKALIKES, ids=lambda value: str(value)[:16]
)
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
