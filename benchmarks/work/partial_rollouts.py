"""Counts the decoding steps of a run with and without `partial-rollouts`, on completions of log-normal lengths."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import transformers
from scipy import stats

from trl_ext.testing import Recorder, make_trainer, tiny_model, tiny_tokenizer

GROUPS, ROLLOUTS, BATCHES, MEDIAN, SIGMA, LIMIT, PROMPT_TOKENS = 8, 8, 8, 8, 1.0, 256, 3


class Work(NamedTuple):
    steps: int
    most_in_flight: int
    trained_rollouts: int
    mean_length: float


class LogNormalLengths(transformers.TrainerCallback):
    """Sets the end token's probability at each position while a step samples, and counts the decoding steps."""

    def __init__(self, model):
        self.rows_by_step, self._is_on = [], False
        survival = stats.lognorm(SIGMA, scale=MEDIAN).sf(np.arange(LIMIT + 1))
        self._odds = torch.tensor(survival[:-1] / survival[1:] - 1, dtype=torch.float32)
        self._eos = tiny_tokenizer().eos_token_id
        model.register_forward_pre_hook(self._note_positions, with_kwargs=True)
        model.get_output_embeddings().register_forward_hook(self._set_end_logit)

    def on_step_begin(self, *_, **__):
        """Not before, since the fast paths are first tried on the model as it is."""
        self._is_on = True

    def _note_positions(self, module, args, kwargs):
        self._positions = kwargs.get("position_ids")
        self._is_decoding = type(kwargs.get("trl_ext_layout")).__name__ == "DecodingAttention"

    def _set_end_logit(self, module, inputs, logits):
        if self._is_on and self._is_decoding:
            self.rows_by_step.append(len(logits))
            logits[..., [self._eos, tiny_tokenizer().pad_token_id]] = -1e4
            logits[..., self._eos] = logits.logsumexp(dim=2) + self._odds[self._positions + 1 - PROMPT_TOKENS].log()


@cache
def count(*plugins) -> Work:
    model, recorder = tiny_model(), Recorder()
    lengths = LogNormalLengths(model)
    make_trainer(
        [f"{i:0{PROMPT_TOKENS}}" for i in range(2 * GROUPS * BATCHES)],
        model=model,
        plugins=[*plugins, recorder],
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        callbacks=[lengths],
        num_generations=ROLLOUTS,
        per_device_train_batch_size=GROUPS * ROLLOUTS,
        max_completion_length=LIMIT,
        max_steps=BATCHES,
    ).train()
    trained = [row.length for groups in recorder.trained for group in groups for row in group.rollouts]
    return Work(len(lengths.rows_by_step), max(lengths.rows_by_step), len(trained), float(np.mean(trained)))


def steps_over_plain() -> float:
    return count("partial-rollouts").steps / count().steps
