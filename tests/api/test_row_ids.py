"""`Rollout.id`."""

from tests.helpers.inline_plugins import plugin
from trl_ext.testing import make_trainer


def test_rows_with_the_same_tokens_have_ids_of_their_own_in_every_batch():
    rows = []

    def edit_groups(self, groups, run):
        rows.extend([*groups[0].rollouts, run.rollout_from_text(groups[0].prompt, "yes")])
        return groups

    script = {"a?": ["yes", "yes", "no", "no"]}
    make_trainer(["a?"], script, plugins=[plugin(edit_groups=edit_groups)], max_steps=2).train()
    assert len({row.id for row in rows} - {None}) == len(rows) == 10

    first, twin = rows[:2]
    assert first == twin
    assert first.replace(reward=5.0, mask=(0,) * len(first.mask)).id == first.id
    assert first.replace(completion_ids=first.completion_ids[::-1], text="sey").id is None
