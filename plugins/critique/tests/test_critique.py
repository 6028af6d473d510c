import datasets
import pytest
import torch

from trl_ext import Surrogate, UsageError
from trl_ext.kernels import clipped_surrogate
from trl_ext.testing import PlainPolicy, Recorder, Tally, call, make_trainer, relative_error, standardise, weight_update
from trl_ext_critique.critique_grpo import best_refinement

ATTEMPTS = {"Q1": ["no", "nah", "nix", "never"], "Q22": ["yes", "nope", "y", "n"]}
REWRITES = {
    "no": "non",
    "nah": "y, now",
    "nix": "yep",
    "never": "nein",
    "yes": "not",
    "nope": "n2",
    "y": "n3",
    "n": "n4",
}
TEMPLATE = "{question}|{response}|{critique}"


def train(prompts, options=None, **settings):
    asked, recorder = [], Recorder()

    def script(prompt, sample, _):
        if "|" not in prompt:
            return ATTEMPTS["Q22" if "Q22" in prompt else "Q1"][sample]
        asked.append(prompt)
        return REWRITES[prompt.split("|")[1]]

    plugins = [{"critique": {"template": TEMPLATE} | (options or {})}, recorder]
    trainer = make_trainer(prompts, script, plugins=plugins, **settings)
    return trainer, weight_update(trainer), asked, recorder.trained[0]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("rows_at_once", [8, 1])
def test_the_best_rewrite_replaces_row_zero_under_the_original_prompt(chat, rows_at_once, logged):
    policy, loss = PlainPolicy(), 0
    for question, rewrite in [("Q1", "y, now"), ("Q22", "not")]:  # the first right one; else the first
        prompt, texts = f"u:{question}<eos>a:" if chat else question, [rewrite, *ATTEMPTS[question][1:]]
        for row, advantage in enumerate(standardise([float(text[0] == "y") for text in texts])):
            logps = policy.logps(prompt, texts[row])
            loss -= advantage * (logps if row else logps.exp() / (logps.exp() + 0.1)).sum() / (8 * 12)
    policy.step(loss)
    prompts = [[{"role": "user", "content": question}] if chat else question for question in ATTEMPTS]
    batches = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 8 // rows_at_once}
    trainer, update, _, _ = train(prompts, loss_type="dr_grpo", **batches)
    assert relative_error(update, policy.update) < 1e-4
    assert trainer.outcomes[0].effects == {"rows_replaced": 2, "groups_rescued": 1}
    assert logged(trainer, "reward") == [0.25]  # the policy's own, before the edit


def test_a_failed_episode_is_played_again_with_its_feedback_and_trained_without_it():
    failed = [[call("add", n=n), str(n), "done"] for n in (1, 2, 4, 5)]
    mended, asked = [call("add", n=2), "2", call("add", n=1), "3", "ok"], []

    def script(prompt, sample, _):
        if "|" not in prompt:
            return failed[sample][::2]
        asked.append(prompt)
        return mended[::2] if "> t:2" in prompt else "no"

    policy, terms = PlainPolicy(), []
    for texts, advantage in zip([mended, *failed[1:]], standardise([1, 0, 0, 0]), strict=True):
        logps = torch.cat(policy.turn_logps("Q", texts))
        terms.append(advantage * (logps.exp() / (logps.exp() + 0.1) if texts is mended else logps))
    policy.step(-torch.cat(terms).mean())
    plugins = [{"critique": {"template": TEMPLATE, "critique_type": "simple"}}]
    trainer = make_trainer(["Q"], script, plugins=plugins, environment_factory=Tally, reward_funcs=None)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert asked[0] == f"Q|{call('add', n=1)}\n> t:1a:\ndone|The attempt is wrong."


def test_the_critique_gives_a_verdict_and_only_the_final_answer():
    data = datasets.Dataset.from_dict({"prompt": ["Q1 {x}", "Q22"], "answer": ["Secret working.\n#### {y}"] * 2})
    reward = lambda completions, **_: [float(c[0] == "y") for c in completions]  # noqa: E731
    asked = train(data, reward_funcs=reward)[2]
    assert len(asked) == 8
    assert asked[0] == "Q1 {x}|no|The attempt is wrong. The right final answer is {y}.\n\n"
    assert train(data, {"critique_type": "simple"}, reward_funcs=reward)[2][4] == "Q22|yes|The attempt is correct.\n\n"


def test_a_written_critique_replaces_the_verdict_on_wrong_attempts_only():
    asked = train(list(ATTEMPTS), {"critic": lambda response, **_: f"<think>hm</think> {{{response}}} <eos> is off"})[2]
    assert asked[4:6] == [
        "Q22|yes|The attempt is correct. The right final answer is y.\n\n",
        "Q22|nope|{nope} < eos> is off\n\n",
    ]


def test_a_missing_answer_column_is_refused():
    with pytest.raises(UsageError, match=r"'answer'.*only 'prompt'"):
        train(datasets.Dataset.from_dict({"prompt": list(ATTEMPTS)}))


@pytest.mark.vectors("critique-grpo-selection")
def test_the_authors_selection(case):
    chosen = [best_refinement(scores, [s == 1 for s in scores]) for scores in case["inputs"]["refinement_scores"]]
    assert chosen == case["outputs"]["selected_index"]


@pytest.mark.vectors("critique-grpo")
def test_the_authors_loss(case, tensors, assert_matches):
    given, options, expected = tensors(case["inputs"]), case["options"], case["outputs"]
    logps, mask, clip = given["logps"], given["mask"], options["clip"] or torch.inf
    advantages = torch.tensor(expected["advantages"], dtype=torch.float64)[:, None]
    rewritten, shaped = given["off_policy_mask"].bool(), Surrogate.saturating(logps, advantages, options["gamma"])
    weight = torch.tensor(1.0).double() / (mask.shape[1] if options["aggregation"] == "sum-over-width" else mask.sum())
    loss = clipped_surrogate(shaped.log_ratio, shaped.advantages, weight, mask & rewritten, shaped.lower, shaped.upper)
    loss = loss + clipped_surrogate(
        logps - given["old_logps"], advantages, weight, mask & ~rewritten, 1 - clip, 1 + clip
    )
    loss.backward()
    assert_matches(loss, expected["loss"])
    assert_matches(logps.grad, expected["grad_logps"])


def test_without_shaping_the_rewrite_is_trained_as_any_row():
    policy, texts = PlainPolicy(), ["y, now", *ATTEMPTS["Q1"][1:]]
    pairs = zip(texts, standardise([1, 0, 0, 0]), strict=True)
    policy.step(-torch.cat([advantage * policy.logps("Q1", text) for text, advantage in pairs]).mean())
    assert relative_error(train(["Q1"], {"shaping": False})[1], policy.update) < 1e-4
