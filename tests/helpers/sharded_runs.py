"""Scenarios that test_stacks.py runs on one plain rank, and on two ranks of each stack."""

import contextlib
import copy
import os
import zlib
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from peft import LoraConfig
from pydantic import PrivateAttr
from safetensors.torch import load_file
from transformers import GenerationMixin, TrainerCallback

from tests.helpers import episode_cases, stacks
from tests.helpers.taught_plugins import Distils, Revisits, Trails
from tests.helpers.vllm_server import standing_in
from trl_ext import Frozen, MovingAverage, Plugin, Request, UsageError
from trl_ext.testing import make_trainer, scripted, tiny_model, tiny_tokenizer
from trl_ext.testing.agents import script_agent, script_by_question, tiny_vision_model

ROWS = [{"prompt": f"{'q' * (i % 3 + 1)}{i}", "solution": f"y{i}"} for i in range(4)]
END = tiny_tokenizer().eos_token_id


class Resized(Plugin):
    """Gives each batch the next of these numbers of rows. The first row comes from a request for a single rank."""

    sizes: tuple[int, ...]
    _batches: int = PrivateAttr(0)

    def edit_groups(self, groups, run):
        size = self.sizes[self._batches]
        self._batches += 1
        run.count("rows", size)
        if not size:
            return []
        rows = [*run.generate([Request("again")]), *(row for group in groups for row in group.rollouts)]
        return [groups[0].with_rollouts([rows[i % len(rows)].replace(advantage=1.0 - 0.3 * i) for i in range(size)])]

    def state_dict(self):
        return self._batches

    def load_state_dict(self, state):
        self._batches = state


class Branches(Plugin):
    """Adds to each group a branch from the last turn of its first row."""

    def edit_groups(self, groups, run):
        added = run.branch([(group, group.rollouts[0], len(group.rollouts[0].turns) - 1) for group in groups])
        run.count("rows", len(added))
        return [group.with_rollouts([*group.rollouts, row]) for group, row in zip(groups, added, strict=True)]


class OneRowAtFirst(Plugin):
    def edit_groups(self, groups, run):
        run.count("batches", 1)
        return groups if run.step else [groups[0].with_rollouts([groups[0].rollouts[0].replace(advantage=1.0)])]


def a_third_right(prompts, completion_ids, **_):
    """One prompt is never solved, so that its group is flat."""
    return [float(p != "qq1" and ids[0] % 3 == 0) for p, ids in zip(prompts, completion_ids, strict=True)]


def flat_at_first(prompts, completion_ids, trainer_state, **_):
    return a_third_right(prompts, completion_ids) if trainer_state.global_step else [0.0] * len(prompts)


# Momentum would show a step on an empty batch, or a lost state. A large epsilon keeps Adam from magnifying rounding.
ADAM = {"optim": "adamw_torch", "adam_epsilon": 0.01, "learning_rate": 0.01, "lr_scheduler_type": "linear"}
GENERATE_INJECT_REFILL_REPLAY = [
    {"replay": {"min_cache_to_replay": 2, "num_replays": 3}},
    {"critique": {"template": "{question}{response}{critique}", "critique_type": "simple"}},
    {"dynamic-sampling": {"max_rounds": 2}},
    {"clip-cov": {"ratio": 0.05, "lower": 0.1}},
]
# The counts of micro-steps are for one rank. Two ranks take half as many.
SCENARIOS = {
    "plugins": {"plugins": GENERATE_INJECT_REFILL_REPLAY, "num_iterations": 2, "max_steps": 6, "beta": 0.1, **ADAM},
    "ragged batches": {
        "plugins": [Resized(sizes=(0, 1, 9, 0, 3))],
        "max_steps": 5,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.5,
        **ADAM,
    },
    "two batches in a step": {
        "plugins": [Resized(sizes=(5, 0, 0, 5, 0, 0, 1, 6))],
        "steps_per_generation": 2,
        "beta": 0.1,
    },
    "LoRA": {
        "plugins": ["luffy", "dcpo", {"kl-cov": {"ratio": 0.1}}],
        "peft_config": LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False),
        "activation_checkpointing": True,
        "num_iterations": 2,
        "beta": 0.1,
        "max_steps": 2,
    },
    # The teacher's averaged head is read while the policy's is whole. With 1 row, a rank has nothing to compare.
    "moving teacher": {
        "plugins": [
            Resized(sizes=(9, 1, 5)),
            Distils(model=MovingAverage(0.5, per="step"), k=3),
            Revisits(when="after"),
        ],
        "num_iterations": 2,
        "max_steps": 5,
        "max_grad_norm": 0.5,
        **ADAM,
    },
    "moving reference under LoRA": {
        "plugins": [Trails(every=2), Revisits(when="before"), Distils(model=Frozen("teacher"), added=True)],
        "peft_config": LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False),
        "beta": 0.1,
        "max_steps": 3,
    },
    "frozen teacher": {"plugins": [Distils(model=Frozen("teacher")), Revisits(when="before")], "max_steps": 2},
    "no plugins": {"reward_funcs": flat_at_first, "max_steps": 3},
    "generate": {"uses_generate": True, "plugins": [Resized(sizes=(9, 3))], "max_steps": 2},
    # One rank's episodes have more turns than the other's, and with a branch one rank has no turn to sample.
    "episodes": {"case": "environment", "plugins": [Branches()], "max_steps": 2, "learning_rate": 0.03},
    # With one row, one rank has no image to show to the vision layers.
    "images": {"case": "images and tools", "plugins": [OneRowAtFirst()], "max_steps": 2, "learning_rate": 0.03},
    # The head is read again for the candidate sets, and with one row a rank has none.
    "a batch ahead": {"uses_server": True, "plugins": [OneRowAtFirst()], "max_steps": 3, "beta": 0.1},
    "partial rollouts": {"plugins": ["partial-rollouts"], "max_completion_length": 60, "max_steps": 3},
    # In bf16, rounding would change what is sampled.
    "dictated rows": {
        "plugins": [Resized(sizes=(9, 0))],
        "script": lambda prompt, sample, visit: "abcdef"[sample : 2 * sample + 1],
        "max_steps": 2,
        "learning_rate": 0.3,  # so that the update is far larger than the rounding of the weights
    },
}
_SERVED_MODEL = tiny_model(tie_word_embeddings=True)
"""Built before ZeRO 3 starts to shard every new model."""
STOPS = {"plugins": 3, "ragged batches": 1, "moving teacher": 3}
"""The steps to resume from: in the middle of a batch, and after an empty one, before the optimiser has any state."""


class Result(NamedTuple):
    weights: torch.Tensor
    """As `save_model` wrote them."""
    losses: list[float]
    effects: dict[str, dict[str, float]]
    steps_taken: int
    held: int
    """The number of trained weights that this rank holds."""
    paths_off: dict[str, str]


class StepCounter(TrainerCallback):
    steps = 0

    def on_step_end(self, *args, **kwargs):
        self.steps += 1


def sample_alike_on_any_ranks(trainer):
    """The model's own `generate` runs, with noise that depends only on the step, the call, the row and the position."""
    generate, calls = trainer.model.generate, Counter()

    def keyed(input_ids, **arguments):
        step, first_row = trainer.state.global_step, trainer.args.process_index * len(input_ids)
        calls[step] += 1

        def choose(ids, scores):
            keys = [(step, calls[step], first_row + row, ids.shape[1] - input_ids.shape[1]) for row in range(len(ids))]
            generators = [torch.Generator().manual_seed(zlib.crc32(repr(key).encode())) for key in keys]
            noise = torch.stack([torch.rand(scores.shape[1], generator=generator) for generator in generators])
            noisy = scores - (-noise.log()).log().to(scores.device)
            noisy[:, END] += 4  # completions differ in length, so one rank finishes before the other
            noisy[:, 0] = -torch.inf  # padding
            return torch.where(noisy == noisy.amax(dim=1, keepdim=True), 0.0, -torch.inf)

        return generate(input_ids=input_ids, logits_processor=[choose], **arguments)

    trainer.model.generate = keyed


def save_model(folder):
    tiny_model(tie_word_embeddings=True).save_pretrained(folder)
    tiny_model(hidden_size=16).save_pretrained(folder / "teacher")
    tiny_tokenizer().save_pretrained(folder / "teacher")
    tiny_vision_model().save_pretrained(folder / "vision")


def build_on_episodes(model_folder, case, **settings):
    """The turns are dictated, but the model's own `generate` runs for each, and so needs the other rank."""
    size = {"per_device_train_batch_size": 8 // int(os.environ.get("WORLD_SIZE", 1))}
    folder = model_folder / "vision" if "images" in case else model_folder
    loaded = {"model": str(folder), "model_init_kwargs": {"dtype": "float32", "device_map": None}}
    trainer = episode_cases.trainer_for(case, **copy.deepcopy(size | loaded | settings))
    model = trainer.model
    dictated = script_agent(model, script_by_question(episode_cases.script_of(case))).generate

    def generate(generation_config, **inputs):
        brief = copy.deepcopy(generation_config)
        brief.max_new_tokens = min(brief.max_new_tokens, 2)
        GenerationMixin.generate(model, generation_config=brief, **inputs)
        return dictated(generation_config=generation_config, **inputs)

    model.generate = generate
    return trainer


def build(model_folder, script=None, uses_generate=False, uses_server=False, **settings):
    if "case" in settings:
        return build_on_episodes(model_folder, **settings)
    defaults = {
        "reward_funcs": a_third_right,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "max_completion_length": 4,
        "max_steps": 4,
        "learning_rate": 0.03,
        "model_init_kwargs": {"dtype": "float32", "device_map": None},
    }
    settings = copy.deepcopy(defaults | settings)  # plugins have state, and transformers writes into a stack's
    for key in settings.keys() & {"gradient_accumulation_steps", "steps_per_generation"}:
        settings[key] //= int(os.environ.get("WORLD_SIZE", 1))
    until_trained = contextlib.ExitStack()
    if uses_server:
        server = until_trained.enter_context(standing_in(copy.deepcopy(_SERVED_MODEL)))
        server.script = lambda prompt, sample: "abcdef"[sample : 2 * sample + 1]
        settings |= server.settings | {"generate_ahead": True, "top_k": 20, "top_p": 0.9}
    with contextlib.chdir(model_folder):  # where the teacher is
        trainer = make_trainer(ROWS, model=str(model_folder), **settings)
    if uses_server:
        trainer.until_trained = until_trained
    elif script:
        scripted(trainer.model, script)
    elif uses_generate:
        sample_alike_on_any_ranks(trainer)
    return trainer


def saved_weights(trainer, folder):
    trainer.save_model(folder)
    trainer.accelerator.wait_for_everyone()
    (file,) = folder.glob("*.safetensors")
    tensors = load_file(file)
    tensors.pop("lm_head.weight", None)  # some stacks write tied weights twice
    return torch.cat([tensors[name].double().flatten() for name in sorted(tensors)])


def train(trainer, folder, stack=None, resume=None):
    counter = StepCounter()
    trainer.add_callback(counter)
    with getattr(trainer, "until_trained", contextlib.nullcontext()):
        trainer.train(resume_from_checkpoint=resume)
    return Result(
        weights=saved_weights(trainer, folder),
        losses=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        effects={outcome.plugin: outcome.effects for outcome in trainer.outcomes},
        steps_taken=counter.steps,
        held=stacks.numbers_held(stack, trainer),
        paths_off=trainer.fast_paths.disabled,
    )


def refusals(model_folder):
    """What building a trainer says, if anything, on DeepSpeed's last release that loses passes and on its next."""
    offloaded = stacks.settings_of("zero2", offload=True)
    cases = {
        "old": ("0.18.9", offloaded),
        "new": ("0.19.0", offloaded),
        "no plugins": ("0.18.9", offloaded | {"plugins": []}),
        "not offloaded": ("0.18.9", stacks.settings_of("zero2")),
        "stage 1": ("0.18.9", stacks.settings_of("zero1", offload=True)),
        "stage 3": ("0.18.9", stacks.settings_of("zero3", offload=True)),
    }
    said = {}
    for case, (version, settings) in cases.items():
        try:
            with stacks.deepspeed_numbered(version):
                build(model_folder, **(SCENARIOS["ragged batches"] | settings))
        except UsageError as error:
            said[case] = str(error)
    return said


def on_each_rank(stack, model_folder, folder):
    """The results by scenario and variant, and under DeepSpeed the `refusals`."""
    results, sharded = {}, stacks.settings_of(stack)

    def run(name, variant, settings, resume=None):
        trainer = build(model_folder, **({"uses_generate": stack == "fsdp1"} | SCENARIOS[name]), **settings)
        results[name, variant] = train(trainer, folder / f"{name}, {variant}", stack, resume)

    with stacks.gpu_for_each_rank() if torch.cuda.is_available() else stacks.cpus_as_accelerators(stack):
        if stack == "fsdp1":
            with pytest.raises(UsageError, match="Use FSDP 2"):
                build(model_folder, **SCENARIOS["moving teacher"], **sharded)
        else:
            run("moving reference under LoRA", "whole", sharded)
            run("partial rollouts", "whole", sharded)
        run("frozen teacher", "whole", sharded)
        for name, step in STOPS.items():
            if (stack, name) == ("fsdp1", "moving teacher"):
                continue
            run(name, "whole", sharded | {"output_dir": folder / name, "save_strategy": "steps", "save_steps": step})
            run(name, "resumed", sharded, resume=folder / name / f"checkpoint-{step}")
        for name in ("two batches in a step", "LoRA", "no plugins", "generate", "episodes", "images", "a batch ahead"):
            run(name, "whole", sharded)
        run("dictated rows", "bf16", sharded | {"bf16": True})
        if "deepspeed" not in sharded:
            return results, None
        run("ragged batches", "offloaded", stacks.settings_of(stack, offload=True))
        if stack == "zero2":
            with stacks.deepspeed_as_launched():
                run("ragged batches", "the shipped file", {"use_cpu": False})
        return results, refusals(model_folder)
