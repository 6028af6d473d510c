"""The trainer against stock TRL."""

import pytest
import torch
import trl
from peft import LoraConfig

from trl_ext import Needs, Plugin
from trl_ext.testing import make_trainer, relative_error, tiny_model, tiny_tokenizer, weight_update

pytestmark = pytest.mark.self_test

LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
ROLLOUTS = {
    "one?": ["yes", "no", "nope, not so", "y"],
    "is it two": ["n", "never", "no!", "nix"],  # flat
    "3": ["yy", "?what", "negative", "y, sure"],
    "and the fourth?": ["y", "ye", "nah", "yes indeed, it is"],
}
SPLIT = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}


class Neutral(Plugin):
    """Takes every row through the per-token path, and changes nothing."""

    def setup(self):
        return Needs(token_scope="row")

    def token_weights(self, tokens):
        return torch.ones_like(tokens.logps)


def updates(*variants, model=tiny_model, **settings):
    """Stock TRL's update, and then each variant's."""
    variants = [{"trainer_class": trl.GRPOTrainer}, *variants]
    return [weight_update(make_trainer(list(ROLLOUTS), ROLLOUTS, model=model(), **settings, **v)) for v in variants]


def length(completions, **_):
    return [len(completion) / 10 for completion in completions]


def vowels(completions, **_):
    return [None if "!" in completion else float("e" in completion) for completion in completions]


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_without_plugins_or_fast_paths_the_weights_are_bit_identical(loss_type):
    settings = {"reward_funcs": length, "loss_type": loss_type, "max_steps": 3, "num_iterations": 2, **SPLIT}
    stock = weight_update(make_trainer(list(ROLLOUTS), trainer_class=trl.GRPOTrainer, **settings))
    assert stock.any()
    assert torch.equal(weight_update(make_trainer(list(ROLLOUTS), fast=False, **settings)), stock)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_fast_paths_and_a_neutral_plugin_give_trls_update(loss_type, level):
    settings = {"loss_type": loss_type, "importance_sampling_level": level, "num_iterations": 2, "max_steps": 2}
    stock, fast, neutral = updates({}, {"plugins": [Neutral()]}, **settings, **SPLIT)
    assert relative_error(fast, stock) < 1e-4
    assert relative_error(neutral, stock) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_rewards": "batch"},
        {"scale_rewards": "none", "temperature": 0.7},
        {"reward_funcs": [length, vowels], "reward_weights": [0.5, 2.0]},
        {"reward_funcs": [length, vowels], "multi_objective_aggregation": "normalize_then_sum"},
        {"mask_truncated_completions": True, "loss_type": "grpo"},
        {"entropy_coef": 0.1},
        {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0, "max_steps": 2},
        {"top_entropy_quantile": 0.4},
        {"off_policy_mask_threshold": 0.01, "num_iterations": 2, "max_steps": 2},
        {"delta": 1.3, "num_iterations": 2, "max_steps": 2},
        {"gradient_accumulation_steps": 2, "steps_per_generation": 4, "max_steps": 4},
        {"gradient_accumulation_steps": 4, "steps_per_generation": 2, "max_steps": 2},
        {"gradient_accumulation_steps": 3, "steps_per_generation": 2, "max_steps": 2},
        {"gradient_accumulation_steps": 1, "shuffle_dataset": True, "max_steps": 10, "learning_rate": 0.02},
        {"pad_to_multiple_of": 8, "activation_checkpointing": True},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_trls_settings_keep_their_meaning(settings):
    stock, fast, neutral = updates({}, {"plugins": [Neutral()]}, **(SPLIT | settings))
    assert relative_error(fast, stock) < 1e-4
    assert relative_error(neutral, stock) < 1e-4


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("bias_correction", "level"), [(False, "token"), (True, "token"), (True, "sequence")])
def test_the_kl_penalty_is_trls(tmp_path, lora, bias_correction, level):
    tiny_model().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    settings = {"beta": 0.5, "use_bias_correction_kl": bias_correction, "max_steps": 4, "num_iterations": 2}
    settings["importance_sampling_level"] = level
    if lora:
        settings["peft_config"] = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    stock, fast = updates(
        {}, model=lambda: type(tiny_model()).from_pretrained(tmp_path), learning_rate=0.02, **settings
    )
    assert relative_error(fast, stock) < 1e-4


def test_a_model_with_absolute_positions_sees_trls_padding():
    stock, fast = updates({}, model=lambda: tiny_model("gpt2"), **SPLIT)
    assert relative_error(fast, stock) < 1e-4


def test_a_step_without_live_rows_still_moves_adam():
    settings = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1}
    stock, fast = updates({}, per_device_train_batch_size=4, max_steps=2, **settings)
    assert relative_error(fast, stock) < 1e-4


def test_dead_rows_skip_the_forward_pass(logged):
    def rows_trained(**settings):
        trainer, seen = make_trainer(list(ROLLOUTS), ROLLOUTS, **SPLIT, **settings), []
        embedding = trainer.model.model.embed_tokens
        embedding.register_forward_hook(lambda module, ids, _: seen.append(len(ids[0]) * module.training))
        trainer.train()
        return sum(seen), logged(trainer, "reward")

    (plain, reward), (fast, fast_reward) = rows_trained(fast=False), rows_trained(fast={"shared_prompt": False})
    assert (plain, fast) == (16, 11)  # less the flat group and the unscorable row
    assert fast_reward == reward


def test_a_rollout_func_keeps_its_mask_and_its_fields():
    def rollout_func(prompts, trainer):
        encode = trainer.processing_class.encode
        ids = [encode(ROLLOUTS[prompt][i % 4] + "<eos>") for i, prompt in enumerate(prompts)]
        return {
            "prompt_ids": [encode(prompt) for prompt in prompts],
            "completion_ids": ids,
            "logprobs": [[-1.0] * len(row) for row in ids],
            "env_mask": [[int(i != 1) for i in range(len(row))] for row in ids],
            "grade": [float(i % 3) for i in range(len(ids))],
        }

    settings = {
        "rollout_func": rollout_func,
        "reward_funcs": lambda grade, **_: grade,
        "off_policy_mask_threshold": 4.0,
    }
    stock, fast, neutral = updates({}, {"plugins": [Neutral()]}, **settings, **SPLIT)
    assert relative_error(fast, stock) < 1e-4
    assert relative_error(neutral, stock) < 1e-4
