"""What is logged describes the rows, however they were drawn."""

import statistics

import pandas as pd
import pytest

from trl_ext import Plugin
from trl_ext.testing import make_trainer

SCRIPT = {"a": ["yes", "no", "n", "n" * 20], "b": ["n"] * 4, "c": ["y", "yy", "yyyyy", "no"]}


class DrawsOneMore(Plugin):
    def edit_groups(self, groups, run):
        return groups + run.draw(1)


def test_draws_of_different_sizes_are_logged_as_one_draw_of_their_rows_would_be():
    def reward(completions, log_metric, **_):
        log_metric("characters", statistics.fmean(map(len, completions)))
        return [float(text[0] == "y") for text in completions]

    trainers = [
        make_trainer(SCRIPT, plugins=[DrawsOneMore()], reward_funcs=reward),
        make_trainer(SCRIPT, per_device_train_batch_size=12, fast=False, reward_funcs=reward),
    ]
    for trainer in trainers:
        trainer.train()
    ours, trls = (trainer.state.log_history[0] for trainer in trainers)
    names = [name for name in trls if name.startswith(("reward", "completions/", "frac_", "num_tokens", "characters"))]
    assert len(names) >= 14
    assert {name: ours[name] for name in names} == pytest.approx({name: trls[name] for name in names})
    assert ours["reward"] == pytest.approx(4 / 12)


@pytest.mark.parametrize(("plugin", "expected"), [("rloo", [0, 1, 2, 3]), ("luffy", [-1, 1, 2, 3])])
def test_identical_completions_keep_their_own_extra_columns(plugin, expected, tmp_path):
    def reward(completions, log_extra, **_):
        log_extra("place", list(range(len(completions))))
        return [0.0] * len(completions)

    rows, settings = [{"prompt": "b", "solution": "y"}], {"log_completions": True, "output_dir": str(tmp_path)}
    make_trainer(rows, SCRIPT, plugins=[plugin], reward_funcs=reward, **settings).train()
    assert list(pd.read_parquet(tmp_path / "completions" / "completions_00001.parquet")["place"].fillna(-1)) == expected


def test_a_second_train_counts_afresh():
    trainer = make_trainer(SCRIPT, plugins=["rloo"])
    for _ in range(2):
        trainer.train()
        assert trainer.outcomes[0].effects == {"rows_estimated": 4}


HALF_FLAT = {"a": ["yes", "no", "nay", "y"], "b": ["n" * 11, "n" * 9, "n" * 10, "n" * 8]}
CLIPPING = {"max_steps": 2, "num_iterations": 2, "learning_rate": 0.5, "epsilon": 0.01, "epsilon_high": 0.01}


@pytest.mark.parametrize(
    "settings",
    [{}, {"importance_sampling_level": "sequence"}, {"loss_type": "cispo", "epsilon_high": 1.01}, {"logging_steps": 2}],
    ids=["token", "sequence", "cispo", "two steps"],
)
def test_dead_rows_join_the_denominator_of_the_clip_ratios(settings):
    trainers = [make_trainer(HALF_FLAT, fast=fast, **CLIPPING | settings) for fast in (True, False)]
    for trainer in trainers:
        trainer.train()
    ours, trls = (trainer.state.log_history[-2] for trainer in trainers)
    expected = {name: value for name, value in trls.items() if "clip_ratio" in name}
    assert max(expected.values()) > 0.05
    assert {name: ours[name] for name in expected} == pytest.approx(expected)


def test_a_step_of_only_dead_rows_counts_as_unclipped(logged):
    trainer = make_trainer(["b"], HALF_FLAT)
    trainer.train()
    assert logged(trainer, "clip_ratio/region_mean") == [0]
    assert logged(trainer, "entropy/trained") == []


def test_the_entropy_of_fewer_rows_than_were_sampled_has_another_name(logged):
    """A scripted model has its own `generate`, so the group sampler records nothing."""
    whole, live, ours = (
        make_trainer(p, HALF_FLAT, fast=fast) for p, fast in ((["a", "b"], False), (["a"], False), (["a", "b"], True))
    )
    unedited, edited = (make_trainer(HALF_FLAT, plugins=[p], fast=False) for p in ("rloo", "d3s"))
    for trainer in (whole, live, ours, unedited, edited):
        trainer.train()
    assert logged(ours, "entropy") == logged(edited, "entropy") == []
    assert logged(ours, "entropy/trained") == pytest.approx(logged(live, "entropy"))
    assert logged(unedited, "entropy") == pytest.approx(logged(whole, "entropy"))


def test_the_kl_of_regrouped_passes_is_the_mean_over_their_tokens(logged):
    settings = {"beta": 0.1, "max_steps": 2, "learning_rate": 0.5}
    whole = make_trainer(HALF_FLAT, fast=False, **settings)
    cut = make_trainer(HALF_FLAT, per_device_train_batch_size=2, gradient_accumulation_steps=4, **settings)
    for trainer in (whole, cut):
        trainer.train()
    assert logged(cut, "kl")[1] == pytest.approx(logged(whole, "kl")[1], rel=1e-4)
