"""Scenarios that test_ranks.py runs on one rank and on two."""

import os
import zlib

import torch
import trl
from peft import LoraConfig

from tests.helpers.taught_plugins import Distils, Revisits
from trl_ext import MovingAverage, Plugin, Request
from trl_ext.testing import make_trainer, weight_update

RANKS = int(os.environ.get("WORLD_SIZE", 1))
PROMPTS = [f"{'q' * (i % 3 + 1)}{i}" for i in range(5)]
SIX = [
    "vade",
    {"replay": {"min_cache_to_replay": 4, "num_replays": 3}},
    {"critique": {"template": "{question}{response}{critique}"}},
    {"dynamic-sampling": {"max_rounds": 2}},
    "edge-advantage",
    {"clip-cov": {"ratio": 0.05, "lower": 0.1}},
]


def script(prompt, sample, visit):
    number = zlib.crc32(f"{prompt} {sample} {visit}".encode())
    return ("y" if number % 4 == 0 and prompt != "qq1" else "n") + "abcdefg"[: number % 7]


class OneOddRow(Plugin):
    """Leaves a rank without work: one request, one prompt, and a batch of three rows."""

    def edit_groups(self, groups, run):
        extra = run.generate([Request("again")])[0].replace(advantage=1.0)
        run.draw(1)
        return [groups[0].with_rollouts([*groups[0].rollouts[: run.once(lambda: 2)], extra])]

    def token_weights(self, tokens, run):
        if any(not rollout.fresh for rollout in tokens.rollouts):
            run.log("seen", 5.0)
        return run.noise(tokens)


class Drifting(Plugin):
    """Sets a field of every rollout to a value that differs between the ranks."""

    field: str

    def shape_advantages(self, groups):
        change = {self.field: 1.0 + int(os.environ["RANK"])}
        return [group.with_rollouts([r.replace(**change) for r in group.rollouts]) for group in groups]


class FailsOnOneRank(Plugin):
    hook: str

    def edit_groups(self, groups, run):
        self._fail("edit_groups")
        run.generate([Request("again")])
        return groups

    def token_weights(self, tokens):
        self._fail("token_weights")
        return torch.ones_like(tokens.logps)

    def state_dict(self):
        return object() if self.hook == "state_dict" else None

    def load_state_dict(self): ...

    def _fail(self, hook):
        if hook == self.hook and os.environ["RANK"] == "1":
            raise KeyError("only here")


def failing_reward(completions, **_):
    return [1 / (1 - int(os.environ["RANK"]))] * len(completions)


FAULTS = {
    **{hook: {"plugins": [FailsOnOneRank(hook=hook)]} for hook in ("edit_groups", "token_weights")},
    "state_dict": {"plugins": [FailsOnOneRank(hook="state_dict")], "save_strategy": "steps", "save_steps": 1},
    "reward": {"plugins": SIX, "reward_funcs": failing_reward},
    "reward in TRL's loop": {"fast": False, "reward_funcs": failing_reward},
    **{f"drifting {field}": {"plugins": [Drifting(field=field)]} for field in ("advantage", "weight", "kl_weight")},
}


def third(completion_ids, **_):
    return [float(ids[0] % 3 == 0) for ids in completion_ids]


def lora():
    return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)


SCENARIOS = {
    **{
        f"six plugins, {loss}": {"plugins": SIX, "loss_type": loss}
        for loss in ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")
    },
    "six plugins, no fast path": {"plugins": SIX, "fast": False},
    "six plugins, KL and two updates": {"plugins": SIX, "beta": 0.1, "peft_config": lora(), "num_iterations": 2},
    "six plugins, entropy bonus": {"plugins": SIX, "entropy_coef": 0.05},
    "six plugins, two steps a batch": {
        "plugins": SIX,
        "gradient_accumulation_steps": 2 // RANKS,
        "steps_per_generation": 4 // RANKS,
    },
    "an idle rank": {"plugins": [OneOddRow()]},
    "a moving teacher and further steps": {
        "plugins": [OneOddRow(), Distils(model=MovingAverage(0.5)), Revisits(when="before")],
        "max_steps": 3,
    },
    "no plugins": {},
    "LoRA with checkpointing": {"peft_config": lora(), "activation_checkpointing": True},
    "the sampler, with six plugins": {"script": None, "plugins": SIX, "peft_config": lora(), "reward_funcs": third},
}


RESUMED = SCENARIOS["the sampler, with six plugins"] | {"num_iterations": 2, "max_steps": 6}


def train(script=script, resume=None, **settings):
    defaults = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4 // RANKS,
        "max_steps": 4,
        "learning_rate": 0.03,
    }
    trainer = make_trainer(PROMPTS, script, **(defaults | settings))
    update = weight_update(trainer, resume_from_checkpoint=resume)
    return update, trainer.state.log_history[0], [outcome.effects for outcome in getattr(trainer, "outcomes", ())]


def prompts_in_trls_loop(folder, resume=None):
    """The prompt that this rank trains on at each step. An epoch has four steps."""
    seen = []

    def reward(prompts, **_):
        seen.append(prompts[0])
        return [0.0, 1.0]

    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2, "max_steps": 10}
    saving = {"output_dir": folder, "save_strategy": "steps", "save_steps": 5}
    trainer = make_trainer(list("abcdefgh"), reward_funcs=reward, fast=False, shuffle_dataset=True, **sizes, **saving)
    trainer.train(resume_from_checkpoint=resume)
    return seen


def on_each_rank(folder):
    results = {name: train(**settings) for name, settings in SCENARIOS.items()}
    results["bnpo"] = [train(loss_type="bnpo", **more)[0] for more in ({}, {"trainer_class": trl.GRPOTrainer})]
    results["plain"] = train(fast=False, **SCENARIOS["LoRA with checkpointing"])[0]
    saving = {"output_dir": folder / "saved", "save_strategy": "steps", "save_steps": 3}
    results["saved"] = train(**RESUMED, **saving)[0]
    results["resumed"] = train(**RESUMED, resume=saving["output_dir"] / "checkpoint-3")[0]
    results["second epoch"] = prompts_in_trls_loop(folder / "whole")
    results["second epoch, resumed"] = prompts_in_trls_loop(folder / "resumed", folder / "whole" / "checkpoint-5")
    for name, settings in FAULTS.items():
        try:
            train(**settings)
        except Exception as error:
            results[name] = repr(error)
    return results
