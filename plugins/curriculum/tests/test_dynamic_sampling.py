import pytest

from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, weight_update

WRONG, RIGHT, MIXED = ["n", "no", "nah", "nix"], ["y", "yes", "ye", "yy"], ["yes", "no", "never", "nope"]


def train(groups, options=None, **settings):
    rollouts, recorder = {f"p{i}": group for i, group in enumerate(groups)}, Recorder()
    trainer = make_trainer(list(rollouts), rollouts, plugins=[{"dynamic-sampling": options}, recorder], **settings)
    return trainer, weight_update(trainer), [[group.prompt_id for group in batch] for batch in recorder.trained]


def grpo_on(prompts):
    policy, pairs = PlainPolicy(), list(zip(MIXED, standardise([1, 0, 0, 0]), strict=True))
    policy.step(sum(-a * policy.logps(p, c).mean() for p in prompts for c, a in pairs) / (4 * len(prompts)))
    return policy.update


def test_the_update_is_grpos_on_the_first_mixed_groups(logged):
    trainer, update, ids = train([WRONG, MIXED, RIGHT, WRONG, MIXED, MIXED], loss_type="grpo")
    assert ids == [[1, 4]]
    assert relative_error(update, grpo_on(["p1", "p4"])) < 1e-4
    assert logged(trainer, "dynamic-sampling/groups_dropped") == [3]
    assert logged(trainer, "reward") == [pytest.approx(7 / 24)]  # of all that the policy wrote


def test_at_the_cap_it_warns_and_trains_on_what_it_has(logged, caplog):
    trainer, update, _ = train([WRONG, MIXED, *[WRONG] * 6], {"max_rounds": 3}, loss_type="grpo")
    assert relative_error(update, grpo_on(["p1"])) < 1e-4
    assert (logged(trainer, "dynamic-sampling/rounds"), logged(trainer, "dynamic-sampling/shortfall")) == ([3], [1])
    assert "cap of 3 rounds" in caplog.text


def test_a_reward_that_is_always_zero_ends_each_step_and_moves_nothing(logged):
    trainer, update, ids = train([WRONG] * 5, {"max_rounds": 0}, max_steps=3)
    assert ids == [[], [], []]
    assert not update.any()
    assert logged(trainer, "dynamic-sampling/groups_dropped") == [5, 5, 5]  # no prompt twice in a step


@pytest.mark.parametrize(("metric", "kept"), [("correct", [2, 3]), ("reward", [0, 1])])
def test_a_length_penalty_does_not_make_a_wrong_group_informative(metric, kept):
    rewards = [
        lambda completions, **_: [float(c[0] == "y") for c in completions],
        lambda completions, **_: [-len(c) / 100 for c in completions],
    ]
    assert train([WRONG, WRONG, MIXED, MIXED], {"metric": metric}, reward_funcs=rewards)[2] == [kept]


@pytest.mark.vectors("dapo-dynamic-sampling")
def test_the_authors_outputs(case, logged):
    options, rounds, expected = case["options"], case["inputs"]["metric"], case["outputs"]
    size, scores = options["num_generations"], [group for batch in rounds for group in batch]
    spare = [[0.0] * size] * (options["train_batch_size"] + len(rounds[0]))  # so that a short case is a whole batch
    hits_cap = expected["raised_at_batch"] is not None
    steps = len(expected["steps"])
    trainer, _, ids = train(
        [[str(sample) for sample in range(size)]] * len(scores + spare),
        {"metric": "reward", "max_rounds": max(options["max_num_gen_batches"], 0), "prompts_per_round": len(rounds[0])},
        reward_funcs=lambda prompts, completions, **_: [
            (scores + spare)[int(p[1:])][int(c)] for p, c in zip(prompts, completions, strict=True)
        ],
        num_generations=size,
        per_device_train_batch_size=size * options["train_batch_size"],
        max_steps=max(steps + hits_cap, 1),
    )
    used = logged(trainer, "dynamic-sampling/rounds")
    assert ids[:steps] == [step["prompt_ids"] for step in expected["steps"]]
    assert used[:steps] == [step["num_gen_batches"] for step in expected["steps"]]
    if hits_cap:  # where the authors raise an error
        assert sum(used) == expected["raised_at_batch"] + 1
        assert logged(trainer, "dynamic-sampling/shortfall")[-1] > 0
