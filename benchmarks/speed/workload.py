"""The word problems, and the builder of the trainers whose steps are timed."""

import io
import json
import random
import tempfile
from contextlib import redirect_stdout
from dataclasses import fields

import datasets
import peft
import transformers
import trl

from benchmarks.speed.measuring import BF16, DTYPE, GPU, now, peak_megabytes, reset_peak_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLOUTS = 8


def questions(options):
    if options.data:
        return [json.loads(line)["question"] for line in options.data.read_text(encoding="utf-8").splitlines()]
    draw = random.Random(0).randint
    return [
        f"A shop has {draw(3, 40)} boxes with {draw(3, 24)} pencils in each. It sells {draw(2, 9)} pencils in the "
        f"morning and twice as many in the afternoon, and then receives {draw(2, 9)} more boxes. "
        "How many pencils does the shop have at the end of the day?"
        for _ in range(1000)
    ]


def question_rows(options, seed, flat_share=0.0):
    """The dataset of one step. Each seed picks other questions."""
    chosen = questions(options)[seed * options.prompts : (seed + 1) * options.prompts]
    return [
        {"prompt": [{"role": "user", "content": question}], "flat": i < flat_share * len(chosen)}
        for i, question in enumerate(chosen)
    ]


def fixed_rewards(completions, flat, **_):
    """The model solves too few problems to control the share of flat groups, so the benchmark dictates it."""
    return [0.0 if is_flat else float(row % 2) for row, is_flat in enumerate(flat)]


class Steps(transformers.TrainerCallback):
    """For each step: its seconds, its peak megabytes, and how far `gauge` rose."""

    def __init__(self, gauge):
        self.figures, self._gauge = [], gauge

    def on_step_begin(self, *args, **kwargs):
        reset_peak_memory()
        self._start = now(), self._gauge()

    def on_step_end(self, *args, **kwargs):
        self.figures.append((now() - self._start[0], peak_megabytes(), self._gauge() - self._start[1]))


def lora(dropout=0.0):
    return peft.LoraConfig(r=8, lora_dropout=dropout, task_type="CAUSAL_LM")


def step_settings(num_prompts, micro_batch, new_tokens):
    """The settings of a config, or of a recipe, under which each step has all the prompts."""
    return {
        "use_cpu": not GPU,
        "bf16": BF16,
        "num_generations": ROLLOUTS,
        "max_completion_length": new_tokens,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": num_prompts * ROLLOUTS // micro_batch,
        "activation_checkpointing": False,
        "max_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }


def build_trainer(trainer_class, model, rows, micro_batch, new_tokens, **keywords):
    """`model` is a model or its name. `keywords` are arguments of the trainer, or settings of its config."""
    settings = step_settings(len(rows), micro_batch, new_tokens)
    settings |= {field.name: keywords.pop(field.name) for field in fields(trl.GRPOConfig) if field.name in keywords}
    if isinstance(model, str):
        settings["model_init_kwargs"] = {"dtype": DTYPE}
    folder = tempfile.TemporaryDirectory()
    trainer = trainer_class(
        model,
        args=trl.GRPOConfig(folder.name, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        **{"reward_funcs": fixed_rewards} | keywords,
    )
    trainer.temporary_folder = folder  # removed along with the trainer
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(options, trainer_class, seed, micro_batch, flat_share=0.0, steps=1, gauge=float, prepare=None, **keywords):
    """Train from the base model on the prompts that the seed picks. Returns the trainer, and `Steps.figures`."""
    rows, timer = question_rows(options, seed, flat_share), Steps(gauge)
    defaults = {"model": options.model, "peft_config": lora(), "seed": seed, "max_steps": steps}
    with redirect_stdout(io.StringIO()):
        trainer = build_trainer(
            trainer_class, rows=rows, micro_batch=micro_batch, new_tokens=options.new_tokens, **defaults | keywords
        )
        trainer.add_callback(timer)
        if prepare:
            prepare(trainer.model)
        trainer.train()
    return trainer, timer.figures
