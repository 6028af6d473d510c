"""The update and the sampler's records against TRL's and a plain forward pass, in fp32 and in bf16.

Two right results in bf16 differ by their rounding, so neither is a standard for the other. Each is measured from TRL's
result in fp32, and ours may be only a little further from it than TRL's own in bf16.
"""

import gc
import io
from contextlib import redirect_stdout
from dataclasses import replace

import torch
import trl

import trl_ext
from benchmarks.speed.gpu.decoding import BF16_FACTOR, check_recorded_logps
from benchmarks.speed.gpu.workload import LORA, build_model, texts, trained, trainer_for
from benchmarks.speed.workload import ROLLOUTS
from trl_ext.fast.sampler import Sampler
from trl_ext.fast.sampling_settings import SamplingSettings
from trl_ext.testing import relative_error, scripted, tiny_tokenizer

FP32_LIMIT = 1e-4
_PATHS = {"dead_rows", "shared_prompt", "one_pass_head"}


def run(size, report):
    size = replace(size, micro_batch=ROLLOUTS)
    standard = _update(size, trl.GRPOTrainer, torch.float32, report)
    ours = _update(size, trl_ext.GRPOTrainer, torch.float32, report)
    report.check("fp32 update, from TRL's", relative_error(ours, standard), FP32_LIMIT)

    rounding = relative_error(_update(size, trl.GRPOTrainer, torch.bfloat16, report), standard)
    report.note(f"TRL's bf16 update, from its fp32 one: {rounding:.2g}")
    ours = _update(size, trl_ext.GRPOTrainer, torch.bfloat16, report)
    report.check("bf16 update, from TRL's fp32 one", relative_error(ours, standard), BF16_FACTOR * rounding)
    planted = relative_error(_update(size, trl_ext.GRPOTrainer, torch.bfloat16, report, wrong_rows=1), standard)
    report.note(f"the same with one wrong reward, which must not be allowed: {planted:.2g}")
    if not planted > BF16_FACTOR * rounding:
        report.wrong("the check in bf16 is too wide to notice a wrong reward")

    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        model = build_model(size, LORA, dtype).eval()
        check_recorded_logps(report, model, {name: _sampled(size, model)})


def _update(size, trainer_class, dtype, report, wrong_rows=0):
    """One step of gradient descent on four groups of dictated completions, of which the last is flat."""
    torch.compiler.reset()
    gc.collect()  # the trainer before, and its model
    prompts = texts(4, size.prompt_tokens, seed=0)
    script = {prompt: texts(ROLLOUTS, size.new_tokens - 1, seed=prompt) for prompt in prompts}
    rewards = [float(row % 2) for row in range(3 * ROLLOUTS)] + [0.0] * ROLLOUTS
    rewards[:wrong_rows] = [1 - reward for reward in rewards[:wrong_rows]]
    model = build_model(size, LORA, dtype)
    scripted(model, lambda prompt, sample, _: script[prompt][sample])
    trainer = trainer_for(
        size,
        trainer_class,
        model,
        prompts,
        reward_funcs=lambda **_: rewards,
        optim="sgd",
        learning_rate=1000.0,  # so that the update is not lost in the rounding of the weights
    )
    before = _flat(model)
    with redirect_stdout(io.StringIO()):
        trainer.train()
    if trainer_class is trl_ext.GRPOTrainer:
        for name in _PATHS & trainer.fast_paths.disabled.keys():
            report.wrong(f"{name} is off in {dtype}: {trainer.fast_paths.disabled[name]}")
    return _flat(model) - before


def _flat(model):
    return torch.cat([parameter.detach().double().flatten() for parameter in trained(model)]).cpu()


def _sampled(size, model):
    """Prompts with their completions, which end at ragged lengths, and with what the sampler recorded."""
    prompts = [tuple(ids) for ids in tiny_tokenizer()(texts(4, size.prompt_tokens, seed=0) * 4)["input_ids"]]
    settings = SamplingSettings(32, frozenset(range(0, size.model["vocab_size"], 24)))
    samples = Sampler(model).sample(prompts, settings, key=0)
    return [(prompt, *sample) for prompt, sample in zip(prompts, samples, strict=True)]
