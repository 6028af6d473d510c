"""Recipes that were written for `trl grpo`, now or some versions ago."""

import re

import pytest
import trl
from jsonschema import Draft202012Validator

from trl_ext import UsageError
from trl_ext.cli import main
from trl_ext.jobs import job
from trl_ext.recipe import loader, parsing, schema, validation
from trl_ext.recipe.validation import build_json_schema

BASE = "model_name_or_path: none\ndataset_name: none\nreward_funcs: [math_answer]\nuse_cpu: true\nbf16: false\n"


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "recipe.yaml").write_text(BASE + text)
        return str(tmp_path / "recipe.yaml")

    return write


@pytest.fixture(scope="module")
def validator():
    return Draft202012Validator(build_json_schema())


@pytest.mark.parametrize(
    ("text", "successor"),
    [
        ("torch_dtype: bfloat16", "`dtype`"),
        ("max_prompt_length: 512", "filter long prompts"),
        ("use_liger_loss: true", "`use_liger_kernel`"),
        ("vllm_max_model_len: 4096", "`vllm_max_model_length`"),
        ("warmup_ratio: 0.1", "`warmup_steps`"),
        ("evaluation_strategy: steps", "`eval_strategy`"),
        ("no_cuda: true", "`use_cpu`"),
        ("save_safetensors: true", "Remove it"),
    ],
)
def test_a_retired_key_is_named_with_its_successor(written, capsys, text, successor):
    assert main(["check", written(text), "--offline"]) == 2
    message = capsys.readouterr().err
    assert f"`{text.partition(':')[0]}` was retired" in message
    assert successor in message


def test_one_message_names_every_bad_key_plugin_option_and_reward():
    values = {
        "warmup_ratio": 0.1,
        "learning_rte": 1,
        "seed": "many",
        "temperature": 0,
        "loss_type": "dappo",
        "optim": "adamx",
        "lr_scheduler_type": "cosinus",
        "dataset_encoding": "ansi-ish",
        "max_steps": "never",
        "num_train_epochs": 0,
        "fast": {"warp": False},
        "plugins": [
            "vadee",
            {"clip-cov": {"ratoi": 1, "lower": "low"}},
            {"critique": {"critic": {"type": "endpoint"}}},
        ],
        "reward_funcs": ["format", "exact_answer", "tag_count"],
    }
    with pytest.raises(UsageError) as refusal:
        validation.validate_recipe(values)
    names = (
        "warmup_ratio learning_rte seed temperature dappo ansi-ish max_steps warp vadee ratoi lower format tag_count"
    )
    for name in (*names.split(), "base_url", "model", "adamx", "cosinus"):
        assert re.search(rf"[`']{name}[`']", str(refusal.value)), name
    assert str(refusal.value).count("`max_steps`") == 1


def test_a_retired_key_among_the_models_options_is_named(written, caplog):
    assert main(["check", written("model_init_kwargs: {torch_dtype: bfloat16}"), "--offline"]) == 0
    assert "`torch_dtype` in model_init_kwargs is retired" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "fsdp: true",
        "fsdp: false",
        "fsdp: [full_shard, auto_wrap]",
        "deepspeed: false",
        "hub_token: true",
        "trackio_static_space_id: false",
        "lora_alpha: 0.5",
        "min_p: 1.0",
        "top_entropy_quantile: 0.0",
        "chat_template_kwargs: {enable_thinking: off, effort: 'off'}",
        "activation_checkpointing_kwargs: {use_reentrant: no}",
    ],
)
def test_a_value_means_what_it_does_to_trl(written, validator, text):
    path, key = written(text), text.partition(":")[0]
    theirs = trl.TrlParser(schema.SECTIONS[1:]).parse_args_and_config(["--config", path])
    ours = job.prepare_job(loader.read_recipe(path), offline=True)
    (expected,) = (getattr(section, key) for section in theirs if hasattr(section, key))
    assert getattr(ours.args if hasattr(ours.args, key) else ours.model_args, key) == expected
    validator.validate(parsing.parse_yaml(text, ""))


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("top_k: null\ntop_p: null\nmax_grad_norm: null", [], {"top_k": 0, "top_p": 1.0, "max_grad_norm": 0.0}),
        ("top_k: -1\nuse_bias_correction_kl: null", [], {"top_k": 0, "use_bias_correction_kl": False}),
        ("save_steps:\ndebug:\ndatasets:\nscale_rewards: off", [], {"save_steps": 500, "scale_rewards": "none"}),
        ("max_steps: 5\nnum_train_epochs: -1", [], {"max_steps": 5}),
        ("shuffle_dataset: true", ["--no-shuffle-dataset", "--fsdp"], {"shuffle_dataset": False, "fsdp": True}),
    ],
)
def test_other_ways_to_switch_something_off(written, validator, text, flags, expected):
    args = job.prepare_job(loader.read_recipe(written(text), flags), offline=True).args
    assert {key: getattr(args, key) for key in expected} == expected
    validator.validate(parsing.parse_yaml(text, ""))


@pytest.mark.parametrize("key", ["learning_rate", "loss_type", "prompt_column"])
def test_a_key_that_a_run_needs_cannot_be_empty(written, validator, key):
    assert main(["check", written(f"{key}:"), "--offline"]) == 2
    assert not validator.is_valid({key: None})
