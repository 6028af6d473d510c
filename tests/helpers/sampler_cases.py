"""Prompts, models and a plain formula for the tests of the group sampler."""

import pytest
import torch
from transformers import GenerationConfig

from benchmarks.reliability.sweep import models
from trl_ext import LogProbs, Plugin
from trl_ext.fast.sampling_settings import SamplingSettings

PROMPTS = [(5, 9, 20), (7,), (5, 9, 20), (5, 9), (30, 31, 32, 33, 34, 35, 36), (8, 8), (40, 3, 3, 3)]
STOPS = list(range(1, 103, 9))


def settings_of(model, **config):
    return SamplingSettings.from_generation_config(
        model, GenerationConfig(**{"max_new_tokens": 20, "eos_token_id": STOPS, "top_k": 0} | config)
    )


def shrunk(architecture, **settings):
    """The sweep's model of four layers, whose windows hold 16 tokens."""
    return models.build(architecture, models.settings_of(architecture) | settings).eval()


def tokens_of(samples):
    return [ids for ids, _ in samples]


@torch.no_grad()
def assert_is_the_models(record, model, prompt, ids):
    logits = model(input_ids=torch.tensor([prompt + ids], device=model.device)).logits[0, len(prompt) - 1 : -1]
    logps = logits.log_softmax(dim=1)
    assert record.logps == pytest.approx(logps[range(len(ids)), ids].tolist(), abs=1e-4)
    assert record.entropy == pytest.approx((-logps.exp() * logps).sum(dim=1).tolist(), abs=1e-4)


def assert_all_are_the_models(samples, model, prompts):
    for prompt, (ids, record) in zip(prompts, samples, strict=True):
        assert_is_the_models(record, model, prompt, ids)


class RecordsAreTheModels(Plugin):
    """Compares what the sampler recorded for each turn with a plain forward pass, before the step's update.

    Set `_model` to the trainer's model.
    """

    _model = None
    _most_turns = ()

    @property
    def most_turns(self):
        return self._most_turns

    def end_step(self, drawn, trained, run):
        rollouts = [rollout for group in drawn for rollout in group.rollouts]
        for rollout, record in zip(rollouts, run.logprobs(rollouts), strict=True):
            for begin, end in rollout.episode.spans if rollout.episode else [(0, rollout.length)]:
                turn = LogProbs(record.logps[begin:end], record.entropy[begin:end])
                context = rollout.prompt_ids + rollout.completion_ids[:begin]
                assert_is_the_models(turn, self._model, context, rollout.completion_ids[begin:end])
        self._most_turns += (max(len(rollout.turns) for rollout in rollouts),)


def every_other(completions, **_):
    """A reward under which no group is flat."""
    return [float(row % 2) for row in range(len(completions))]


def counting_positions(model):
    """Two lists, which get the number of positions in each prefill pass and in each decoding step."""
    prefilled, decoded = [], []

    def count(_, args, kwargs):
        if (layout := kwargs.get("trl_ext_layout")) is not None:
            sizes = {"PrefillAttention": prefilled, "DecodingAttention": decoded}.get(type(layout).__name__, [])
            sizes.append(kwargs["input_ids"].numel())

    model.register_forward_pre_hook(count, with_kwargs=True)
    return prefilled, decoded
