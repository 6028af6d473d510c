"""Checkpoints and run folders that earlier releases stored still open, whole."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from trl_ext import GRPOConfig
from trl_ext.checkpoint import state
from trl_ext.checkpoint.serialization import StateDecoder
from trl_ext.cli import main
from trl_ext.jobs import job
from trl_ext.pipeline import hooks
from trl_ext.pipeline.hooks import implemented_hooks
from trl_ext.recipe import loader
from trl_ext.runs.folder import find_arms
from trl_ext.testing import relative_error, weights

FROZEN = Path(__file__).parents[1] / "frozen"
RECIPES = sorted(FROZEN.glob("*/*.yaml"))
RELEASES = [recipe.parent for recipe in RECIPES if recipe.stem == "stateful"]


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    return lambda release: monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_old_checkpoint_resumes_to_the_weights_that_it_reached_then(recipe, copy_of):
    """The step after it reuses the saved batch, so no draw that a later release may change comes into it."""
    copy_of(recipe.parent)
    saved = f"{recipe.stem}/checkpoint-5"
    assert main(["train", recipe.name, "--output_dir", "again", "--resume_from_checkpoint", saved]) == 0
    start, then, now = (weights(AutoModelForCausalLM.from_pretrained(path)) for path in (saved, recipe.stem, "again"))
    assert relative_error(now - start, then - start) < 1e-3


def test_stored_training_arguments_still_unpickle():
    """Only a run with one rollout for each prompt stores our own config class, and it does so by module name."""
    args = torch.load(FROZEN / "0.3-one-rollout/single/checkpoint-5/training_args.bin", weights_only=False)
    assert (type(args), args.num_generations) == (GRPOConfig, 1)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def test_every_plugins_old_state_loads_whole(tmp_path):
    loaded = set()
    for recipe in RECIPES:
        folder = recipe.with_suffix("") / "checkpoint-5"
        pipeline = job.prepare_job(loader.read_recipe(str(recipe)) | {"output_dir": str(tmp_path)}).pipeline
        pipeline.services = SimpleNamespace(propagate_errors=nullcontext)
        state.load_state(folder, pipeline)
        decoder = StateDecoder(folder / "trl_ext" / "state")
        assert pipeline.registry.plugins.keys() == decoder.document.get("plugins", {}).keys()
        for name, entry in decoder.document.get("plugins", {}).items():
            if "state" not in entry:
                continue
            decoder.fallback_module = type(pipeline.registry.plugins[name]).__module__
            loaded.add(name)
            if entry["version"] == pipeline.registry.plugins[name].state_version:  # a migration needs a test of its own
                assert plain(pipeline.registry.plugins[name].state_dict()) == plain(decoder.decode(entry["state"]))
    known = hooks.installed_plugins()
    assert loaded >= {
        name for name in known.names if "state_dict" in implemented_hooks(hooks.load_plugin_class(name, known))
    }


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_old_run_folders_are_read_reported_and_evaluated(release, copy_of, capsys):
    copy_of(release)
    found = {arm.name: arm.runs[0] for arm in find_arms(["."])}
    assert set(found) == {recipe.stem for recipe in release.glob("*.yaml")}
    assert all(list(run.series["held_out/pass@1"]) == [0, 6] for run in found.values())
    assert found["stateful"].groups
    assert main(["report", "."]) == 0
    assert "kl-cov/tokens_held" in Path("report.html").read_text(encoding="utf-8")
    capsys.readouterr()
    assert main(["eval", "stateful", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["overall"]["prompts"] == 6
