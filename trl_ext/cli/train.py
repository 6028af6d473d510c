"""`trl-ext train`"""

from argparse import Namespace
from typing import Any

from trl_ext.recipe import reading


def run(options: Namespace) -> None:
    values = reading.read(options.recipe, options.overrides)
    reading.apply_env(values)
    from trl_ext.recipe import job, launch  # TRL takes seconds to import, so a fault in the file is reported first

    values, launcher = launch.split(values)
    if launcher:
        job.prepare(values, quiet=True, processes=launcher.processes)  # a launcher would bury the message and status
        launcher.run(["train", options.recipe, *options.overrides])
    ready = job.prepare(values, quiet=True)  # the trainer will give the plugins' warnings
    trainer, args = ready.trainer(), ready.args
    held_out = ready.held_out if ready.extras.eval_accuracy else None
    before = None if held_out is None or args.resume_from_checkpoint else _accuracy(trainer, held_out)
    if before:
        trainer.accelerator.print(f"Held-out accuracy before training: {before}")
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model(args.output_dir)
    trainer.save_state()
    trainer.accelerator.print(f"Saved the {'adapter' if ready.model.use_peft else 'model'} in {args.output_dir}")
    if held_out is not None:
        after = _accuracy(trainer, held_out)
        trainer.accelerator.print(f"Held-out accuracy: {f'{before} before, ' if before else ''}{after} after training")
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=ready.script.dataset_name)
    trainer.accelerator.end_training()


def _accuracy(trainer: Any, dataset: Any) -> str:
    from trl_ext.adapter.accuracy import greedy_accuracy

    correct, scored = greedy_accuracy(trainer, dataset)
    return f"{correct / max(scored, 1):.3f} ({correct}/{scored})"
