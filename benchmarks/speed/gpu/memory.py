"""The estimate of memory in `trl-ext check`, beside the peaks of the second step of the same recipe."""

import gc
import io
import json
import tempfile
from contextlib import chdir, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
import transformers

from benchmarks.speed.gpu.workload import build_model, texts
from benchmarks.speed.measuring import GPU, peak_megabytes, reset_peak_memory
from trl_ext.backend import trl_api
from trl_ext.jobs import job, memory_estimate
from trl_ext.jobs.memory_estimate import Sharding
from trl_ext.jobs.model import ModelSize
from trl_ext.testing import tiny_tokenizer
from trl_ext.training.step import StepRunner

LORA = {"dtype": "bfloat16", "use_peft": True}
RECIPES = {
    "LoRA": LORA,
    "LoRA, no checkpointing": LORA | {"activation_checkpointing": False},
    "QLoRA": LORA | {"load_in_4bit": True},
    "all weights in fp32": {"dtype": "float32"},
    "all weights in bf16, a reference": {"dtype": "bfloat16", "beta": 0.04},
    "LoRA, a frozen teacher": LORA | {"plugins": [{"on-policy-distillation": {"teacher": "model"}}]},
}
MICRO_BATCH, PROMPTS, ROLLOUTS = 8, 16, 2
"""With two rollouts, rows share little, so that the passes are as full as the estimate takes them to be."""


def run(size, report):
    prompt_tokens, new_tokens = 5 * size.prompt_tokens, size.new_tokens // 3
    shared = {
        "model_name_or_path": "model",
        "dataset_name": "data.jsonl",
        "reward_funcs": ["benchmarks.speed.workload.fixed_rewards"],
        "output_dir": "run",
        "overwrite_output_dir": True,
        "num_generations": ROLLOUTS,
        "per_device_train_batch_size": MICRO_BATCH,
        "gradient_accumulation_steps": PROMPTS * ROLLOUTS // MICRO_BATCH,
        "max_completion_length": new_tokens,
        "max_steps": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": True,
    }
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        _write_model_and_data(size, prompt_tokens)
        for name, settings in RECIPES.items():
            if settings.get("load_in_4bit") and not find_spec("bitsandbytes"):
                report.note(f"{name} is left out, since bitsandbytes is not installed")
                continue
            ready = job.prepare_job(shared | settings)
            estimated, measured = _estimated(ready, prompt_tokens + new_tokens), _measured(ready)
            parts = zip(("tensors generating", "tensors updating", "in all"), estimated, measured, strict=True)
            figures = "; ".join(f"{part} {ours:.1f}, {real:.1f}" for part, ours, real in parts)
            report.note(f"{name}, GiB estimated and measured: {figures}")
            if GPU and measured[-1] > estimated[-1]:
                report.wrong(f"{name} took more memory than its estimate")


def _write_model_and_data(size, prompt_tokens):
    build_model(size).save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    prompts = [text[:prompt_tokens] for text in texts(PROMPTS, 3 * prompt_tokens, seed=0)]
    Path("data.jsonl").write_text("\n".join(json.dumps({"prompt": prompt, "flat": False}) for prompt in prompts))


def _estimated(ready, row):
    """GiB of tensors while generating and while updating, and the larger of those with the reserve."""
    config = ready.policy.config
    policy = ModelSize.from_config(config, trl_api.get_peft_config(ready.model_args))
    others = {name: ModelSize.from_config(config) for name in memory_estimate.auxiliary_model_sources(ready)}
    *parts, reserve = memory_estimate.MemoryEstimate(
        ready, Sharding.from_settings(ready.values, {}, 1), policy, others, row, 0
    ).parts()
    tensors = sum(part.generating for part in parts), sum(part.updating for part in parts)
    return [size / memory_estimate.GIB for size in (*tensors, max(tensors) + reserve.updating)]


def _measured(ready):
    """The same, where the last is all that is taken of the GPU: torch's cache and CUDA's context too."""
    peaks, train_on = {}, StepRunner._run_passes

    def after_generating(*arguments, **keywords):
        if "generating" not in peaks:
            peaks["generating"] = peak_megabytes()
            reset_peak_memory()
        return train_on(*arguments, **keywords)

    class Step(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            peaks.clear()
            reset_peak_memory()

        def on_step_end(self, *args, **kwargs):
            peaks["updating"] = peak_megabytes()
            peaks["in all"] = _megabytes_taken()

    torch.compiler.reset()
    gc.collect()  # the trainer before, and its model
    torch.cuda.empty_cache()
    with redirect_stdout(io.StringIO()), mock.patch.object(StepRunner, "_run_passes", after_generating):
        trainer = ready.build_trainer()
        trainer.add_callback(Step())
        trainer.train()
    return [megabytes / 1024 for megabytes in peaks.values()]


def _megabytes_taken():
    if not GPU:
        return peak_megabytes()
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**20
