"""A draw decodes each completion once, and TRL builds no tensors of it. Rewards and subclasses still see it whole."""

from unittest import mock

import pytest
import trl

from trl_ext import GRPOTrainer
from trl_ext.testing import Recorder, make_trainer, tiny_tokenizer

TEXTS = ["yes", "no", "not so", "yeah"]
IDS = [tiny_tokenizer()(f"{text}<eos>")["input_ids"] for text in TEXTS]


def test_each_completion_is_decoded_once_and_reaches_the_rewards_whole(monkeypatch):
    seen, recorder, batches = [], Recorder(), []

    def reward(completions, completion_ids, **_):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [float(text[0] == "y") for text in completions]

    trainer = make_trainer({"a?": TEXTS}, plugins=[recorder], reward_funcs=reward)
    trls_method = trl.GRPOTrainer._generate_and_score_completions

    def keep_batch(self, inputs):
        batches.append(trls_method(self, inputs))
        return batches[-1]

    monkeypatch.setattr(trl.GRPOTrainer, "_generate_and_score_completions", keep_batch)
    tokenizer = trainer.processing_class
    no_sample = mock.patch("trl_ext.training.recorder.sample_batch", return_value=[])  # of a dozen batches in a run
    with no_sample, mock.patch.object(tokenizer, "_decode", wraps=tokenizer._decode) as decode:
        trainer.train()
    decoded = [call.kwargs["token_ids"] for call in decode.call_args_list]
    assert [decoded.count(ids) for ids in IDS] == [1] * 4
    assert batches[0]["completion_ids"].shape == (4, 1)
    rows = [(row.text, list(row.completion_ids)) for row in recorder.drawn[0][0].rollouts]
    assert seen == rows == list(zip(TEXTS, IDS, strict=True))


def test_a_subclass_sees_trls_whole_batch_and_a_text_follows_the_ids_that_it_changes():
    widths, recorder = [], Recorder()

    class Mine(GRPOTrainer):
        def _generate(self, prompts):
            result = super()._generate(prompts)
            del result[1][0][0]
            return result

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            widths.append(batch["completion_ids"].shape[1])
            return batch

    make_trainer({"a?": TEXTS}, plugins=[recorder], trainer_class=Mine).train()
    assert widths == [max(map(len, IDS))]
    assert [row.text for row in recorder.drawn[0][0].rollouts] == ["es", *TEXTS[1:]]


@pytest.mark.parametrize("plugins", [[], ["rloo"]])
def test_the_table_of_completions_has_the_whole_texts(plugins):
    trainer = make_trainer({"a?": TEXTS}, plugins=plugins, log_completions=True)
    trainer.train()
    assert list(trainer._logs["completion"]) == TEXTS
