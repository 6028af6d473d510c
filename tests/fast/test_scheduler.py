"""The sampler's scheduler: what each page holds, how many are held, and batches that do not fit in the cache."""

import random

import numpy as np
import pytest

from benchmarks.work import sampler_counts
from tests.helpers import traced_steps
from tests.helpers.sampler_cases import assert_all_are_the_models, settings_of, shrunk, tokens_of
from trl_ext.fast import kv_cache, scheduler
from trl_ext.fast.sampler import Sampler
from trl_ext.fast.scheduler import Scheduler


def next_token(row, ids):
    """A stand-in for the model, with so few tokens that rows often write the same."""
    return random.Random(hash((row, *ids))).choice([1, 1, 1, 1, 1, 1, 2, 2, 2, 0])


def run(contexts, limits, previous, contents, num_steps, max_pages, max_rows):
    """Follow the scheduler as the device would. `contents` has, for each page, the prefix that ends in it."""
    planner = Scheduler(contexts, limits, frozenset([0]), previous, keep_pages=previous is not None or max_rows % 2)
    while not planner.is_done:
        chunk = planner.plan(num_steps, max_pages, max_rows)
        assert len(chunk.rows) <= max_rows
        assert planner.pool.num_held <= max_pages or len(chunk.rows) == 1
        for start in chunk.starts:
            for position in range(start.num_cached, len(start.ids)):
                contents[start.pages[position]] = tuple(start.ids[: position + 1])
        known, tokens = planner.completions(), np.full((len(chunk.rows), chunk.num_steps), 7)
        sequences = [contexts[row] + known[row] for row in chunk.rows]
        assert [(ids[-1], len(ids) - 1) for ids in sequences] == list(zip(chunk.last_ids, chunk.positions, strict=True))
        for step in range(chunk.num_steps):
            live = [i for i, left in enumerate(chunk.remaining) if step < left and 0 not in tokens[i]]
            for i in live:
                contents[chunk.table[i, len(sequences[i]) - 1]] = sequences[i]
            for i in live:
                ids = sequences[i]
                assert [contents[page] for page in chunk.table[i, : len(ids)]] == [
                    ids[: n + 1] for n in range(len(ids))
                ]
                tokens[i, step] = next_token(int(chunk.rows[i]), ids)
                sequences[i] += (int(tokens[i, step]),)
        planner.record(tokens)
    return planner


@pytest.mark.parametrize("seed", range(60))
def test_every_step_finds_its_own_prefix_in_its_pages_whatever_waits_or_is_evicted(seed, monkeypatch):
    rng, previous, contents = random.Random(seed), None, {}
    monkeypatch.setattr(scheduler, "_HEADROOM", rng.choice([0, 4, 128]))
    contexts = [tuple(rng.choices([1, 1, 2], k=rng.randint(1, 9))) for _ in range(4)] * 3
    for _ in range(3):
        limits = [rng.randint(1, 14) for _ in contexts]
        sizes = rng.choice([1, 3, 16]), rng.choice([5, 25, 60, 10_000]), rng.choice([2, 3, 5, 99, 100])
        planner = run(contexts, limits, previous, contents, *sizes)
        expected = []
        for row, (ids, limit) in enumerate(zip(contexts, limits, strict=True)):
            new = ()
            while len(new) < limit and 0 not in new:
                new += (next_token(row, ids + new),)
            expected.append(new)
        assert planner.completions() == expected
        assert 0 not in contents
        held = {page for pages, count in zip(planner._table, planner._num_pages, strict=True) for page in pages[:count]}
        assert planner.pool.num_held == len(held)
        previous = planner if held else None
        contexts = [ids + new + (2,) * rng.randint(0, 2) for ids, new in zip(contexts, expected, strict=True)]


def test_the_cache_holds_each_prompt_and_each_live_token_about_once():
    assert 1 <= sampler_counts.held_over_needed() <= 1.15


@pytest.mark.parametrize(
    ("architecture", "as_on_a_gpu"), [("llama", False), ("gemma3_text", True), ("qwen3_5_text", True)]
)
def test_a_batch_ten_times_larger_than_the_cache_gives_the_same_tokens(architecture, as_on_a_gpu, monkeypatch):
    model, rng = shrunk(architecture, **({"num_hidden_layers": 1} if architecture == "llama" else {})), random.Random(0)
    num_prompts = 5 if as_on_a_gpu else 10
    prompts = [prompt for _ in range(num_prompts) for prompt in [tuple(rng.choices(range(2, 100), k=20))] * 4]
    settings = settings_of(model, do_sample=True, max_new_tokens=70 if as_on_a_gpu else 24, eos_token_id=[1])
    expected = tokens_of(Sampler(model).sample(prompts, settings, key=1))
    max_pages = (num_prompts * 19 + sum(map(len, expected))) // 10
    if as_on_a_gpu:
        traced_steps.install(monkeypatch, batch_sizes=(4,))
    monkeypatch.setattr(scheduler, "_HEADROOM", 0)  # so that running rows are evicted too
    sizes, resize = [], kv_cache.KVCache.resize
    monkeypatch.setattr(kv_cache.KVCache, "resize", lambda self, size: sizes.append(size) or resize(self, size))
    starts, plan = [], Scheduler.plan
    monkeypatch.setattr(Scheduler, "plan", lambda *args: starts.extend((chunk := plan(*args)).starts) or chunk)
    samples = Sampler(model, max_pages).sample(prompts, settings, key=1)
    assert tokens_of(samples) == expected
    assert max(sizes) <= max_pages + 1
    assert len(starts) > len(prompts)
    assert_all_are_the_models(samples[::5], model, prompts[::5])


def test_the_cache_takes_only_its_share_of_the_free_memory(monkeypatch):
    model, prompts = shrunk("llama"), [(5, 9, 20)] * 12
    settings = settings_of(model, do_sample=True, max_new_tokens=10, eos_token_id=[])
    sampler, sizes, resize = Sampler(model), [], kv_cache.KVCache.resize
    expected = sampler.sample(prompts, settings, key=1)
    monkeypatch.setattr(
        "trl_ext.fast.sampler.free_memory", lambda _: (90 - sampler._cache.num_pages) * sampler._cache.bytes_per_page
    )
    monkeypatch.setattr(kv_cache.KVCache, "resize", lambda self, size: sizes.append(size) or resize(self, size))
    assert tokens_of(sampler.sample(prompts, settings, key=1)) == tokens_of(expected)
    assert 30 < max(sizes) <= 46
    for turn in range(3):  # a kept cache does not take another share of what is left
        sampler.sample([(turn + 2, *prompt) for prompt in prompts], settings, key=1, keep_cache=True)
    assert max(sizes) <= 46
