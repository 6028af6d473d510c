"""What must hold for every installed plugin, and for every pair of them."""

import itertools
import random

import datasets
import pytest

from trl_ext import UsageError
from trl_ext.engine.discovery import installed
from trl_ext.testing import check_plugin, relative_error, weight_update
from trl_ext.testing.conformance import ROWS, short_run

NAMES = installed().names
OPTIONS = {  # only where a default assumes a far longer run
    "replay": {"min_cache_to_replay": 4},
    "spear": {"replay_size": 2, "warmup_batches": 4},
    "clip-cov": {"ratio": 0.05, "lower": 0.1},
    "edge-correction": {"max_tokens": 3, "interjection": "!"},
    "rltf": {
        "critic": {"type": "policy", "max_tokens": 3, "request": "{response}?"},
        "template": "{question}{critique}",
    },
    "critique": {"template": "{question}{response}{critique}", "critique_type": "simple"},
    "golf": {"template": "{question}{failures}", "failure_template": "{response}"},
    "bapo": {"positive_share": 0.6},
    "hbpo": {"budgets": [2, 3], "prefix": "{budget}"},
    "a-star-po": {"samples": 2},
    "tba": {"initial_beta": 4, "final_beta": 2, "slope_steps": 8, "recent_share": 0.5},
    "rec": {"clip_mode": "ring", "drop": True},
    "expo": {"template": "{question}{answer}", "answer_template": "{answer}"},
    "rise": {"template": "{response}?"},
    "text2grad": {"critic": {"type": "template", "template": '{{"good_spans": ["{response}"]}}'}},
    "clpo": {"hard_template": "{question}", "medium_template": "{question}"},
}


def pytest_generate_tests(metafunc):
    if "pair" in metafunc.fixturenames:
        pairs = list(itertools.combinations(NAMES, 2))
        if not metafunc.config.getoption("all"):
            pairs = [("bapo", "kl-cov"), *random.Random(0).sample(pairs, 12)]
        metafunc.parametrize("pair", pairs, ids="+".join)


def trainer(*names, **settings):
    return short_run([{name: OPTIONS.get(name)} for name in names], **settings)


@pytest.mark.parametrize("name", NAMES)
def test_it_conforms(name):
    settings = {"scale_rewards": "none"} if name == "max-at-k" else {}  # the rewards are 0 or 1
    check_plugin({name: OPTIONS.get(name)}, **settings)


@pytest.mark.parametrize("plugin", [{"max-at-k": {"max_drift": 0.3}}, {"nft": {"level": "sequence"}}], ids=str)
def test_another_mode_conforms(plugin):
    check_plugin(plugin)


@pytest.mark.parametrize("name", NAMES)
def test_it_works_on_a_stream_as_on_an_index_or_is_refused(name):
    try:
        streamed = trainer(name, prompts=datasets.Dataset.from_list(ROWS).to_iterable_dataset(), max_steps=4)
    except UsageError as error:
        refusal = str(error)
    else:
        assert relative_error(weight_update(streamed), weight_update(trainer(name, max_steps=4))) < 1e-4
        return
    assert "streamed dataset" in refusal


@pytest.mark.parametrize("name", NAMES)
def test_it_is_refused_with_tools_environments_and_images(name):
    images = {"prompts": [row | {"image": None} for row in ROWS]}
    for settings in ({"tools": [print]}, {"environment_factory": object}, images):
        with pytest.raises(UsageError, match=rf"\({name}\) do not work with"):
            trainer(name, **settings)


def test_marking_its_rows_does_not_keep_tba_from_plugins_that_shape_rewards():
    for names in (("tba", "tempsamp"), ("tba", "hbpo")):
        assert weight_update(trainer(*names, max_steps=4)).any()


def test_a_pair_trains_in_either_order_or_is_refused_with_both_names(pair):
    for names in (pair, pair[::-1]):
        try:
            run = trainer(*names, max_steps=8)
        except UsageError as error:
            refusal = str(error)
        else:
            assert weight_update(run).isfinite().all()
            continue
        assert all(repr(name) in refusal for name in pair)
