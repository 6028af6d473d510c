"""A list of plugins: its order, what is refused before the model loads, and what it imports."""

import subprocess
import sys

import pytest

from tests.helpers.inline_plugins import ROLLOUTS, each_rollout, plugin, trainer_with
from trl_ext import Needs, UsageError
from trl_ext.testing import Recorder, make_trainer
from trl_ext_guidance.tempsamp import TempSamp


def test_chained_hooks_run_in_recipe_order():
    add = plugin("add", shape_advantages=each_rollout(lambda r: r.replace(advantage=r.advantage + 1)))
    double = plugin("double", shape_advantages=each_rollout(lambda r: r.scaled(2)))
    recorder = Recorder()
    trainer_with(add, double, recorder, scale_rewards="none").train()
    assert [rollout.advantage for rollout in recorder.trained[0][0].rollouts] == [3, 1, 1, 3]


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ([plugin(edit_group=lambda self: None)], "Did you mean 'edit_groups'"),
        ([plugin(edit_groups=lambda self, batch: None)], "batch"),
        ([plugin(state_dict=lambda self: {})], "load_state_dict"),
        (["vade", plugin(select_prompts=lambda self: [])], "'vade' and 'mine' clash"),
        ([plugin(setup=lambda self: Needs(conflicts=("vade",))), "vade"], "'mine' and 'vade' clash"),
        ([plugin(setup=lambda self: Needs(conflicts=("select_prompts",))), "vade"], "'mine' and 'vade' clash"),
        (["vade", plugin(setup=lambda self: Needs(before=("end_step",)))], "List 'mine' first"),
        ([plugin(setup=lambda self: Needs(after=("vade",))), "vade"], "List 'vade' first"),
        ([plugin(setup=lambda self: Needs(after=("vade",), before=("vade",))), "vade"], "each must come before"),
        ([plugin(setup=lambda self: Needs(unused_hooks=("objective",)))], "no such hook"),
        ([plugin(setup=lambda self: Needs(after=("edit_group",)))], "Did you mean 'edit_groups'"),
        (["edge-correction", TempSamp()], "List 'tempsamp' first"),
        (["rloo", "nft"], "only one plugin can implement estimate_advantages"),
        (["vade", {"vade": {}}], "twice"),
        (["clipcov"], "Did you mean 'clip-cov'"),
        ([{"clip-cov": {"ration": 1}}], "Did you mean 'ratio'"),
        ([{"clip-cov": {"ratio": 2}}], "'ratio' is 2"),
        ([{"clip-cov": {"lower": 6}}], "below upper"),
        ([{"clip-cov": None, "ratio": 0.1}], "indent"),
    ],
)
def test_a_bad_plugin_list_is_refused_before_the_model_loads(plugins, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(list(ROLLOUTS), model="no/such-model", plugins=plugins)


def test_only_the_named_plugins_are_imported_and_they_do_not_import_trl():
    code = "import sys; from trl_ext.pipeline import hooks; hooks.resolve_plugins(['vade']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in modules if name.startswith("trl_ext_") and "." in name] == ["trl_ext_curriculum.vade"]
    assert "trl" not in modules
