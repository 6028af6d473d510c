"""What must hold for every installed plugin, and for every pair of them."""

import functools
import itertools
import os
import random
import runpy
from pathlib import Path

import pytest
import torch

from trl_ext import UsageError
from trl_ext.engine.discovery import installed
from trl_ext.testing import relative_error, weight_update, weights

SCRIPT = Path(__file__).with_name("matrix.py")
trainer, SHORT = map(runpy.run_path(str(SCRIPT)).get, ("trainer", "SHORT"))
PAIRS = list(itertools.combinations(installed(), 2))
if not os.environ.get("TRL_EXT_ALL"):
    PAIRS = [("bapo", "kl-cov"), *random.Random(0).sample(PAIRS, 12)]


@functools.cache
def plain_update():
    return weight_update(trainer())


@pytest.mark.parametrize("name", installed())
def test_it_changes_the_update_and_resumes_exactly(name, tmp_path):
    whole = trainer(name, output_dir=tmp_path, save_strategy="steps", save_steps=7)
    update = weight_update(whole)
    assert update.isfinite().all()
    assert relative_error(update, plain_update()) > 1e-3
    assert not whole.outcomes[0].idle_reason
    resumed = trainer(name)
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-7")  # between the two uses of a batch
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert resumed.outcomes[0].effects == whole.outcomes[0].effects


@pytest.mark.parametrize("name", installed())
@pytest.mark.parametrize("score", [1.0, 0.0, None])
def test_it_survives_groups_that_are_all_right_all_wrong_or_unscorable(name, score):
    run = trainer(name, reward=lambda completions, **_: [score] * len(completions), max_steps=6)
    assert weight_update(run).isfinite().all()
    assert run.state.global_step == 6


@pytest.mark.parametrize("name", installed())
def test_it_works_on_a_stream_as_on_an_index_or_is_refused(name):
    try:
        streamed = trainer(name, data=lambda rows: rows.to_iterable_dataset(), max_steps=4)
    except UsageError as error:
        refusal = str(error)
    else:
        assert relative_error(weight_update(streamed), weight_update(trainer(name, max_steps=4))) < 1e-4
        return
    assert "streamed dataset" in refusal


@pytest.mark.parametrize("name", installed())
def test_it_is_refused_with_tools_environments_and_images(name):
    images = {"data": lambda rows: rows.add_column("image", [None] * len(rows))}
    for settings in ({"tools": [print]}, {"environment_factory": object}, images):
        with pytest.raises(UsageError, match=rf"\({name}\) do not work with"):
            trainer(name, **settings)


def test_two_ranks_give_the_update_of_one(tmp_path, subtests, on_two_ranks):
    on_two_ranks(SCRIPT, tmp_path)
    first, second = (torch.load(tmp_path / rank) for rank in "01")
    for name in installed():
        with subtests.test(name):
            assert torch.equal(first[name], second[name])
            assert relative_error(first[name], weight_update(trainer(name, max_steps=SHORT))) < 1e-4


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_a_pair_trains_in_either_order_or_is_refused_with_both_names(pair):
    for names in (pair, pair[::-1]):
        try:
            run = trainer(*names, max_steps=SHORT)
        except UsageError as error:
            refusal = str(error)
        else:
            assert weight_update(run).isfinite().all()
            continue
        assert all(repr(name) in refusal for name in pair)
