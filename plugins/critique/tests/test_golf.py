import pytest

from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, weight_update

FIRST = {"A": ["nah", "nah", "nah", "nah"], "B": ["y", "never", "n", "nope"], "C": ["y"] * 4}
REFINED = ["non", "yes", "nix", "nein"]
OPTIONS = {
    "template": "{question}[{failures}]",
    "failure_template": "{response}{critique}{reward}",
    "critic": {"type": "template", "template": "!"},
    "max_prompt_tokens": 18,
}
POOLED = {"A": "A[nah!0\n\nnah!0]\n\n", "B": "B[n!0\n\nnope!0]\n\n"}  # shortest first, while they fit


@pytest.mark.parametrize("shaping", [True, False])
def test_refinements_are_a_group_of_their_own_and_one_is_injected_where_none_was_right(shaping):
    policy, loss = PlainPolicy(), 0
    groups = [("A", ["yes", *FIRST["A"][1:]]), ("B", FIRST["B"]), *((prompt, REFINED) for prompt in POOLED.values())]
    for prompt, texts in groups:
        for text in texts:
            logps = policy.logps(prompt, text)
            terms = logps.exp() / (logps.exp() + 0.1) if shaping and (prompt, text) == ("A", "yes") else logps
            loss -= ((text[0] == "y") - 0.25) * terms.sum() / (20 * 12)
    policy.step(loss)
    recorder, script = Recorder(), FIRST | dict.fromkeys(POOLED.values(), REFINED)
    settings = {"loss_type": "dr_grpo", "scale_rewards": "none", "per_device_train_batch_size": 12}
    trainer = make_trainer(
        list(FIRST), script, plugins=[{"golf": OPTIONS | {"shaping": shaping}}, recorder], **settings
    )
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert trainer.outcomes[0].effects == {"groups_added": 2, "rows_replaced": 1}
