"""A whole step in bf16 with LoRA at TRL's default dropout, generation included, beside TRL's."""

import statistics

import torch
import transformers
import trl

import trl_ext
from benchmarks.speed.gpu.workload import build_model, build_trainer, texts
from benchmarks.speed.measuring import table
from benchmarks.speed.workload import Steps, fixed_rewards

REPEATS = 2


class _ShownSteps(Steps):
    def __init__(self, name):
        super().__init__(gauge=float)
        self._name = name

    def on_step_end(self, *args, **kwargs):
        super().on_step_end(*args, **kwargs)
        seconds, megabytes, _ = self.figures[-1]
        step = f"step {len(self.figures) - 1}" if len(self.figures) > 1 else "warm-up"
        print(f"{self._name}, {step}: {seconds:.2f} s, {megabytes:,.0f} MB")


def run(size):
    sides = {  # TRL does the same work whatever the rewards are
        "trl-ext, no flat group": (trl_ext.GRPOTrainer, 0.0),
        "TRL": (trl.GRPOTrainer, 0.0),
        "trl-ext, half of the groups flat": (trl_ext.GRPOTrainer, 0.5),
    }
    faults = []
    results = {name: _measure(size, name, *side, faults) for name, side in sides.items()}
    rows = [
        [name, f"{seconds:.2f}", f"{results['TRL'][0] / seconds:.2f}×", f"{megabytes:,.0f}", f"{tokens:.0f}"]
        for name, (seconds, megabytes, tokens) in results.items()
    ]
    print()
    table([f"median of {REPEATS} steps", "seconds", "against TRL", "peak MB", "tokens a row"], rows)
    return faults


def _measure(size, name, trainer_class, flat_share, faults):
    model, timer = build_model(size, torch.bfloat16, dropout=trl.ModelConfig.lora_dropout), _ShownSteps(name)
    # Random weights draw all tokens about alike, so the share of end tokens sets how long a completion is.
    model.generation_config.eos_token_id = list(range(1, size.model["vocab_size"], size.new_tokens))
    prompts = [
        {"prompt": text, "flat": i < flat_share * size.prompts}
        for i, text in enumerate(texts(size.prompts, size.prompt_tokens, seed=0))
    ]
    trainer = build_trainer(
        size,
        model,
        prompts,
        trainer_class=trainer_class,
        reward_funcs=fixed_rewards,
        callbacks=[timer],
        optim="adamw_torch",
        learning_rate=1e-6,
        max_steps=1 + REPEATS,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    if trainer_class is trl_ext.GRPOTrainer:
        faults += [f"{path} is off: {reason}" for path, reason in trainer.fast_paths.disabled.items()]
    seconds, megabytes, _ = map(statistics.median, zip(*timer.figures[1:], strict=True))
    lengths = [entry["completions/mean_length"] for entry in trainer.state.log_history[1 : 1 + REPEATS]]
    return seconds, megabytes, statistics.mean(lengths)
