"""Whatever reads a checkpoint compares it with its checksums first."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from trl_ext import Frozen, GRPOTrainer, Needs, Plugin, UsageError, buffer
from trl_ext.checkpoint import manifest
from trl_ext.cli import main
from trl_ext.testing import make_trainer
from trl_ext.testing.training import starts_with_answer

MIXED = {"a": ["y", "n", "n", "n"]}
SAVING = {"save_strategy": "steps", "save_steps": 1}
DAMAGED = "model.safetensors is damaged"


def damage(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-64] + bytes(64))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    home = tmp_path_factory.mktemp("saved")
    make_trainer(MIXED, plugins=["replay"], output_dir=home, max_steps=2, **SAVING).train()
    return home


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def test_every_command_refuses_damaged_weights(recipe, run, capsys):
    path, checkpoint = recipe("eval_dataset_name: data.jsonl"), str(run / "checkpoint-2")
    assert main(["check", path, "--model_name_or_path", checkpoint]) == 0
    damage(run / "checkpoint-2/model.safetensors")
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": checkpoint}))
    for command in (
        ["eval", checkpoint, "--recipe", path],
        ["eval", "adapter", "--recipe", path],
        ["collect", checkpoint, "--recipe", path, "-o", "found.jsonl"],
        ["train", path, "--model_name_or_path", checkpoint],
        ["check", path, "--model_name_or_path", checkpoint],
        ["check", path, "--reward_model_name_or_path", checkpoint],
        ["check", path, "--plugins", f"critique: {{critic: {{type: model, model: {checkpoint}}}}}"],
        ["check", path, "--resume_from_checkpoint", checkpoint],
    ):
        assert main(command) == 2, command
        assert DAMAGED in capsys.readouterr().err


def test_the_class_refuses_a_damaged_policy_reward_model_or_teacher(run):
    checkpoint = str(run / "checkpoint-2")
    damage(run / "checkpoint-2/model.safetensors")

    class Taught(Plugin):
        def setup(self):
            return Needs(models={"teacher": Frozen(checkpoint)})

    loaded = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    for settings in ({"model": loaded}, {"reward_funcs": [starts_with_answer, checkpoint]}, {"plugins": [Taught()]}):
        with pytest.raises(UsageError, match=DAMAGED):
            make_trainer(["a"], **settings)
    with pytest.raises(UsageError, match=DAMAGED):
        make_trainer(["a"], trainer_class=lambda _, **given: GRPOTrainer(checkpoint, **given))


def test_a_damaged_best_checkpoint_is_not_loaded_at_the_end(tmp_path):
    class Damages(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            damage(Path(state.best_model_checkpoint, "model.safetensors"))

    rows = make_trainer(MIXED).train_dataset
    settings = {"eval_dataset": rows, "eval_strategy": "steps", "load_best_model_at_end": True} | SAVING
    trainer = make_trainer(MIXED, output_dir=str(tmp_path), callbacks=[Damages()], **settings)
    with pytest.raises(UsageError, match=DAMAGED):
        trainer.train()


def test_a_model_needs_its_own_files_and_no_others(run):
    checkpoint = run / "checkpoint-2"
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json", "training_args.bin"):
        (checkpoint / name).unlink()
    shutil.rmtree(checkpoint / "trl_ext")
    manifest.verify_model(checkpoint)
    damage(checkpoint / "tokenizer.json")
    with pytest.raises(UsageError, match=r"tokenizer\.json is damaged"):
        manifest.verify_model(checkpoint)


def test_a_checkpoint_whose_saving_was_cut_short_is_not_read(run):
    (run / "checkpoint-2" / manifest.MANIFEST_NAME).unlink()
    assert buffer.find_earlier_checkpoint(str(run)) == run / "checkpoint-1"
    for read in (manifest.verify_model, lambda folder: buffer.read_earlier_rollouts(folder, {})):
        with pytest.raises(UsageError, match="did not finish"):
            read(str(run / "checkpoint-2"))
