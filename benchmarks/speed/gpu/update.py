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
from benchmarks.speed.gpu.workload import ROLLOUTS, build_model, build_trainer, texts, trained
from trl_ext.fast.sampler import Sampler
from trl_ext.fast.sampling_settings import SamplingSettings
from trl_ext.testing import relative_error, tiny_tokenizer

FP32_LIMIT = 1e-4
BF16_FACTOR = 2.0
_PATHS = ("dead_rows", "shared_prompt", "one_pass_head")


def run(size):
    size, faults = replace(size, micro_batch=ROLLOUTS), []

    def check(name, error, limit):
        print(f"{name}: {error:.2e}, where {limit:.2e} is allowed")
        if not error <= limit:
            faults.append(name)

    standard = _update(size, trl.GRPOTrainer, torch.float32, faults)
    ours = _update(size, trl_ext.GRPOTrainer, torch.float32, faults)
    check("fp32 update, from TRL's", relative_error(ours, standard), FP32_LIMIT)

    rounding = relative_error(_update(size, trl.GRPOTrainer, torch.bfloat16, faults), standard)
    print(f"TRL's bf16 update, from its fp32 one: {rounding:.2e}")
    ours = _update(size, trl_ext.GRPOTrainer, torch.bfloat16, faults)
    check("bf16 update, from TRL's fp32 one", relative_error(ours, standard), BF16_FACTOR * rounding)
    planted = relative_error(_update(size, trl_ext.GRPOTrainer, torch.bfloat16, faults, wrong_rows=1), standard)
    print(f"the same with one wrong reward, which must not be allowed: {planted:.2e}")
    if not planted > BF16_FACTOR * rounding:
        faults.append("the check in bf16 is too wide to notice a wrong reward")

    exact, half = (build_model(size, dtype).eval() for dtype in (torch.float32, torch.bfloat16))
    rows, recorded = _sampled(size, exact)
    check("fp32 sampler's log-probs", relative_error(recorded, _logps(exact, rows)), FP32_LIMIT)
    rows, recorded = _sampled(size, half)
    standard = _logps(exact, rows)
    rounding = relative_error(_logps(half, rows), standard)
    check("bf16 sampler's log-probs, from fp32", relative_error(recorded, standard), BF16_FACTOR * rounding)
    return faults


def _update(size, trainer_class, dtype, faults, wrong_rows=0):
    """One step of gradient descent on four groups of dictated completions, of which the last is flat."""
    gc.collect()  # the trainer before, and its model
    prompts = texts(4, size.prompt_tokens, seed=0)
    script = {prompt: texts(ROLLOUTS, size.new_tokens - 1, seed=prompt) for prompt in prompts}
    rewards = [float(row % 2) for row in range(3 * ROLLOUTS)] + [0.0] * ROLLOUTS
    rewards[:wrong_rows] = [1 - reward for reward in rewards[:wrong_rows]]
    model = build_model(size, dtype, "all-linear")
    trainer = build_trainer(
        size,
        model,
        prompts,
        script,
        trainer_class=trainer_class,
        reward_funcs=lambda **_: rewards,
        learning_rate=1000.0,  # so that the update is not lost in the rounding of the weights
    )
    before = _flat(model)
    with redirect_stdout(io.StringIO()):
        trainer.train()
    if trainer_class is trl_ext.GRPOTrainer:
        off = trainer.fast_paths.disabled
        faults += [f"{name} is off in {dtype}: {off[name]}" for name in _PATHS if name in off]
    return _flat(model) - before


def _flat(model):
    return torch.cat([parameter.detach().double().flatten() for parameter in trained(model)]).cpu()


def _sampled(size, model):
    """Prompts with their completions, which end at ragged lengths, and the log-probs that the sampler recorded."""
    prompts = [tuple(ids) for ids in tiny_tokenizer()(texts(4, size.prompt_tokens, seed=0) * 4)["input_ids"]]
    samples = Sampler(model).sample(
        prompts, SamplingSettings(32, frozenset(range(0, size.model["vocab_size"], 24))), key=0
    )
    rows = [(prompt, ids) for prompt, (ids, _) in zip(prompts, samples, strict=True)]
    return rows, torch.tensor([logp for _, record in samples for logp in record.logps])


@torch.no_grad()
def _logps(model, rows):
    results = []
    for prompt, completion in rows:
        ids = torch.tensor(prompt + completion, device=model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        results.append(logits.float().log_softmax(dim=1).gather(1, ids[len(prompt) :, None])[:, 0])
    return torch.cat(results).cpu()
