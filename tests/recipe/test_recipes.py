"""The command line, from a recipe to a saved model."""

import json
import socket
import subprocess
import sys

import peft
import pytest
import torch
import transformers
import trl

from trl_ext.cli import main
from trl_ext.jobs import job
from trl_ext.pipeline.hooks import installed_plugins
from trl_ext.recipe import launch, loader
from trl_ext.testing import relative_error, tiny_model, weights


@pytest.mark.parametrize("name", [name for name in loader.shipped_recipes() if not name.endswith("-paper")])
def test_every_shipped_recipe_passes_check(name, capsys):
    """test_paper_recipes.py checks the others."""
    assert main(["check", name, "--offline"]) == 0
    assert "valid" in capsys.readouterr().out


def test_every_plugin_has_a_recipe_and_is_listed(capsys):
    assert set(installed_plugins().names) <= set(loader.shipped_recipes())
    assert main(["plugins", "--json"]) == 0
    listed = {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)}
    assert list(listed) == list(installed_plugins().names)
    assert listed["clip-cov"]["options"]["ratio"]["default"] == 2e-4
    assert all(entry["paper"] and entry["sourcing"] for entry in listed.values())
    assert main(["plugins", "vade"]) == 0
    assert "second-hand" in capsys.readouterr().out


def test_check_says_which_plugin_acts_where(recipe, capsys):
    assert main(["check", recipe("plugins: [critique, replay, vade]")]) == 0
    words = " ".join(capsys.readouterr().out.split())
    assert "select_prompts vade edit_groups critique, replay" in words
    assert "Extra generation and passes: critique: one rewrite" in words


@pytest.mark.parametrize("quantised", [False, True])
def test_six_plugins_train_an_adapter_that_plain_peft_loads(recipe, capsys, quantised):
    text = f"""
plugins: [vade, critique, replay: {{min_cache_to_replay: 4}}, dynamic-sampling, edge-advantage, clip-cov: {{lower: 0}}]
system_prompt: Add.
use_peft: true
load_in_4bit: {quantised}
eval_dataset_name: data.jsonl
eval_accuracy: true
"""
    assert main(["train", recipe(text)]) == 0
    printed = capsys.readouterr().out
    assert "rows added" in printed
    assert "after training" in printed
    adapted = peft.PeftModel.from_pretrained(tiny_model(), "out")
    assert all(parameter.any() for name, parameter in adapted.named_parameters() if "lora_B" in name)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [pytest.param("torchrun", marks=pytest.mark.long), "accelerate"])
def test_a_launcher_key_starts_the_ranks(recipe, launcher):
    launch = "nproc_per_node: 2\nrdzv_backend: c10d\nrdzv_endpoint: 127.0.0.1:0\nlocal_addr: 127.0.0.1\n"
    if launcher == "accelerate":
        with socket.create_server(("127.0.0.1", 0)) as free:
            launch = f"accelerate_config: ddp\nnum_processes: 2\nmain_process_port: {free.getsockname()[1]}\n"
    path = recipe(launch + "per_device_train_batch_size: 2\nplugins: [vade]")  # a whole group only on two ranks
    subprocess.run([sys.executable, "-m", "trl_ext", "train", path], check=True, timeout=300)
    assert relative_error(weights(transformers.AutoModelForCausalLM.from_pretrained("out")), weights(tiny_model())) > 0


@pytest.mark.slow
def test_a_stock_trl_config_gives_the_weights_that_trl_gives(recipe, tmp_path):
    recipe()
    (tmp_path / "stock").mkdir()
    (tmp_path / "stock" / "train.jsonl").write_text("".join(json.dumps({"prompt": f"{i}+"}) + "\n" for i in range(4)))
    (tmp_path / "stock_rewards.py").write_text((tmp_path / "project" / "rewards.py").read_text())
    config = (
        (tmp_path / "project" / "working.yaml")
        .read_text()
        .replace("data.jsonl", "stock")
        .replace("rewards.py:", "stock_rewards.")
        .replace(": model", ": project/model")
    )
    config = config.replace("prompt_column: question", "use_cpu: true\nbf16: false\nenv: {SOME_FLAG: 1}").replace(
        "no\n", "'no'\n"
    )
    (tmp_path / "stock.yaml").write_text(config)
    subprocess.run(
        [sys.executable, "-m", "trl.scripts.grpo", "--config", "stock.yaml", "--output_dir", "theirs"], check=True
    )
    assert main(["train", "stock.yaml", "--output_dir", "ours", "--fast", "false"]) == 0
    ours, theirs = (weights(transformers.AutoModelForCausalLM.from_pretrained(name)) for name in ("ours", "theirs"))
    assert torch.equal(ours, theirs)
    assert relative_error(ours, weights(tiny_model())) > 0


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("plugins: [clipcov]", "Did you mean 'clip-cov'?"),
        ("plugins: [clip-cov: {ration: 1}]", "Did you mean 'ratio'?"),
        ("plugins: [clip-cov: {ratio: -1}]", "greater than 0"),
        ("plugins: [vade, vade]", "listed twice"),
        ("plugins: [vade, rival.py:Rival]", "'vade' and 'rival' clash"),
        ("learnig_rate: 1", "Did you mean 'learning_rate'?"),
        ("beta: 0\nbeta: 1", "line 4: the key 'beta' is repeated from line 3"),
        ("temperature: 0", "must be above 0"),
        ("max_steps: many", "`max_steps` is 'many'"),
        ("loss_type: drgrpo", "Did you mean 'dr_grpo'?"),
        ("num_generations: 3", "divisible"),
        ("per_device_train_batch_size: 32", "has 4 prompts, but one batch takes 8"),
        ("reward_funcs: [math_anser]", "Did you mean 'math_answer'?"),
        ("reward_funcs: [accuracy_reward]", "needs the column 'solution', but the dataset has only"),
        ("reward_funcs: [think_format_reward]", "Set system_prompt"),
        ("nproc_per_node: 3", "has 4 prompts, but one batch takes 6"),
        ("fast: {sampler: false}", "Did you mean 'group_sampler'?"),
        ("correctness_reward: first_tokens", "Did you mean 'first_token'?"),
        ("prompt_column: questions", "Did you mean 'question'?"),
        ("dataset_name: nowhere.csv", "Cannot read nowhere.csv"),
        ("eval_accuracy: true", "Set eval_dataset_name"),
        ("eval_every: 1\neval_dataset_name: data.jsonl\neval_by: [levle]", "eval_by: Unknown column 'levle'"),
        ("eval_every: 1\neval_dataset_name: data.jsonl\neval_k: [9]", "from 1 to eval_samples (8)"),
        ("eval_every: 2.5", "a number of steps, or a fraction"),
        ("model_name_or_path: task:progressions", "tasks have only task:routes"),
        ("use_peft: true\nlora_target_modules: [nothing]", "Check lora_target_modules"),
        ("model_name_or_path: ./nowhere", "Check model_name_or_path"),
        ("resume_from_checkpoint: true", "no complete checkpoint"),
        ("plugins:\n\t- vade", "Use spaces"),
        ("plugins: [replay: {max_buffer_tokens: 1e12}]", "less than or equal to 1000000000"),
    ],
)
def test_bad_input_is_refused_in_one_message_before_weights_load(
    recipe, tmp_path, capsys, monkeypatch, command, text, message
):
    (tmp_path / "rival.py").write_text("import trl_ext\nclass Rival(trl_ext.Plugin):\n def select_prompts(self): ...")
    path = recipe(text)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *a, **k: pytest.fail("weights loaded"))
    capsys.readouterr()
    assert main([command, path]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_values_mean_the_same_in_a_recipe_its_base_and_on_the_command_line(recipe):
    path = recipe("plugins: [clip-cov: {ratio: 2e-4}]\nlog_completions: on\nscale_rewards: off\nrun_name: 007")
    flags = [
        "--beta",
        "1e-3",
        "--max-steps=5",
        "--system_prompt",
        "Say: [yes]",
        "--lora_target_modules",
        "a",
        "b",
        "--use_peft",
    ]
    ready = job.prepare_job(loader.read_recipe(path, flags), offline=True)
    args = ready.args
    assert (args.learning_rate, args.beta, args.max_steps, args.run_name) == (0.01, 0.001, 5, "007")
    assert (args.log_completions, args.scale_rewards, args.save_strategy) == (True, "none", "no")
    assert (ready.extras.system_prompt, ready.model_args.lora_target_modules, ready.model_args.use_peft) == (
        "Say: [yes]",
        ["a", "b"],
        True,
    )
    assert ready.pipeline.registry.plugins["clip-cov"].ratio == 2e-4
    assert isinstance(args, trl.GRPOConfig)


def test_the_reference_of_a_plugin_can_be_synced_without_a_kl_penalty(recipe, capsys):
    syncs = "sync_ref_model: true\nref_model_sync_steps: 1\n"
    assert main(["check", recipe(syncs)]) == 2
    assert "sync_ref_model needs a reference model" in capsys.readouterr().err
    results = []
    for text in (syncs, ""):
        assert main(["train", recipe(f"{text}plugins: [tba]\noverwrite_output_dir: true")]) == 0
        results.append(weights(transformers.AutoModelForCausalLM.from_pretrained("out")).clone())
    assert not torch.equal(*results)


def test_recipes_that_extend_each_other_are_refused(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("extends: b.yaml")
    (tmp_path / "b.yaml").write_text("extends: a.yaml")
    assert main(["check", str(tmp_path / "a.yaml")]) == 2
    assert "a.yaml -> b.yaml -> a.yaml" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(28)),
            "20,000 values",
        ),
        ("a: " + "[" * 5000 + "]" * 5000, "nests over 32 deep"),
        ("plugins: &self [*self]", "nests over 32 deep"),
        ("# padding\n" * 30_000, "over 256 KiB"),
    ],
    ids=["aliases", "nesting", "a loop", "size"],
)
def test_a_recipe_past_a_limit_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "a.yaml").write_text(text)
    assert main(["check", str(tmp_path / "a.yaml")]) == 2
    assert message in capsys.readouterr().err


def test_aliases_and_other_spellings_of_a_name_work(recipe):
    path = recipe("num_iterations: &two 2\nseed: *two\nplugins: [Clip_Cov: {ratio: 0.5}]")
    ready = job.prepare_job(loader.read_recipe(path), offline=True)
    assert (ready.args.seed, ready.pipeline.registry.plugins["clip-cov"].ratio) == (2, 0.5)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "deepspeed"])
def test_accelerate_reads_the_shipped_configurations(name):
    assert launch.split_launcher({"accelerate_config": name})[1].processes == 8


def test_help_imports_nothing_heavy():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trl_ext", "--help"], capture_output=True, text=True, check=True
    )
    assert "train" in run.stdout
    assert not {"torch", "trl", "pydantic"} & {line.split("|")[-1].strip() for line in run.stderr.splitlines()}


def test_every_shipped_recipe_has_a_name_of_its_own():
    files = {path for path in loader.shipped_recipes_folder().rglob("*.yaml") if path.parent.name != "accelerate"}
    assert set(loader.shipped_recipes().values()) == files
