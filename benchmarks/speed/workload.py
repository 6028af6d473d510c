"""The model, the word problems, and a trainer that times its steps."""

import io
import json
import random
import tempfile
from contextlib import redirect_stdout

import datasets
import peft
import transformers
import trl

from benchmarks.speed.measuring import BF16, DTYPE, GPU, now, peak_megabytes, reset_peak_memory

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


def train(options, trainer_class, seed, micro_batch, flat_share=0.0, steps=1, gauge=float, prepare=None, **keywords):
    """Train from the base model on the prompts that the seed picks. Returns the trainer, and `Steps.figures`."""
    chosen = questions(options)[seed * options.prompts : (seed + 1) * options.prompts]
    rows = [
        {"prompt": [{"role": "user", "content": question}], "flat": i < flat_share * len(chosen)}
        for i, question in enumerate(chosen)
    ]
    timer = Steps(gauge)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        config = trl.GRPOConfig(
            folder,
            seed=seed,
            use_cpu=not GPU,
            bf16=BF16,
            model_init_kwargs={"dtype": DTYPE},
            num_generations=ROLLOUTS,
            max_completion_length=options.new_tokens,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=options.prompts * ROLLOUTS // micro_batch,
            activation_checkpointing=False,
            max_steps=steps,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = trainer_class(
            options.model,
            fixed_rewards,
            config,
            datasets.Dataset.from_list(rows),
            callbacks=[timer],
            **{"peft_config": lora()} | keywords,
        )
        if prepare:
            prepare(trainer.model)
        trainer.train()
    return trainer, timer.figures
