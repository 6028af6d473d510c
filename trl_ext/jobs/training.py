"""Trains a job, and leaves a run folder that describes itself."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trl_ext.adapter.recording import Recording
from trl_ext.analysis import accuracy
from trl_ext.analysis.folder import RUN
from trl_ext.engine import discovery
from trl_ext.jobs import output
from trl_ext.jobs.job import Job
from trl_ext.recipe import reading
from trl_ext.terminal import print_table

_PACKAGES = ("trl-ext", "trl", "transformers", "accelerate", "peft", "datasets", "torch")


def train(job: Job) -> None:
    trainer, args = job.trainer(), job.args
    resume, evaluation = args.resume_from_checkpoint, job.evaluation
    homes = [] if not resume else [Path(str(resume)).resolve().parent] * (resume is not True) + [Path(args.output_dir)]
    earlier = next((home for home in homes if (home / RUN).is_file()), None)
    if resume and earlier is None:
        trainer.accelerator.print("trl-ext: the checkpoint has no run folder, so tokens and seconds count from here.")
    evaluate = None if evaluation is None else lambda: evaluation(trainer)
    recording = Recording(trainer, reading.without_secrets(_about(job)), evaluate, job.extras.eval_every, earlier)
    trainer.add_callback(recording)
    output.clear(args)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(args.output_dir)
    trainer.save_state()
    recording.finish()
    trainer.accelerator.print(f"Saved the {'adapter' if job.model.use_peft else 'model'} in {args.output_dir}")
    if recording.evals and trainer.accelerator.is_main_process:
        _show(recording.evals[0], recording.evals[-1])
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=job.script.dataset_name)
    trainer.accelerator.end_training()


def _about(job: Job) -> dict[str, Any]:
    installed = discovery.installed()
    homes = {point.dist.name for name in job.pipeline.plugins for point in installed.points(name) if point.dist}
    return {
        "seed": job.args.seed,
        "plugins": {name: dict(plugin) for name, plugin in job.pipeline.plugins.items()},
        "recipe": reading.anchored(job.values, Path()),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in (*_PACKAGES, *homes)},
        "processes": job.args.world_size,
        "settings": job.args.to_dict(),
    }


def _show(first: dict[str, Any], last: dict[str, Any]) -> None:
    print_table(*accuracy.table(last))
    before, after = (summary["overall"].get("pass@1", {"mean": 0})["mean"] for summary in (first, last))
    print(f"Held-out pass@1: {before:.3f} at step {first['step']}, {after:.3f} after training")
