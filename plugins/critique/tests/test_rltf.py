import pytest

from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, weight_update

FIRST, REVISED = ["y", "no", "nah", "n"], {"no": "yes", "nah": "never", "n": "yep"}
OPTIONS = {
    "template": "{question}|{response}|{critique}",
    "feedback_template": "{question}?{response}",
    "critic": {"type": "policy", "request": "judge {response} by {solution}"},
    "coefficient": 0.5,
    "min_logp": -5.0,
}


def script(prompt, sample, _):
    if prompt.startswith("judge"):
        return f"bad {prompt.split()[1]}"
    return FIRST[sample] if prompt == "Q" else REVISED[prompt.split("|")[1]]


@pytest.mark.parametrize("mode", ["self_distillation", "feedback_modelling"])
def test_both_turns_and_the_extra_rows_share_one_loss(mode):
    policy, masks = PlainPolicy(), []
    returns = [1, 0.1, 0, 0.1]
    loss = -sum((r - sum(returns) / 4) * policy.logps("Q", text).sum() for r, text in zip(returns, FIRST, strict=True))
    for first, second in REVISED.items():
        reward = float(second[0] == "y")
        loss -= (reward - 2 / 3) * policy.logps(f"Q|{first}|bad {first}\n\n", second).sum()
        if mode == "self_distillation":
            logps = policy.logps("Q", second)
            loss -= 0.5 * (reward - 0.25) * logps[logps >= -5].sum()
            masks += (logps >= -5).tolist()
        else:
            loss -= 0.5 * policy.logps(f"Q?{first}\n\n", f"bad {first}").sum()
    policy.step(loss / (10 * 12))
    settings = {"loss_type": "dr_grpo", "scale_rewards": "none", "per_device_train_batch_size": 4}
    trainer = make_trainer(["Q"], script, plugins=[{"rltf": OPTIONS | {"mode": mode}}], **settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert mode != "self_distillation" or set(masks) == {True, False}


@pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
@pytest.mark.parametrize(("length_cost", "later"), [(0, []), (1e-5, []), (0, ["rec"])])
def test_a_lucky_revision_earns_a_wrong_answer_only_its_share(scale_rewards, length_cost, later):
    """By default `rec` leaves its `estimate_advantages` unused, which is known only once it is set up."""

    def reward(completions, **_):
        return [float(text[0] == "y") - length_cost * len(text) for text in completions]

    def script(prompt, sample, _):
        return ["no", "nah", "n", "nix"][sample] if prompt == "Q" else "yes" if "|no|" in prompt else "never"

    recorder, plugin = Recorder(), {"rltf": OPTIONS | {"critic": "template"}}
    plugins = [plugin, *later, recorder]
    make_trainer(["Q"], script, plugins=plugins, reward_funcs=reward, scale_rewards=scale_rewards).train()
    advantages = [row.advantage for row in recorder.trained[0][0].rollouts]
    assert advantages == pytest.approx([0.075, -0.025, -0.025, -0.025], abs=1e-4)


def test_a_group_with_a_right_first_answer_is_standardised_as_the_user_asked():
    recorder = Recorder()
    make_trainer(["Q"], script, plugins=[{"rltf": OPTIONS}, recorder]).train()
    assert [row.advantage for row in recorder.trained[0][0].rollouts] == pytest.approx(standardise([1, 0.1, 0, 0.1]))
