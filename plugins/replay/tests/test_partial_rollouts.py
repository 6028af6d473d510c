import copy

import pytest
import torch

from trl_ext import Plugin, UsageError
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, tiny_model, weight_update
from trl_ext.testing.training import run_on_two_ranks

PROMPTS = [f"p{i}" for i in range(40)]


def reward(completion_ids, **_):
    return [float(ids[0] % 2) for ids in completion_ids]


def trainer_with(*plugins, prompts=PROMPTS, **settings):
    settings = {"max_steps": 5, "max_completion_length": 150, "reward_funcs": reward} | settings
    return make_trainer(prompts, plugins=["partial-rollouts", *plugins], **settings)


def logps_of(model, prompt_ids, ids):
    logits = model(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1]
    return logits.log_softmax(dim=1)[range(len(ids)), ids]


def formula(recorder, progress):
    """PPO's loss, with each token's ratio to the policy of the batch in which that token was sampled."""
    policy, models, ages = PlainPolicy(), [], set()
    for batch, groups in enumerate(recorder.trained):
        models.append(copy.deepcopy(policy.model))
        terms = []
        for group in groups:
            for j, (row, advantage) in enumerate(zip(group.rollouts, standardise(group.total_rewards), strict=True)):
                ends = [lengths.get(group.prompt_id, [0] * 4)[j] for lengths in progress[:batch]] + [row.length]
                by_model = [logps_of(model, row.prompt_ids, row.completion_ids).detach() for model in models]
                old = torch.cat(
                    [by_model[k][start:end] for k, (start, end) in enumerate(zip([0, *ends], ends, strict=False))]
                )
                ages.add(len(set(ends) - {0}))
                ratio = (logps_of(policy.model, row.prompt_ids, row.completion_ids) - old).exp()
                terms.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
        policy.step(torch.cat(terms).mean())
    assert max(ages) > 1, "no rollout was sampled by two policies"
    return policy.update


def error_against_formula(**settings):
    class Watches(Plugin):
        def end_step(self):
            unfinished = trainer.plugins["partial-rollouts"].state_dict()
            progress.append({prompt_id: [row.length for row in rows] for prompt_id, rows in unfinished if rows})

    recorder, progress = Recorder(), []
    trainer = trainer_with(Watches(), recorder, **settings)
    return relative_error(weight_update(trainer), formula(recorder, progress))


def test_each_token_is_trained_on_with_a_ratio_to_the_policy_that_sampled_it():
    assert error_against_formula() < 1e-4


@pytest.mark.slow
def test_two_ranks_stop_together_and_give_the_formula():
    assert max(run_on_two_ranks(lambda: error_against_formula(per_device_train_batch_size=4))) < 1e-4


def rows_of(recorder):
    return [[(g.prompt_id, row.completion_ids) for g in groups for row in g.rollouts] for groups in recorder.drawn]


@pytest.mark.parametrize("others", [[], pytest.param(["dynamic-sampling"], marks=pytest.mark.long)], ids=str)
def test_no_rollout_is_lost_or_trained_on_twice_across_a_resume(tmp_path, others):
    whole, resumed = Recorder(), Recorder()
    settings = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 2, "max_steps": 6}
    update = weight_update(trainer := trainer_with(*others, whole, **settings))
    again = weight_update(trainer_with(*others, resumed, **settings), resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert rows_of(resumed) == rows_of(whole)[2:]
    assert torch.equal(update, again)

    drawn = [group for groups in whole.drawn for group in groups]
    unfinished = trainer.plugins["partial-rollouts"].state_dict()
    assert sorted([g.prompt_id for g in drawn] + [i for i, _ in unfinished]) == list(
        range(len(drawn) + len(unfinished))
    )
    assert all(row.finished or row.length == 150 for group in drawn for row in group.rollouts)
    tokens = sum(row.length for rows in [*(g.rollouts for g in drawn), *dict(unfinished).values()] for row in rows)
    assert trainer.state.log_history[-2]["generated_tokens"] == tokens


def test_a_prompt_that_waits_for_room_in_the_cache_gets_its_turn(monkeypatch):
    monkeypatch.setattr("trl_ext.fast.sampler.BATCH_SIZES", (4,))
    recorder = Recorder()
    trainer_with(recorder, prompts=["zz", "zy", *PROMPTS], max_steps=4, max_completion_length=20).train()
    assert {0, 1} <= {group.prompt_id for groups in recorder.trained for group in groups}


def test_a_prompt_is_never_in_flight_twice():
    recorder = Recorder()
    trainer_with(recorder, prompts=PROMPTS[:3], max_completion_length=40).train()
    assert [len({group.prompt_id for group in groups}) for groups in recorder.trained] == [2] * 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fast": {"group_sampler": False}}, "needs the fast path group_sampler, which is off: the `fast` setting"),
        ({"fast": False}, "needs the fast path group_sampler"),
        ({"use_vllm": True}, "only trl-ext's own sampler"),
        ({"plugins": ["partial-rollouts", "hbpo"]}, "clash: an unfinished rollout"),
        ({"plugins": [{"partial-rollouts": {"oversampling": 1.2}}]}, "would get no extra prompt"),
    ],
)
def test_it_is_refused_where_it_cannot_work(settings, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(PROMPTS, model=tiny_model(), **{"plugins": ["partial-rollouts"]} | settings).train()
