import pytest
import torch

from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, weight_update
from trl_ext_curriculum.clpo import rewritten

PLAINER, VARIED = "a plainer one\n\n", "another way to ask\n\n"
SCRIPT = {
    "hard": ["n", "no", "nah", "nix"],
    "medium": ["y", "yes", "n", "no"],
    "easy": ["y", "yes", "yo", "n"],
    "H hard y\n\n": [f"```\n{PLAINER}```"],
    "M medium y\n\n": [f"```text\n{VARIED}```"],
    PLAINER: ["yep", "n", "n", "no"],
    VARIED: ["y"] * 4,
}
PLUGIN = {
    "clpo": {"hard_template": "H {question} {answer}", "medium_template": "M {question} {answer}", "max_tokens": 40}
}


def test_mixed_groups_old_and_new_are_trained_on_with_a_weaker_anchor_on_hard_ones():
    policy, base = PlainPolicy(), PlainPolicy()
    for _ in range(2):
        terms = []
        for prompt, weight in (("medium", 1), ("easy", 1), (PLAINER, 0.5)):
            for a, text in zip(standardise([float(t[0] == "y") for t in SCRIPT[prompt]]), SCRIPT[prompt], strict=True):
                logps = policy.logps(prompt, text)
                gap = base.logps(prompt, text).detach() - logps
                terms.append(weight * (gap.exp() - gap - 1) - a * logps)
        policy.step(torch.cat(terms).mean())
    settings = {"per_device_train_batch_size": 12, "beta": 1, "use_bias_correction_kl": False, "max_steps": 2}
    trainer = make_trainer(list(SCRIPT)[:3], SCRIPT, plugins=[PLUGIN], **settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_with_nothing_mixed_the_original_batch_stays(shown):
    recorder = Recorder()
    make_trainer(["hard"], SCRIPT | {PLAINER: ["n"] * 4}, plugins=[PLUGIN, recorder]).train()
    assert shown(recorder.trained[0]) == [SCRIPT["hard"]]


def test_a_draft_in_a_reply_that_was_cut_off_is_discarded(shown):
    recorder, cut = Recorder(), {"H hard y\n\n": [f"```\n{PLAINER}``` but that gives the answer away, so"]}
    make_trainer(["hard"], SCRIPT | cut, plugins=[PLUGIN, recorder]).train()
    assert shown(recorder.trained[0]) == [SCRIPT["hard"]]


@pytest.mark.parametrize(
    "text", ["no fence, however long", "```\nten chars.\n```", f"```{'x' * 2000}```", "```\nnever closed"]
)
def test_a_reply_that_is_discarded(text):
    assert rewritten(text) is None
