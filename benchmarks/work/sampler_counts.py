"""The group sampler's work, counted in a step of the real trainer on a tiny model. The counts hold on any device."""

import io
import itertools
import random
import string
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from unittest import mock

from benchmarks.work.dictation import Dictation, with_tool_calls
from tests.helpers import pretend_device
from trl_ext.models.group_sampler import GroupSampler
from trl_ext.testing import Recorder, make_trainer, tiny_model, tiny_tokenizer
from trl_ext.utils import distributed

GROUPS, ROLLOUTS, PROMPT = 2, 8, 200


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
        "reward_funcs": _every_other,
    }
    trainer = make_trainer(prompts, plugins=[recorder], callbacks=[dictation], **(defaults | settings))
    with redirect_stdout(io.StringIO()):
        trainer.train()
    assert "group_sampler" in trainer.fast_paths
    return [rollout for group in recorder.drawn[0] for rollout in group.rollouts], dictation


def _every_other(completions, **_):
    return [float(row % 2) for row in range(len(completions))]


def prefilled_over_length() -> float:
    """Positions prefilled in episodes of six turns, over the episodes' lengths with their prompts."""
    rollouts, dictation = dictated_step(turns=6, median=10)
    assert {len(rollout.turns) for rollout in rollouts} == {6}
    return dictation.prefilled / sum(len(rollout.prompt_ids + rollout.completion_ids) for rollout in rollouts)


def waits_per_token() -> float:
    """Waits for the device in a call of the sampler, over the tokens of its longest row."""
    context = distributed.get_process_context(["trl_ext.testing"])
    with ProcessPoolExecutor(1, context, pretend_device.install) as process:
        return process.submit(_waits_per_token).result()


def _waits_per_token():
    """It includes the `Dictation`'s one copy to the device."""
    original, counts = GroupSampler.__call__, []

    def counted(*args, **kwargs):
        before = pretend_device.waits.total()
        result = original(*args, **kwargs)
        counts.append(pretend_device.waits.total() - before)
        return result

    with mock.patch.object(GroupSampler, "__call__", counted):
        rollouts, _ = dictated_step(turns=1, median=60, use_cpu=False)
    return sum(counts) / max(rollout.length for rollout in rollouts)
