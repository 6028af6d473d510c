"""The group sampler's work, counted in a step of the real trainer on a tiny model. The counts hold on any device."""

import io
import itertools
import random
import string
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.work.dictation import Dictation, with_tool_calls
from tests.helpers import pretend_device, traced_steps
from tests.helpers.sampler_cases import every_other
from trl_ext.fast import graphs, sampler
from trl_ext.fast.scheduler import Scheduler
from trl_ext.models.group_sampler import GroupSampler
from trl_ext.testing import Recorder, make_trainer, tiny_model, tiny_tokenizer
from trl_ext.training import session
from trl_ext.utils import distributed

GROUPS, ROLLOUTS, PROMPT, MEDIAN = 2, 8, 200, 120


def look() -> str:
    """Look around."""
    return "a room with a door and a key"


def dictated_step(turns, median, groups=GROUPS, **settings):
    """Train on episodes whose turns have log-normal lengths. Returns the rollouts, and the `Dictation`."""
    rng, rows = random.Random(0), groups * ROLLOUTS
    lengths = [[max(round(median * rng.lognormvariate(0, 0.5)), 3) for _ in range(rows)] for _ in range(turns)]
    prompts = ["".join(rng.choices(string.ascii_lowercase, k=PROMPT - 5)) for _ in range(groups)]  # 5 are the template
    tokenizer = with_tool_calls(tiny_tokenizer())
    tokenizer.add_tokens(["".join(pair) for pair in itertools.product(string.ascii_uppercase, repeat=2)])
    model = tiny_model(vocab_size=len(tokenizer))
    dictation, recorder = Dictation(model, tokenizer, lengths), Recorder()
    defaults = {
        "model": model,
        "processing_class": tokenizer,
        "tools": [look],
        "max_tool_calling_iterations": turns - 1,
        "max_completion_length": sum(map(max, lengths)) + 40 * turns,
        "num_generations": ROLLOUTS,
        "per_device_train_batch_size": rows,
        "reward_funcs": every_other,
    }
    trainer = make_trainer(prompts, plugins=[recorder], callbacks=[dictation], **(defaults | settings))
    with redirect_stdout(io.StringIO()):
        trainer.train()
    assert "group_sampler" in trainer.fast_paths
    return [rollout for group in recorder.drawn[0] for rollout in group.rollouts], dictation


def prefilled_over_length() -> float:
    """Positions prefilled in episodes of six turns, over the episodes' lengths with their prompts."""
    rollouts, dictation = dictated_step(turns=6, median=10)
    assert {len(rollout.turns) for rollout in rollouts} == {6}
    return dictation.prefilled / sum(len(rollout.prompt_ids + rollout.completion_ids) for rollout in rollouts)


def held_over_needed(median=900, limit=2048) -> float:
    """The most tokens in the KV cache, over the most that its prompts and live tokens need, in a GPU's chunks.

    The scheduler runs alone, on 16 prompts of 256 tokens with 8 completions each, whose lengths are log-normal.
    """
    rng = np.random.default_rng(0)
    lengths = np.clip(median * rng.lognormal(0, 0.5, (16, ROLLOUTS)), 1, limit).astype(int)
    prompts = [(group, *range(255)) for group in range(16) for _ in range(ROLLOUTS)]
    scheduler, most_held, step = Scheduler(prompts, [limit] * len(prompts), frozenset([0])), 0, 0
    while not scheduler.is_done:
        chunk = scheduler.plan(sampler._count_chunk_steps(torch.device("cuda"), step), 2**30, len(prompts))
        most_held = max(most_held, scheduler.pool.num_held)
        counts = step + 1 + np.arange(chunk.num_steps)
        scheduler.record((counts != lengths.flatten()[chunk.rows, None]).astype(int))
        step += chunk.num_steps
    assert [len(ids) for ids in scheduler.completions()] == lengths.flatten().tolist()
    steps = np.arange(limit)
    is_live = lengths[:, :, None] > steps
    return most_held / (256 * is_live.any(axis=1).sum(axis=0) + steps * is_live.sum(axis=(0, 1))).max()


def host_calls_per_token() -> float:
    """Replays and other operators in a call of the sampler, besides its prefill, for each token of the longest row."""
    with pytest.MonkeyPatch.context() as patch:
        traced_steps.install(patch, batch_sizes=(GROUPS * ROLLOUTS,))
        counter, capture = _HostCalls(), graphs.GraphCapturer.capture
        patch.setattr(
            graphs.GraphCapturer, "capture", counter.count_as(0, lambda *args: counter.count_as(1, capture(*args)))
        )
        patch.setattr(graphs.GraphCapturer, "warm_up", counter.count_as(0, graphs.GraphCapturer.warm_up))
        patch.setattr(sampler, "prefill", counter.count_as(0, sampler.prefill))
        original = GroupSampler.__call__

        def counted(*args, **kwargs):
            with counter:
                return original(*args, **kwargs)

        patch.setattr(GroupSampler, "__call__", counted)
        patch.setattr(session, "validate_fast_paths", lambda backend, forward, paths: paths)
        patch.setattr(sampler, "discover_cache", counter.count_as(0, sampler.discover_cache))
        rollouts, _ = dictated_step(turns=1, median=MEDIAN)
    return counter.count / max(rollout.length for rollout in rollouts)


class _HostCalls(TorchDispatchMode):
    """Counts torch's operators other than views, whether a GPU or the host would run them."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **(kwargs or {}))

    def count_as(self, number, function):
        def wrapper(*args):
            with _disable_current_modes():
                result = function(*args)
            self.count += number
            return result

        return wrapper


def waits_per_token() -> float:
    """Waits for the device in a call of the sampler, over the tokens of its longest row."""
    context = distributed.get_process_context(["trl_ext.testing"])
    with ProcessPoolExecutor(1, context, pretend_device.install) as process:
        return process.submit(_waits_per_token).result()


def _waits_per_token():
    original, counts = GroupSampler.__call__, []

    def counted(*args, **kwargs):
        before = pretend_device.waits.total()
        result = original(*args, **kwargs)
        counts.append(pretend_device.waits.total() - before)
        return result

    with mock.patch.object(GroupSampler, "__call__", counted):
        rollouts, _ = dictated_step(turns=1, median=MEDIAN, use_cpu=False)
    return sum(counts) / max(rollout.length for rollout in rollouts)
