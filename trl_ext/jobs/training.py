"""Trains a job, and leaves a run folder that describes itself."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_ext.jobs.evaluation import print_summary
from trl_ext.jobs.job import Job
from trl_ext.recipe import loader as reading
from trl_ext.runs import statistics as mean_rewards
from trl_ext.trainer import get_session
from trl_ext.training.recorder import RunRecorder
from trl_ext.utils.distributed import Ranks


def train_job(job: Job) -> None:
    with job.output.claim(Ranks(job.args.distributed_state)) as make_room:
        _train(job, make_room)


def _train(job: Job, make_room: Callable[[], None] | None) -> None:
    trainer, args = job.build_trainer(), job.args
    session = get_session(trainer)
    resume, evaluation = args.resume_from_checkpoint, job.evaluation
    if resume and job.output.find_resumed_records() is None:
        trainer.accelerator.print("trl-ext: the checkpoint has no run folder, so tokens and seconds count from here.")
    evaluate = None if evaluation is None else lambda: evaluation(session)
    recipe = reading.resolve_paths(job.values, Path())
    recording = RunRecorder(session, job.output, make_room, recipe, evaluate, job.extras.eval_every)
    trainer.add_callback(recording)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(args.output_dir)
    trainer.save_state()
    recording.finish()
    trainer.accelerator.print(f"Saved the {'adapter' if job.model_args.use_peft else 'model'} in {args.output_dir}")
    if recording.evals and trainer.accelerator.is_main_process:
        _print_held_out_change(recording.evals[0], recording.evals[-1])
    recording.show_findings()
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=_hub_dataset_name(job.script_args.dataset_name))
    trainer.accelerator.end_training()


def _hub_dataset_name(name: str | None) -> str | None:
    """For the model card, which is no place for a local path or a URL."""
    return name if name and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) and not Path(name).exists() else None


def _print_held_out_change(first: dict[str, Any], last: dict[str, Any]) -> None:
    print_summary(last)
    before, after = (summary["overall"].get("pass@1", {"mean": 0})["mean"] for summary in (first, last))
    print(f"Held-out pass@1: {before:.3f} at step {first['step']}, {after:.3f} after training")
    start, end = (mean_rewards.scored_rewards(summary).get(mean_rewards.TOTAL_REWARD) for summary in (first, last))
    if start and end and any(map(mean_rewards.has_graded_reward, (first, last))):
        before, after = start["overall"]["mean"], end["overall"]["mean"]
        places = mean_rewards.decimal_places(before, after)
        print(f"Held-out mean reward: {before:.{places}f} at step {first['step']}, {after:.{places}f} after training")
