"""Prints the estimate of a job's memory on each GPU, and warns if that is more than a GPU has."""

import logging
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import peft
import torch
import transformers

from trl_ext.backend import trl_api_stock as stock
from trl_ext.backend.tokenization_weightless import TokenizerOnlyTrainer
from trl_ext.errors import UsageError
from trl_ext.jobs import memory_estimate as memory
from trl_ext.jobs import models
from trl_ext.jobs.job import Job
from trl_ext.jobs.memory_estimate import GIB, MemoryEstimate, MemoryPart
from trl_ext.jobs.model import ModelSize
from trl_ext.jobs.sharding import Sharding
from trl_ext.preflight import lengths_survey as survey
from trl_ext.preflight.lengths import LengthChecker
from trl_ext.utils.images import has_images
from trl_ext.utils.text import print_table, sanitise_text

logger = logging.getLogger("trl_ext")

_PROMPTS_TO_MEASURE = 32
"""So many of the prompts with the most bytes are tokenised, to find the longest."""
_FIXES = {
    "weights": "Shard them with `accelerate_config: fsdp` on more GPUs, or set use_peft, with load_in_4bit.",
    "optimiser": "Shard it with `accelerate_config: fsdp` on more GPUs, or set use_peft.",
    "gradients": "Set use_peft, or under FSDP `accelerator_config: {gradient_accumulation_kwargs: "
    "{sync_each_batch: true}}`.",
    "activations": "Lower per_device_train_batch_size or max_completion_length, and keep activation_checkpointing on.",
    "keys and values": "Set use_vllm, or lower generation_batch_size or max_completion_length.",
    "vLLM": "Lower vllm_gpu_memory_utilization, keep vllm_enable_sleep_mode on, or use `vllm_mode: server`.",
}
_DEFAULT_FIX = "Use a smaller model or use_peft, serve any other model, or use GPUs with more memory."


def print_memory_estimate(job: Job, launch: Mapping[str, Any]) -> None:
    """`launch` is `Launcher.settings`. Nothing is shown offline, or where no GPU is present or named."""
    gpu = _gpu_capacity(job)
    if job.policy is None or gpu is None:
        return
    capacity, whose = gpu
    policy = ModelSize.from_config(job.policy.config, _adapter_config(job.model_args))
    sizes = {
        name: ModelSize.from_config(_load_config(source, job.args))
        for name, source in memory.auxiliary_model_sources(job).items()
    }
    others = {name: size for name, size in sizes.items() if size}
    if policy is None or len(others) < len(sizes):
        print("Memory: not estimated, since transformers does not ship a model's architecture\n")
        return
    args, row = job.args, _longest_sequence(job, job.policy, policy.context)
    sharding = Sharding.from_settings(job.values, launch, args.world_size)
    estimate = MemoryEstimate(job, sharding, policy, others, row, capacity, launch.get("mixed_precision"))
    parts = estimate.parts()
    total = MemoryPart("total", sum(part.generating for part in parts), sum(part.updating for part in parts))

    where = "one GPU" if args.world_size == 1 else f"each of {args.world_size} GPUs under {sharding.backend}"
    print(f"Memory on {where}, with passes of {args.per_device_train_batch_size} × {row:,} tokens:", flush=True)
    rows = [(part.name, _format_gib(part.generating), _format_gib(part.updating)) for part in (*parts, total)]
    print_table(("GiB", "generating", "updating"), rows)
    print(f"{whose} {_format_gib(capacity)} GiB. The table is an estimate.\n", flush=True)

    phase = "generating" if total.generating > total.updating else "updating"
    if getattr(total, phase) > capacity:
        largest = max(parts, key=lambda part: getattr(part, phase))
        logger.warning(
            f"The run may need about {_format_gib(getattr(total, phase))} GiB on a GPU while {phase}. {whose} "
            f"{_format_gib(capacity)}. The largest part is {sanitise_text(largest.name)!r}. "
            f"{_FIXES.get(largest.name, _DEFAULT_FIX)}"
        )
    share = args.vllm_gpu_memory_utilization * capacity
    if args.use_vllm and args.vllm_mode == "colocate" and estimate.vllm_needs() > share:
        logger.warning(
            f"vLLM needs about {_format_gib(estimate.vllm_needs())} GiB for the weights and one full context, and gets "
            f"{_format_gib(share)}. Raise vllm_gpu_memory_utilization or vllm_tensor_parallel_size, or lower "
            "vllm_max_model_length."
        )


def _gpu_capacity(job: Job) -> tuple[float, str] | None:
    """Its bytes, and the words that say whose they are."""
    if job.values.get("use_cpu"):
        return None
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory, "This machine's GPU has"
    if job.extras.gpu_memory:
        return job.extras.gpu_memory * GIB, "The recipe's gpu_memory is"
    return None


def _adapter_config(model: Any) -> Any:
    """PEFT's configuration of the adapter that is trained, if there is one."""
    if not models.adapter_base(model.model_name_or_path):
        return stock.get_peft_config(model)
    adapter = peft.PeftConfig.from_pretrained(model.model_name_or_path)
    adapter.inference_mode = False
    return adapter


def _load_config(source: str, args: Any) -> Any:
    name = models.adapter_base(source) or source
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load the model {name!r}. {str(error).strip().splitlines()[0]}") from None


def _longest_sequence(job: Job, policy: TokenizerOnlyTrainer, context: int) -> int:
    """The tokens of the longest prompt and a whole completion. Images, and what an environment adds, are left out."""
    dataset, first = job.train_set, next(iter(job.train_set))
    rows: dict[int, Any] = {}
    if "prompt" in first and not has_images(first):
        sizes = survey.row_byte_sizes(dataset, "prompt")
        if sizes is None:
            rows = dict(enumerate(islice(dataset, _PROMPTS_TO_MEASURE)))
        else:
            rows = {number: dataset[number] for number in np.argsort(-sizes)[:_PROMPTS_TO_MEASURE].tolist()}
    prompt = max(
        (len(LengthChecker.from_policy(policy).prompt_ids(row, i)) for i, row in rows.items() if row["prompt"]),
        default=0,
    )
    limit: int | None = job.args.max_completion_length
    return prompt + limit if limit else max(context, prompt)


def _format_gib(size: float) -> str:
    return f"{size / GIB:,.1f}"
