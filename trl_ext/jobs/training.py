"""Trains a job, and leaves a run folder that describes itself."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_ext.adapter.backend.trainer import session_of
from trl_ext.adapter.ranks import Ranks
from trl_ext.adapter.recording import Recording
from trl_ext.analysis import mean_rewards
from trl_ext.jobs.evaluation import print_summary
from trl_ext.jobs.job import Job
from trl_ext.recipe import reading


def train(job: Job) -> None:
    with job.output.claimed(Ranks(job.args.distributed_state)) as make_room:
        _train(job, make_room)


def _train(job: Job, make_room: Callable[[], None] | None) -> None:
    trainer, args = job.trainer(), job.args
    session = session_of(trainer)
    resume, evaluation = args.resume_from_checkpoint, job.evaluation
    if resume and job.output.records() is None:
        trainer.accelerator.print("trl-ext: the checkpoint has no run folder, so tokens and seconds count from here.")
    evaluate = None if evaluation is None else lambda: evaluation(session)
    recipe = reading.anchored(job.values, Path())
    recording = Recording(session, job.output, make_room, recipe, evaluate, job.extras.eval_every)
    trainer.add_callback(recording)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(args.output_dir)
    trainer.save_state()
    recording.finish()
    trainer.accelerator.print(f"Saved the {'adapter' if job.model.use_peft else 'model'} in {args.output_dir}")
    if recording.evals and trainer.accelerator.is_main_process:
        _show(recording.evals[0], recording.evals[-1])
    recording.show_findings()
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=_hub_dataset(job.script.dataset_name))
    trainer.accelerator.end_training()


def _hub_dataset(name: str | None) -> str | None:
    """For the model card, which is no place for a local path or a URL."""
    return name if name and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) and not Path(name).exists() else None


def _show(first: dict[str, Any], last: dict[str, Any]) -> None:
    print_summary(last)
    before, after = (summary["overall"].get("pass@1", {"mean": 0})["mean"] for summary in (first, last))
    print(f"Held-out pass@1: {before:.3f} at step {first['step']}, {after:.3f} after training")
    start, end = (mean_rewards.scored(summary).get(mean_rewards.TOTAL) for summary in (first, last))
    if start and end and any(map(mean_rewards.any_graded, (first, last))):
        before, after = start["overall"]["mean"], end["overall"]["mean"]
        places = mean_rewards.decimals(before, after)
        print(f"Held-out mean reward: {before:.{places}f} at step {first['step']}, {after:.{places}f} after training")
