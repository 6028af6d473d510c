"""A recipe's model, prompts and rewards, loaded to sample from and not to train."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trl_ext.jobs import job
from trl_ext.recipe import launch, schema
from trl_ext.trainer import get_session
from trl_ext.training.session import Session
from trl_ext.utils.patching import patch_attributes

_TRAINING_ONLY = (
    *("auto_find_batch_size", "beta", "deepspeed", "eval_strategy", "fsdp", "fsdp_config", "generation_batch_size"),
    *("gradient_accumulation_steps", "load_best_model_at_end", "parallelism_config", "plugins", "push_to_hub"),
    *("resume_from_checkpoint", "steps_per_generation", "sync_ref_model", "use_peft", "vllm_enable_sleep_mode"),
)
_MAX_VLLM_SEQUENCES = 4096
"""vLLM takes no more sequences at once than tokens, and TRL gives it this many tokens."""


@contextmanager
def load_for_sampling(values: Mapping[str, Any], held_out: bool) -> Iterator[tuple[job.Job, Session]]:
    """Sampling goes through a trainer, so that prompts, stop tokens and rewards are exactly those of training."""
    values = schema.validate_keys(launch.split_launcher(values)[0])
    kept = {key: value for key, value in values.items() if key not in _TRAINING_ONLY}
    with tempfile.TemporaryDirectory() as scratch:
        idle = {"output_dir": scratch, "report_to": "none", "max_steps": 1, "eval_every": None}
        idle |= {"num_generations": 2, "per_device_train_batch_size": 2, "eval_accuracy": held_out}
        at_once = values.get("eval_batch_size") or 64
        ready = job.prepare_job(kept | idle | {"eval_batch_size": at_once}, training=False)
        # TRL gives a colocated vLLM room for per_device_train_batch_size × steps_per_generation rows of each rank.
        # A batch of that size would need as many prompts, so the steps are raised only while the trainer is built.
        rows = min(at_once, _MAX_VLLM_SEQUENCES // ready.args.vllm_tensor_parallel_size)
        with patch_attributes(ready.args, steps_per_generation=math.ceil(rows / 2) if ready.args.use_vllm else 1):
            session = get_session(ready.build_trainer())
        session.choose_fast_paths()
        yield ready, session
