"""Counts the work of one update on a dictated batch, through the real trainers. The counts hold on any device."""

import io
import itertools
import math
import random
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cache
from unittest import mock

import torch
import transformers
import trl

from trl_ext.fast.packing import PackedSequence, RolloutInput, plan_packed_passes
from trl_ext.testing import make_trainer, tiny_model, tiny_tokenizer

GROUPS, ROLLOUTS, MICRO_BATCH = 16, 8, 4
UPDATE_PATHS = ("dead_rows", "shared_prompt", "one_pass_head")
CHOICES = [names for count in (1, 2, 3) for names in itertools.combinations(UPDATE_PATHS, count)]


@cache
def batch(prompt_tokens=200):
    """Rows and rewards. Completions have log-normal lengths, with a median of 60, and every fourth group is flat."""
    draw, end = random.Random(0), (tiny_tokenizer().eos_token_id,)
    rows, rewards = [], []
    for group in range(GROUPS):
        prompt = (32 + group, *draw.choices(range(2, 90), k=prompt_tokens - 1))
        for row in range(ROLLOUTS):
            length = max(round(draw.lognormvariate(math.log(60), 0.6)), 2)
            rows.append(RolloutInput(prompt, (32 + row, *draw.choices(range(2, 90), k=length - 2), *end)))
            rewards.append(float(group % 4 > 0 and row % 2))
    return rows, rewards


def live_rows(prompt_tokens=200):
    return [row for i, row in enumerate(batch(prompt_tokens)[0]) if i // ROLLOUTS % 4]


def floor(rows):
    """Each prompt once, and each completion token once."""
    return sum(map(len, {row.prompt_ids for row in rows})) + sum(len(row.completion_ids) for row in rows)


def needed_pairs(rows):
    """Of a query and a key: each token of `floor` with itself and all before it."""
    in_prompts = sum(math.comb(len(prompt) + 1, 2) for prompt in {row.prompt_ids for row in rows})
    lengths = [(len(row.prompt_ids), len(row.completion_ids)) for row in rows]
    return in_prompts + sum(prompt * completion + math.comb(completion + 1, 2) for prompt, completion in lengths)


@dataclass
class Work(transformers.TrainerCallback):
    passes: list[int] = field(default_factory=list)
    """The positions of each pass through the model, padding included."""
    pairs: int = 0
    """In one head of the one layer. A call with a mask counts in full, and a causal one as its triangle."""

    def on_step_begin(self, *args, **kwargs):  # the trial of the fast paths is over
        self.passes, self.pairs = [], 0

    @property
    def positions(self):
        return sum(self.passes)


@cache
def work(paths=UPDATE_PATHS, plugins=(), prompt_tokens=200):
    """That of one step with these fast paths, or of stock TRL's if `paths` is None. No sampler records anything."""
    (rows, rewards), counted = batch(prompt_tokens), Work()
    given = {"prompt_ids": [list(r.prompt_ids) for r in rows], "completion_ids": [list(r.completion_ids) for r in rows]}
    side = {"trainer_class": trl.GRPOTrainer}
    if paths is not None:
        side = {"fast": {name: name in paths for name in UPDATE_PATHS}, "plugins": list(plugins)}
    model = tiny_model(num_hidden_layers=1)
    model.lm_head.requires_grad_(False)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counted.passes.append(ids[0].numel()))
    attend = torch.nn.functional.scaled_dot_product_attention

    def counting(query, key, *args, is_causal=False, **kwargs):
        queries, keys = query.shape[2], key.shape[2]
        counted.pairs += len(query) * (math.comb(queries + 1, 2) if is_causal else queries * keys)
        return attend(query, key, *args, is_causal=is_causal, **kwargs)

    with redirect_stdout(io.StringIO()), mock.patch("torch.nn.functional.scaled_dot_product_attention", counting):
        trainer = make_trainer(
            [str(group) for group in range(GROUPS)],
            model=model,
            reward_funcs=lambda **_: rewards,
            rollout_func=lambda *_: given | {"logprobs": None},
            callbacks=[counted],
            num_generations=ROLLOUTS,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=len(rows) // MICRO_BATCH,
            max_completion_length=max(len(row.completion_ids) for row in rows),
            **side,
        )
        trainer.train()
    if paths is not None:
        assert [name for name in UPDATE_PATHS if name in trainer.fast_paths] == list(paths)
    return counted


def positions_over_floor(**settings):
    return work(**settings).positions / floor(live_rows())


def positions_over_trls(paths, prompt_tokens):
    return work(paths, prompt_tokens=prompt_tokens).positions / work(None, prompt_tokens=prompt_tokens).positions


def pairs_over_needed(**settings):
    return work(**settings).pairs / needed_pairs(live_rows())


def busiest_over_mean(ranks=8):
    """The positions of the plan that so many ranks would follow."""
    rows = live_rows()
    plan = plan_packed_passes(rows, max(work(paths=None).passes), ranks)
    passes = [[PackedSequence([rows[i] for i in members], "cpu") for members in own if members] for own in plan]
    loads = [sum(packing.ids.numel() for packing in own) for own in passes]
    return max(loads) * ranks / sum(loads)
