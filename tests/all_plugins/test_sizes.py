"""Sizes at which a plugin would not do what it says: it works there, or says so at the start."""

import numpy as np
import pytest

from trl_ext.testing import FakeRun, make_group, make_trainer, weight_update
from trl_ext.trainer import get_session
from trl_ext_curriculum.vade import Vade


@pytest.mark.parametrize("plugin", ["vcrl", {"dynamic-sampling": {"max_rounds": 1}}], ids=str)
def test_a_step_without_rows_leaves_the_weights_to_neither_momentum_nor_decay(plugin, caplog):
    def update(steps):
        script = lambda prompt, sample, visit: "y" if sample < 2 and not visit else "n"  # noqa: E731
        settings = {"optim": "adamw_torch", "weight_decay": 0.1, "max_steps": steps}
        return weight_update(make_trainer(["a", "b"], script, plugins=[plugin], **settings))

    assert update(1).any()
    assert update(3).equal(update(1))
    assert "At step 1" in caplog.text
    assert "dropped every group" in caplog.text


@pytest.mark.parametrize(
    ("plugin", "rows", "words"),
    [
        ("vcrl", 2, "Raise generation_batch_size, or lower `threshold`"),
        ("rise", 1, "its `share` is 100.0% instead of 12.5%"),
        ("vade", 200, "Set `max_unseen: 4`"),
        ("spear", 2, "Lower warmup_batches"),
        ("clip-cov", 2, "Raise `ratio`"),
        ({"hbpo": {"intra_weight": 1}}, 2, "`intra_weight: 0` is safe"),
    ],
)
def test_the_user_is_told_before_the_first_step(plugin, rows, words, caplog):
    make_trainer([str(i) for i in range(rows)], plugins=[plugin])
    assert words in caplog.text


@pytest.mark.parametrize(
    "plugin",
    [
        *({"vcrl": {"early_steps": 0}}, "rise", {"vade": {"max_unseen": 8}}, {"spear": {"warmup_batches": 1}}),
        *({"clip-cov": {"ratio": 0.01}}, "hbpo", {"hbpo": {"intra_weight": 1, "beta": 0.01}}),
    ],
    ids=str,
)
def test_where_the_size_suits_there_is_no_warning(plugin, caplog):
    make_trainer([str(i) for i in range(1000)], plugins=[plugin], per_device_train_batch_size=64)
    assert not caplog.text


@pytest.mark.parametrize(("rows_at_once", "share"), [(4, "100.0%"), (64, "12.5%")])
def test_rise_states_its_real_cost(rows_at_once, share):
    trainer = make_trainer([str(i) for i in range(16)], plugins=["rise"], per_device_train_batch_size=rows_at_once)
    assert share in get_session(trainer).pipeline.registry.needs["rise"].cost


def useful_share(size, **options):
    """Of 200 draws of 16, for a policy that stands still. A fifth of the prompts are solved a third of the time."""
    plugin, rng = Vade(**options), np.random.default_rng(0)
    run = FakeRun(plugin, [str(i) for i in range(size)])
    rates = np.resize([1 / 3, 0, 0, 1, 1], size)
    outcomes = [make_group([1] * k + [0] * (8 - k)).rollouts for k in range(9)]
    useful = 0
    for _ in range(200):
        ids = plugin.select_prompts(16, np.arange(size), run)
        plugin.end_step([run.group(i, outcomes[rng.binomial(8, rates[i])]) for i in ids])
        useful += sum(rates[ids] == 1 / 3)
    return useful / 3200


def test_vade_finds_the_useful_prompts_of_a_large_dataset_if_few_unseen_ones_compete():
    assert useful_share(17_000) < 0.3
    assert useful_share(17_000, max_unseen=32) > 0.6
