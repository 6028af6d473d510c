"""The facts and services that `Run` gives a plugin."""

import numpy as np
import pytest
import torch

from tests.helpers.inline_plugins import ROLLOUTS, plugin, trainer_with
from trl_ext import Request
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, tiny_model
from trl_ext.trainer import get_session


@pytest.mark.parametrize(("high", "expected"), [(None, (0.1, 0.1)), (0.3, (0.1, 0.3)), (0.0, (0.1, 0.0))])
def test_the_epsilons_are_those_that_trl_clips_with(high, expected):
    seen = []
    trainer = trainer_with(plugin(setup=lambda self, run: seen.append(run.epsilons)), epsilon=0.1, epsilon_high=high)
    assert seen[0] == (trainer.epsilon_low, trainer.epsilon_high) == expected


@pytest.mark.parametrize(("length", "warnings"), [(30, 0), (31, 1)])
def test_a_request_past_the_models_context_is_reported_once(length, warnings, caplog):
    def end_step(self, run):
        run.generate([Request("x" * length, max_tokens=10)])

    script = ROLLOUTS | {"x" * length: ["y"]}
    trainer = make_trainer(list(ROLLOUTS), script, plugins=[plugin(end_step=end_step)], max_steps=2)
    trainer.model.config.max_position_embeddings = 40
    trainer.train()
    assert caplog.text.count("tokens, but the model's context is 40") == warnings


def test_a_sweep_of_samples_is_not_kept_but_can_still_be_asked_for():
    seen = []

    def end_step(self, run):
        seen.extend(run.generate([Request(f"{i}", max_tokens=2) for i in range(200)])[:1])
        seen.append(run.logprobs(seen)[0].logps)

    trainer = make_trainer(["a", "b"], plugins=[plugin(end_step=end_step)])
    trainer.train()
    assert len(get_session(trainer).services.log_probs.recorded) <= 17 * 8
    logits = tiny_model()(torch.tensor([seen[0].prompt_ids])).logits[0, -1]
    assert seen[1][0] == pytest.approx(logits.log_softmax(0)[seen[0].completion_ids[0]].item(), abs=1e-5)


def test_the_services():
    seen = {}

    def edit_groups(self, groups, run):
        seen["drawn"] = run.draw(np.int64(1)) + run.draw([0])
        prefix = groups[0].rollouts[0].completion_ids[:2]
        seen["generated"] = run.generate([Request("bb?"), Request("a?", prefix)])
        seen["scored"] = run.score([groups[0].with_rollouts(seen["generated"])])[0].rollouts
        seen["logprobs"], seen["once"] = run.logprobs(seen["generated"]), run.once(lambda: 7)
        return groups

    rollouts, recorder = ROLLOUTS | {"ccc": ["n"] * 4, "a?ye": ["s!"]}, Recorder()
    make_trainer(list(rollouts)[:3], rollouts, plugins=[plugin(edit_groups=edit_groups), recorder]).train()
    assert [group.prompt_id for group in seen["drawn"]] == [2, 0]
    assert [group.prompt_id for group in recorder.drawn[0]] == [0, 1, 2, 0]
    assert [(r.text, r.origin, r.correct) for r in seen["scored"]] == [("n", "mine", False), ("yes!", "mine", True)]
    assert seen["logprobs"][1].logps == pytest.approx(PlainPolicy().logps("a?", "yes!").tolist(), abs=1e-5)
    assert seen["logprobs"][1].entropy == pytest.approx(PlainPolicy().entropy("a?", "yes!").tolist(), abs=1e-5)
    assert seen["once"] == 7
