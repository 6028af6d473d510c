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
