"""`Request.temperature` on the group sampler and in transformers' `generate`. vLLM's is in its own tests."""

import math
import os

import pytest
import torch

from tests.helpers.inline_plugins import Ladder, plugin
from trl_ext import Request, UsageError
from trl_ext.testing import Recorder, make_trainer, tiny_model, tiny_tokenizer
from trl_ext.testing.training import run_on_two_ranks

SAMPLERS = [True, {"group_sampler": False}]
DRAWS = 200


def next_logits(ids):
    return tiny_model()(torch.tensor([ids])).logits[0, -1].detach()


def greedy(prompt, length):
    ids, written = tiny_tokenizer()(prompt)["input_ids"], []
    while len(written) < length and written[-1:] != [1]:
        written.append(int(next_logits(ids + written).argmax()))
    return tuple(written)


@pytest.mark.parametrize("fast", SAMPLERS, ids=str)
def test_each_request_is_sampled_at_its_own_and_read_at_the_runs(fast):
    """The mean logit of the tokens that are drawn tells the temperatures apart."""
    seen, temperatures = {}, [None, 0, 0.25, 2]

    def end_step(self, run):
        rows = run.generate([Request("ab", max_tokens=1, temperature=own) for own in temperatures] * DRAWS)
        seen.update(rows=rows, logps=[result.logps[0] for result in run.logprobs(rows[:40])])

    settings = {"temperature": 0.7, "max_completion_length": 1, "num_generations": DRAWS, "learning_rate": 0}
    trainer = make_trainer(["a"], plugins=[plugin(end_step=end_step)], fast=fast, **settings)
    trainer.train()
    assert ("group_sampler" in trainer.fast_paths) == (fast is True)
    logits, tokens = next_logits(seen["rows"][0].prompt_ids), torch.tensor([r.completion_ids[0] for r in seen["rows"]])
    assert set(tokens[1::4].tolist()) == {int(logits.argmax())}
    for place, temperature in [(0, 0.7), (2, 0.25), (3, 2)]:
        shares = (logits / temperature).softmax(0)
        mean = shares @ logits
        error = (shares @ (logits - mean) ** 2 / DRAWS).sqrt()
        assert abs(logits[tokens[place::4]].mean() - mean) < 4 * error
    assert seen["logps"] == pytest.approx((logits / 0.7).log_softmax(0)[tokens[:40]].tolist(), abs=1e-4)


def greedy_rows(fast):
    """Of three groups, so that two ranks differ in where their greedy rows stand."""
    recorder, ranks = Recorder(), int(os.environ.get("WORLD_SIZE", 1))
    settings = {"max_completion_length": 5, "per_device_train_batch_size": 12 // ranks, "top_k": 20}
    make_trainer(["a", "bb", "c"], plugins=[Ladder(), recorder], fast=fast, **settings).train()
    return [[row.completion_ids for row in group.rollouts] for group in recorder.drawn[0]]


def assert_second_rows_are_greedy(groups):
    for prompt, rows in zip(["a", "bb", "c"], groups, strict=True):
        assert rows[1] == greedy(prompt, 5) != rows[3]


@pytest.mark.parametrize("fast", SAMPLERS, ids=str)
def test_shaped_requests_keep_their_temperatures(fast):
    assert_second_rows_are_greedy(greedy_rows(fast))


@pytest.mark.long
def test_on_two_ranks_too():
    for of_rank in run_on_two_ranks(lambda: [greedy_rows(fast) for fast in SAMPLERS], pickle_by_value=[Ladder]):
        for groups in of_rank:
            assert_second_rows_are_greedy(groups)


def test_a_run_that_does_not_sample_refuses_it():
    with pytest.raises(UsageError, match="needs plain sampling"):
        make_trainer(["a"], plugins=[Ladder()], fast=False, generation_kwargs={"do_sample": False}).train()


@pytest.mark.parametrize("temperature", [-1, 1e-3, math.inf, math.nan])
def test_a_temperature_out_of_range_is_refused(temperature):
    with pytest.raises(ValueError, match="must be 0, or finite"):
        Request("a", temperature=temperature)
