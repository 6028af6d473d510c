"""Every installed plugin on episodes and on images, as the table of methods says."""

import re
from pathlib import Path

import pytest

from tests.helpers.plugin_options import (
    DRIFTING,
    EVERY_THIRD,
    FOR_EPISODES,
    NAMES,
    ON_EPISODES,
    ON_IMAGES,
    OPTIONS,
    REFUSED_ON_EPISODES,
    ROOMY,
)
from trl_ext import UsageError
from trl_ext.testing import Recorder, tiny_image, weight_update, weights
from trl_ext.testing.advisories import Advisories
from trl_ext.testing.agents import tool_calling_model
from trl_ext.testing.short_runs import ROWS, make_short_run

QUOTES_NO_RESULT = {"text2grad": {"critic": {"type": "template", "template": '{{"good_spans": ["add"]}}'}}}
LONGER = {"spear": {"max_steps": 14}}
IMAGE_TOKEN = 103


def table():
    """For each plugin, the cells of its row by their headings."""
    lines = (Path(__file__).parents[2] / "docs" / "methods.md").read_text(encoding="utf-8").splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines if line.startswith("|"))
    return {re.search(r"`(.*?)`", row[1])[1]: dict(zip(headings, row, strict=True)) for row in rows}


@pytest.mark.parametrize("name", sorted(REFUSED_ON_EPISODES))
def test_it_is_refused_on_episodes_with_the_tables_reason(name):
    with pytest.raises(UsageError, match=f"'{name}' does not work with tools or environments") as refusal:
        make_short_run([{name: OPTIONS.get(name)}], episodes=True)
    assert table()[name]["on episodes"].removeprefix("no: ") in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(NAMES) - REFUSED_ON_EPISODES))
def test_it_acts_on_episodes_and_their_tools_results_count_for_nothing(name):
    trainers = []

    def build(plugins, **settings):
        trainers.append(make_short_run(plugins, **settings | (LONGER | DRIFTING).get(name, {})))
        return trainers[-1]

    assert Advisories({name: (OPTIONS | ON_EPISODES | QUOTES_NO_RESULT).get(name)}, build).tool_results() is None
    assert not trainers[-1].outcomes[0].idle_reason
    assert not weights(trainers[-1].model).equal(weights(tool_calling_model()))
    assert table()[name]["on episodes"] == "yes"


@pytest.mark.parametrize("name", EVERY_THIRD)
def test_it_trains_each_row_with_the_image_of_its_prompt(name):
    rows, recorder = [row | {"image": tiny_image(i)} for i, row in enumerate(ROWS)], Recorder()
    settings = {"max_steps": 6} | LONGER.get(name, {}) | ROOMY.get(name, {})
    trainer = make_short_run([{name: (OPTIONS | ON_IMAGES).get(name)}, recorder], rows, **settings)
    if name == "partial-rollouts":
        with pytest.raises(UsageError, match="reads no images"):
            trainer.train()
        return
    update = weight_update(trainer)
    assert update.isfinite().all()
    assert update.any()
    assert name in FOR_EPISODES or not trainer.outcomes[0].idle_reason
    for group in (group for batch in trainer.plugins["recorder"].trained for group in batch):
        for row in group.rollouts:
            assert row.images == ((group.prompt_id, 0),)
            assert row.prompt_ids.count(IMAGE_TOKEN) == 4
    assert table()[name]["on images"] == "yes"
