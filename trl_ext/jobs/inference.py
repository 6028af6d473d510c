"""A recipe's model, prompts and rewards, loaded to sample from and not to train."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trl_ext.jobs import job
from trl_ext.recipe import launch, schema

_TRAINING_ONLY = (
    *("auto_find_batch_size", "beta", "deepspeed", "eval_strategy", "fsdp", "fsdp_config", "generation_batch_size"),
    *("gradient_accumulation_steps", "load_best_model_at_end", "parallelism_config", "plugins", "push_to_hub"),
    *("resume_from_checkpoint", "steps_per_generation", "sync_ref_model", "use_peft"),
)


@contextmanager
def loaded(values: Mapping[str, Any], held_out: bool) -> Iterator[tuple[job.Job, Any]]:
    """Sampling goes through a trainer, so that prompts, stop tokens and rewards are exactly those of training."""
    values = schema.validate(launch.split(values)[0])
    kept = {key: value for key, value in values.items() if key not in _TRAINING_ONLY}
    with tempfile.TemporaryDirectory() as scratch:
        idle = {"output_dir": scratch, "report_to": "none", "max_steps": 1, "eval_every": None}
        idle |= {"num_generations": 2, "per_device_train_batch_size": 2, "eval_accuracy": held_out}
        at_once = values.get("eval_batch_size") or 64
        ready = job.prepare(kept | idle | {"eval_batch_size": at_once}, training=False)
        trainer = ready.trainer()
        trainer._choose_fast_paths()
        yield ready, trainer
