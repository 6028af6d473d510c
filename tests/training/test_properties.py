"""Random batches and sets of plugins, through the real trainer."""

import zlib
from collections import Counter

import datasets
from hypothesis import given, settings
from hypothesis import strategies as st

from trl_ext import Needs, Plugin
from trl_ext.testing import Recorder, make_trainer, weight_update

PLUGINS = {  # in an order that all of them accept
    "vcrl": {"threshold": 0.3},
    "replay": {"min_cache_to_replay": 2},
    "arpo": {},
    "rlep": {},
    "luffy": {},
    "ahpo": {},
    "critique": {"template": "{question}{response}{critique}", "critique_type": "simple"},
    "dynamic-sampling": {"max_rounds": 2},
    "edge-advantage": {},
    "dcpo": {},
    "clip-cov": {"ratio": 0.1, "lower": 0.05},
}
runs = st.fixed_dictionaries(
    {
        "salt": st.integers(0, 999),
        "group": st.integers(2, 5),
        "prompts": st.integers(1, 3),
        "plugins": st.sets(st.sampled_from(list(PLUGINS)), max_size=4),
        "loss_type": st.sampled_from(["grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]),  # all but bnpo
        "fast": st.booleans(),
    }
)
seeded = settings(max_examples=12, derandomize=True, deadline=None, database=None)


def trainer_for(run, rows_at_once, *watchers, **more):
    def chance(*parts):
        return zlib.crc32(repr((run["salt"], *parts)).encode())

    def script(prompt, sample, visit):
        return "abcdefg"[: chance(prompt, sample, visit) % 7] + str(chance(visit, sample, prompt) % 10)

    def reward(prompts, completions, **_):
        return [[0.0, 0.0, 1.0, 1.0, 0.3, None][chance(*pair) % 6] for pair in zip(prompts, completions, strict=True)]

    class Thins(Plugin):
        """Leaves groups of any size."""

        def edit_groups(self, groups):
            return [g.with_rollouts([r for i, r in enumerate(g.rollouts) if chance(g.prompt, i) % 5]) for g in groups]

    rows = run["group"] * run["prompts"]
    data = datasets.Dataset.from_list([{"prompt": "q" * i + "?", "solution": f"s{i}"} for i in range(4)])
    defaults = {
        "plugins": [*({name: PLUGINS[name]} for name in PLUGINS if name in run["plugins"]), Thins(), *watchers],
        "reward_funcs": reward,
        "num_generations": run["group"],
        "per_device_train_batch_size": rows_at_once,
        "gradient_accumulation_steps": rows // rows_at_once,
        "max_steps": 3,
        "learning_rate": 0.01,
    }
    return make_trainer(data, script, loss_type=run["loss_type"], fast=run["fast"], **(defaults | more))


@seeded
@given(runs, st.integers(1, 2), st.booleans())
def test_every_live_row_is_trained_once_in_each_iteration(run, iterations, in_several_steps):
    seen, recorder = Counter(), Recorder()

    class Counts(Plugin):
        def setup(self):
            return Needs(token_scope="row")

        def token_weights(self, tokens, run):
            seen.update((len(recorder.trained) - 1, run._host.clock.iteration, row) for row in tokens.rows.tolist())
            return tokens.mask.float()

    steps = run["group"] if in_several_steps else 1
    cut = {"steps_per_generation": run["group"], "gradient_accumulation_steps": run["group"] // steps}
    cut |= {"num_iterations": iterations, "max_steps": 2 * steps * iterations}
    trainer_for(run, run["prompts"], Counts(), recorder, **cut).train()
    expected = [
        (batch, iteration, i)
        for batch, groups in enumerate(recorder.trained)
        for i, row in enumerate(row for group in groups for row in group.rollouts)
        for iteration in range(iterations)
        if row.has_advantage or row.objective or not run["fast"]
    ]
    assert len(recorder.trained) == 2
    assert seen == Counter(expected)


@seeded
@given(runs, st.sampled_from(["one", "group", "prompts"]))
def test_the_update_does_not_depend_on_the_micro_batches(run, size):
    whole = weight_update(trainer_for(run, run["group"] * run["prompts"]))
    cut = weight_update(trainer_for(run, run.get(size, 1)))
    assert (cut - whole).norm() <= 1e-4 * whole.norm()
